"""`shard_model=True`, against a plain loop in float64."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparkopt import Callback, Trainer, WorkerError, all_gather, load_weights
from sparkopt.optim import BMUF, LAMB, LARS, NTASGD, NovoGrad
from sparkopt.params.blocks import find_blocks
from tests.exactness.problem import mlp, sgd
from tests.support import (
    Sabotage,
    assert_same_model,
    frame,
    global_batches,
    kill_worker,
    make_rows,
    plain_loop,
)

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="shard_model needs torch 2.13")
slow = partial(pytest.param, marks=pytest.mark.slow)
FIXTURE = Path(__file__).parent / "checkpoint_format_3"
BATCH = 7  # of 22 rows, so that the workers' passes differ, and two have no rows in the last step


class Net(nn.Module):
    """Tied weights, a parameter with fewer rows than workers, and a block that few rows use."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.last, self.rare = nn.Linear(4, 5), nn.Linear(5, 3), nn.Linear(5, 5)
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))  # the last is never used
        self.twin, self.gain = nn.Linear(5, 5), nn.Parameter(torch.ones(1))
        self.twin.weight, self.reentrant = self.layers[0].weight, reentrant
        self.first.bias.requires_grad_(False)
        self.double()

    def forward(self, x):
        h = self.first(x)
        for layer in self.layers[:2]:
            if self.reentrant is not None and self.training:
                h = checkpoint(layer, h, use_reentrant=self.reentrant).tanh()
            else:
                h = layer(h).tanh()
        if (rare := x[:, :1] > 1.2).any():
            h = torch.where(rare, self.rare(self.layers[2](h)), h)
        return self.last(self.twin(h) * self.gain)


OPTIMIZERS = {
    "SGD": lambda m: torch.optim.SGD(m.parameters(), 0.1, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda m: torch.optim.AdamW(m.parameters(), 0.01),
    "Adagrad": lambda m: torch.optim.Adagrad(m.parameters(), 0.1, initial_accumulator_value=1),
    "LARS": lambda m: LARS(m.parameters(), 1.0, momentum=0.9, weight_decay=0.01),
    "LAMB": lambda m: LAMB(m.parameters(), 0.01, weight_decay=0.01),
    "NovoGrad": lambda m: NovoGrad(m.parameters(), 0.01, weight_decay=0.01),
    "NTASGD": lambda m: triggered(NTASGD(m.parameters(), 0.1, non_monotone_interval=0)),
}


def triggered(optimizer):
    assert [optimizer.observe(loss) for loss in (1, 2)][-1]
    return optimizer


@pytest.fixture
def df(spark):
    return frame(spark, make_rows())


def seeded(build):
    torch.manual_seed(0)
    return build()


def trainer(model, folder, optimizer=OPTIMIZERS["AdamW"], loss=F.cross_entropy, **options):
    given = {"batch_size": BATCH, "num_workers": 3, "progress": False, "shard_model": True}
    return Trainer(model, loss, optimizer, checkpoint_dir=folder, **given | options)


def assert_result(folder, expected, build=Net, tolerance=1e-10):
    model = seeded(build)
    assert not model.load_state_dict(load_weights(folder), strict=False).unexpected_keys
    assert_same_model(model, expected, tolerance)


def in_a_plain_loop(df, epochs, build=Net, optimizer=OPTIMIZERS["AdamW"], clip=None, **more):
    optimizer = optimizer(model := seeded(build))
    before_step = clip and partial(nn.utils.clip_grad_norm_, list(model.parameters()), clip)
    plain_loop(model, optimizer, global_batches(df, BATCH, epochs), before_step=before_step, **more)
    if isinstance(optimizer, NTASGD):
        optimizer.average()
    return model


@pytest.mark.parametrize("name", [n if n == "LARS" else slow(n) for n in OPTIMIZERS])
def test_each_optimizer_after_a_killed_worker_and_a_resume_on_fewer(df, tmp_path, name):
    sabotage, folder = Sabotage(tmp_path, 4, kill_worker), tmp_path / "run"
    start = partial(trainer, Net, folder, OPTIMIZERS[name], clip_grad_norm=0.5, micro_batch_size=2)
    faults = {"callbacks": [sabotage], "transform": sabotage.transform, "checkpoint_interval": 0}
    assert start(**faults).fit(df, df, 2).recoveries == 1
    assert_result(folder, in_a_plain_loop(df, 2, Net, OPTIMIZERS[name], clip=0.5))
    start(num_workers=2).fit(df, df, 3)
    assert_result(folder, in_a_plain_loop(df, 3, Net, OPTIMIZERS[name], clip=0.5))


def test_a_ready_made_model_gets_its_weights_and_its_optimizers_state_back(df):
    class Halve(Callback):
        def on_epoch_end(self, record):
            model.last.weight.data.mul_(0.5 if record["epoch"] == 1 else 1)

    model, expected = seeded(Net), seeded(Net)
    optimizers = [OPTIMIZERS["AdamW"](each) for each in (model, expected)]
    trainer(model, None, optimizers[0], callbacks=[Halve()]).fit(df, epochs=2)
    for factor, epoch in zip((0.5, 1), global_batches(df, BATCH, 2), strict=True):
        plain_loop(expected, optimizers[1], [epoch])
        expected.last.weight.data.mul_(factor)
    assert_same_model(model, expected)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers))


def in_place():
    layers = nn.Unflatten(1, (2, 2)), nn.Linear(2, 3), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(6, 3)).double()


def hooked():
    model = Net()
    model.layers[1].weight.register_hook(torch.tril)
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3)]).double()

    def forward(self, x):
        return self.layers[1](self.layers[0](x.view(-1, 2, 2))[0][:, -1])


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(2, 4).double(), requires_grad=False)

    def forward(self):
        return self.table[0]


class Named(nn.Module):
    """Blocks that are in no list, and return their own weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Recurrent(), Recurrent()
        self.parts = nn.ModuleDict({"positions": Positions()})

    def forward(self, x):
        return self.first(x + self.parts["positions"]()) + self.second(x)


MODELS = {
    "named blocks": Named,
    "checkpointed": partial(Net, reentrant=False),
    "checkpointed again from the start": partial(Net, reentrant=True),
    "an operator in place on a block's output": in_place,
    "a hook on a gradient": hooked,
    "recurrent": Recurrent,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_models(df, tmp_path, name):
    trainer(MODELS[name], tmp_path, micro_batch_size=2).fit(df, df, 2)
    assert_result(tmp_path, in_a_plain_loop(df, 2, MODELS[name]), MODELS[name])


@pytest.mark.slow
def test_an_output_that_hides_its_tensors_from_torch(df, tmp_path):
    class Drawing(nn.Linear):
        def forward(self, x):
            return torch.distributions.Categorical(logits=super().forward(x))

    def loss(output, target):
        return -output.log_prob(target).sum(), len(target)

    build = partial(Drawing, 4, 3, dtype=torch.float64)
    trainer(build, tmp_path, loss=loss, micro_batch_size=2).fit(df, epochs=2)
    assert_result(
        tmp_path, in_a_plain_loop(df, 2, partial(nn.Linear, 4, 3, dtype=torch.float64)), build
    )


def over_the_batch(output, target):
    return F.cross_entropy(output - output.mean(0), target)


def gathering(output, target):
    return F.cross_entropy(output - all_gather(output).mean(0), target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "options"),
    [(over_the_batch, {}), (over_the_batch, {"micro_batch_size": 2}), (gathering, {})],
)
def test_losses_that_need_the_other_workers_rows(df, tmp_path, loss, options):
    trainer(Net, tmp_path, OPTIMIZERS["SGD"], loss, **options).fit(df, df, 2)
    assert_result(tmp_path, in_a_plain_loop(df, 2, Net, OPTIMIZERS["SGD"], loss=loss))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "bf16"), (torch.bfloat16, None)])
def test_bfloat16_moves_the_weights_as_it_does_without_shards(df, tmp_path, dtype, precision):
    def build():
        return Net().to(dtype)

    moves = []
    for shards in (True, False):
        options = {"precision": precision, "shard_model": shards}
        trainer(build, tmp_path / str(shards), OPTIMIZERS["SGD"], **options).fit(df, epochs=2)
        start, weights = seeded(build).state_dict(), load_weights(tmp_path / str(shards))
        moves.append(torch.cat([(weights[key] - start[key]).flatten() for key in sorted(weights)]))
    assert moves[0].dtype == dtype
    assert (moves[0] - moves[1]).norm() < 0.05 * moves[1].norm()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"ema_decay": 0.5}, {"early_stopping": 9}])
@pytest.mark.parametrize("is_worse", [False, True])
def test_the_average_and_the_best_weights_outlive_changes_of_layout(
    spark, df, tmp_path, options, is_worse
):
    """The last validation is one that only the end of the fit causes."""
    held_out = frame(spark, [(x, (y + is_worse) % 3) for x, y in make_rows()])
    ready = trainer(expected := seeded(Net), None, **options, shard_model=False, engine="local")
    ready.fit(df, held_out, max_steps=18)
    for steps, shards, workers in ((4, True, 3), (8, False, 2), (12, True, 1), (18, True, 2)):
        last = trainer(Net, tmp_path, **options, shard_model=shards, num_workers=workers)
        last.fit(df, held_out, max_steps=steps)
    assert_result(tmp_path, expected)
    assert last.evaluate(held_out) == pytest.approx(ready.evaluate(held_out))


@pytest.mark.slow
def test_shards_pass_through_the_driver_if_only_hadoop_can_open_the_folder(sessions, tmp_path):
    mount = {"spark.hadoop.fs.viewfs.mounttable.shards.link./a": tmp_path.as_uri()}
    df = frame(sessions.get("local[3]", mount), make_rows())
    for epochs, workers in ((1, 3), (2, 2)):
        trainer(Net, "viewfs://shards/a/run", num_workers=workers).fit(df, epochs=epochs)
    assert_result("viewfs://shards/a/run", expected := in_a_plain_loop(df, 2))
    assert_result(tmp_path / "run", expected)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [True, False])
def test_the_stored_shards_of_three_workers_still_resume(df, tmp_path, shards):
    """The fixture is of the first epoch of `Net` from these very weights, with AdamW."""
    shutil.copytree(FIXTURE, tmp_path / "run")
    trainer(from_the_fixture, tmp_path / "run", num_workers=2, shard_model=shards).fit(df, epochs=2)
    assert_result(tmp_path / "run", in_a_plain_loop(df, 2, from_the_fixture), from_the_fixture)


def from_the_fixture():
    """Random draws differ between builds of torch."""
    model = Net()
    for number, parameter in enumerate(model.parameters()):
        values = (torch.arange(parameter.numel()) * 7 + number) % 11 - 5
        parameter.data.copy_(values.view_as(parameter) / 8)
    return model


@pytest.mark.slow
def test_a_damaged_shard_is_passed_over(df, tmp_path, caplog):
    for epochs in (1, 2):
        trainer(Net, tmp_path).fit(df, epochs=epochs)
    newest = max(tmp_path.iterdir())
    shutil.copy(*(newest / f"worker-{rank}-optimizer.safetensors" for rank in (2, 1)))
    trainer(Net, tmp_path).fit(df, epochs=3)
    assert "Passing over the damaged checkpoint" in caplog.text
    assert_result(tmp_path, in_a_plain_loop(df, 3))


class Clamping(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            (self.weight.data if self.unseen else self.weight).clamp_(max=0.1)
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize("unseen", [False, True])
def test_a_write_to_gathered_weights_is_refused(df, tmp_path, unseen):
    model = nn.Sequential(Clamping(4, 3), nn.Linear(3, 3))
    model[0].unseen = unseen
    with pytest.raises(WorkerError, match="writes to"):
        trainer(model, tmp_path).fit(df)


def differentiating(model, x):
    (slope,) = torch.autograd.grad(model[0](x.requires_grad_()).tanh().sum(), x, create_graph=True)
    return model[1](model[0](slope))


MISUSES = {
    "read": (lambda m, x: m[1](x @ m[0].weight.T), "call the module"),
    "a penalty": (lambda m, x: m[1](m[0](x)) + m[0].weight.square().sum(), "call the module"),
    "a list": (lambda m, x: m[1](m[0](x)) + m.held[0].abs().sum(), "'0.weight' through an older"),
    "in place": (lambda m, x: m[2](m[1](m[0](x))), "pass inplace=False"),
    "a second derivative": (differentiating, "cannot differentiate within"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MISUSES)
def test_what_needs_a_blocks_weights_outside_its_pass_is_refused(df, tmp_path, name):
    class Overwriting(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu_())

    class Outside(nn.Sequential):
        def forward(self, x, labels):
            return F.cross_entropy(scores(self, x), labels)

    scores, cure = MISUSES[name]
    model = Outside(nn.Linear(4, 3), nn.Linear(3, 3), Overwriting(3, 3))
    model.held = [model[0].weight]
    with pytest.raises(WorkerError, match=f"^[^.]*shard_model=True.*{cure}"):
        trainer(model, tmp_path, loss=None).fit(df)


def with_parameter(tensor):
    model = mlp()
    model.extra = nn.Parameter(tensor)
    return model


@pytest.mark.parametrize(
    ("build", "optimizer", "named"),
    [
        (mlp, lambda model: BMUF(sgd(model)), "BMUF"),
        (mlp, lambda model: torch.optim.Adafactor(model.parameters()), "Adafactor"),
        (lambda: nn.Embedding(3, 3, sparse=True), sgd, "sparse gradient of 'weight'"),
        (lambda: with_parameter(torch.ones(()).double()), sgd, "scalar parameter 'extra'"),
        (lambda: with_parameter(torch.ones(2)), sgd, "'extra', which is torch.float32 beside"),
        (lambda: nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last), sgd, "channels_last"),
        (lambda: torch.jit.script(mlp()), sgd, "scripted or compiled"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(df, tmp_path, build, optimizer, named):
    with pytest.raises(ValueError, match=f"^shard_model=True cannot serve .*{named}"):
        trainer(build(), tmp_path, optimizer).fit(df)


@pytest.mark.parametrize(
    "options",
    [{"engine": "rdd"}, {"work_dir": "a"}, {"compression": "bf16"}, {"compile": True}],
)
def test_options_that_cannot_go_with_it(options):
    with pytest.raises(ValueError, match=f"shard_model=True cannot go with {next(iter(options))}"):
        trainer(mlp(), None, **options)


def test_blocks_are_the_members_of_lists_that_share_no_weights():
    model = Net()
    assert find_blocks(model) == [*model.layers[1:], model]
    layers = [nn.TransformerEncoderLayer(4, 2, 4) for _ in range(2)]
    model = nn.Sequential(nn.Sequential(*layers), nn.ReLU(), nn.Linear(4, 4))
    assert find_blocks(model) == [*layers, model[2], model]
    model = Named()
    assert find_blocks(model) == [model.first, model.second, model.parts["positions"], model]
