"""Whole fits whose replicas are on the device, and whose shards are on the CPU as on "rdd"."""

import pickle

import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparkopt.data.selection import Selection
from sparkopt.devices.transfers import to_device, upload
from sparkopt.engines.local.engine import LocalEngine
from sparkopt.errors import WorkerLostError
from sparkopt.model.pickling import pack_for_workers
from sparkopt.optim import BMUF, KFAC, LARS, NovoGrad
from sparkopt.params.plan import LossNeeds
from sparkopt.scoring.scorer import Scorer, ScoringOptions
from tests.exactness.problem import ROWS, X, Y, mlp, plain, sgd, table, twice
from tests.exactness.test_whole_batch import LOSSES, assert_exact
from tests.support import assert_same_model
from tests.without_spark import Replicas

OPTIMIZERS = {
    "LARS": lambda m: LARS.for_module(m, lr=0.05),
    "NovoGrad": lambda m: NovoGrad(m.parameters(), lr=0.05),
    "BMUF": lambda m: BMUF(torch.optim.AdamW(m.parameters()), average_state=True),
    "K-FAC": sgd,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_recovered_fit_ends_as_an_unbroken_one_on_the_cpu(fit, monkeypatch, name):
    def train():
        torch.manual_seed(1)
        model = mlp(nn.BatchNorm1d(6))
        kfac = (
            KFAC(model, 0.1, damping=0.1, fac_update_freq=2, kfac_update_freq=2)
            if name == "K-FAC"
            else None
        )
        options = {"preconditioner": kfac, "checkpoint_interval": 0, "ema_decay": 0.5}
        return model, fit(
            model, F.cross_entropy, OPTIMIZERS[name](model), table(), table(), **options
        )

    run, spans = LocalEngine.run, iter(range(9))

    def loses_a_worker(engine, rounds):
        results = run(engine, rounds)
        if next(spans) == 1:
            raise WorkerLostError
        return results

    with monkeypatch.context() as patch:
        patch.setattr(LocalEngine, "run", loses_a_worker)
        model, result = train()
    monkeypatch.setattr(Replicas, "device", torch.device("cpu"))
    expected, unbroken = train()
    assert result.recoveries == 1
    assert_same_model(model, expected, 1e-8)  # before a batch norm, a bias's gradient is rounding
    assert result.history[-1]["val_loss"] == pytest.approx(unbroken.history[-1]["val_loss"])


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(8, 3, dtype=torch.float64)
        self.shift = torch.arange(3.0, dtype=torch.float64)

    def forward(self, x):
        return super().forward(x) + self.shift


def test_captured_tensors_follow_to_the_device(fit, heard):
    weights, mean = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64), X.mean(0)

    def loss(output, target):
        return F.cross_entropy(output, target, weight=weights)

    model, expected = twice(Shifted)
    options = {"transform": lambda x: x - mean, "metrics": {"again": loss}}
    result = fit(model, loss, sgd(model), table(), table(), **options)
    plain(expected, loss, x=X - mean)
    assert_same_model(model, expected)
    assert result.history[-1]["val_again"] == pytest.approx(loss(expected(X - mean), Y).item())
    assert heard() == []


def test_what_a_transform_of_text_captures_stays_on_the_host(fit):
    mean = X.mean(0)

    def decode(texts):
        return torch.tensor([list(map(float, t.split())) for t in texts], dtype=X.dtype) - mean

    model, expected = twice(mlp)
    texts = [" ".join(map(repr, row)) for row in X.tolist()]
    fit(model, F.cross_entropy, sgd(model), table(texts), transform=decode)
    plain(expected, x=X - mean)
    assert_same_model(model, expected)


@pytest.mark.parametrize("option", ["fused", "capturable"])
def test_options_for_a_gpus_kernels_work_where_shards_are_on_the_cpu(fit, option):
    model, expected = twice(mlp)
    optimizer = torch.optim.AdamW(model.parameters(), **{option: True})
    fit(model, F.cross_entropy, optimizer, table())
    plain(expected, optimizer=torch.optim.AdamW(expected.parameters()))
    assert_same_model(model, expected)
    assert optimizer.param_groups[0][option] is True


@pytest.mark.parametrize("ignores", [False, True])
def test_counts_on_the_device_are_exchanged_only_if_they_differ(fit, needs, ignores):
    def loss(output, target):
        return F.cross_entropy(output, target) + output.square().mean()

    assert_exact(fit, loss, y=Y.index_fill(0, torch.tensor([1]), -100) if ignores else Y)
    assert needs() == (LossNeeds.TOTALS if ignores else LossNeeds.NOTHING)


def test_a_buffer_with_two_names_stays_one(fit):
    def build():
        model, shared = mlp(), torch.zeros((), dtype=X.dtype)
        for layer in (model[0], model[2]):
            layer.register_buffer("passes", shared)
        model[0].register_forward_pre_hook(lambda layer, inputs: (layer.passes.add_(1), inputs)[1])
        model[2].register_forward_hook(lambda layer, _, output: output * layer.passes)
        return model

    model, expected = twice(build)
    fit(model, F.cross_entropy, sgd(model), table())
    plain(expected)
    assert_same_model(model, expected)


@pytest.mark.parametrize("case", ["focal", "dice", "a selection", "ranking", "neighbours"])
def test_a_loss_over_the_whole_batch(fit, case):
    assert_exact(fit, LOSSES[case][1], micro_batch_size=10)


def test_row_numbers_from_collate_fn_are_those_of_the_whole_batch(fit):
    def collate(rows):
        return torch.tensor([row["features"] for row in rows], dtype=X.dtype), torch.arange(
            len(rows)
        )

    def loss(output, target):
        return F.cross_entropy(output @ output.T, target)

    model, expected = twice(mlp)
    fit(model, loss, sgd(model), table(), collate_fn=collate, micro_batch_size=10)
    plain(expected, loss, y=torch.arange(ROWS))
    assert_same_model(model, expected)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(device):
    packed = nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    moved = to_device(packed, device)
    assert [tensor.is_cpu for tensor in moved] == [False, True, False, False]
    assert [tensor.tolist() for tensor in moved] == [tensor.tolist() for tensor in packed]


def test_an_expanded_tensor_can_be_sent(device):
    assert upload(torch.arange(2).expand(2, 2), device).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-6), ("bf16", 0.05)])
def test_scoring(device, precision, tolerance):
    model, expected = twice(lambda: mlp().float())
    mean, options = X.mean(0).float(), ScoringOptions(batch_size=20, precision=precision)
    scores = expected(X.float() - mean).detach()
    program = options.program(model, lambda x: x - mean, None)
    scorer = Scorer(program, Selection.of("features"), options, device)
    columns = {"features": pa.array(X.tolist())}
    (found,) = scorer.score(columns, scorer.form(columns))
    assert model[0].weight.device == device
    torch.testing.assert_close(torch.tensor(found.to_pylist()), scores, rtol=0, atol=tolerance)


def test_rows_whose_classes_all_weigh_nothing_add_nothing(fit):
    model, expected = twice(mlp)
    loss = nn.CrossEntropyLoss(torch.tensor([0, 1, 2], dtype=X.dtype))
    fit(model, loss, sgd(model), table(), micro_batch_size=1)
    plain(expected, loss)
    assert_same_model(model, expected)


@pytest.mark.parametrize("compression", ["bf16", "int8"])
def test_compressed_blocks_agree_with_the_cpu(fit, monkeypatch, compression):
    model, expected = twice(mlp)
    fit(model, F.cross_entropy, BMUF(sgd(model)), table(), compression=compression)
    monkeypatch.setattr(Replicas, "device", torch.device("cpu"))
    fit(expected, F.cross_entropy, BMUF(sgd(expected)), table(), compression=compression)
    assert_same_model(model, expected)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier versions ask only a GPU in use")
def test_a_shard_on_the_cpu_asks_no_gpu_whether_it_is_capturing(fit, monkeypatch):
    asked, model = [], mlp()
    check = "_accelerator_graph_capture_health_check"
    monkeypatch.setattr(torch.optim.Optimizer, check, lambda optimizer: asked.append(optimizer))
    fit(model, F.cross_entropy, torch.optim.AdamW(model.parameters()), table())
    assert not asked
    plain(model, optimizer=torch.optim.AdamW(model.parameters()))
    assert asked


class Uncertain(nn.Linear):
    """It multiplies its loss by something trained."""

    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), labels) * self.bias[0].exp()


class Chunked(nn.Linear):
    def forward(self, x, labels):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=1)
        return F.linear_cross_entropy(x, self.weight, labels, options=options)


@pytest.mark.parametrize("kind", [Uncertain, Chunked])
def test_a_pass_without_targets_adds_nothing_to_a_models_own_loss(fit, kind):
    if kind is Chunked and not hasattr(F, "linear_cross_entropy"):
        pytest.skip("needs torch 2.13")
    model, expected = twice(lambda: kind(8, 3, dtype=X.dtype))
    labels, optimizer = Y.index_fill(0, torch.arange(24), -100), sgd(expected)
    fit(model, None, sgd(model), table(label=labels), epochs=1, micro_batch_size=6)
    expected(X, labels).backward()
    optimizer.step()
    assert_same_model(model, expected)


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", X.mean(0))

    def forward(self, rows):
        if not torch.is_tensor(rows):
            rows = torch.tensor([list(map(float, text.split())) for text in rows], dtype=X.dtype)
        return rows - self.mean


@pytest.mark.parametrize("as_text", [False, True])
def test_a_transforms_buffers_are_where_its_inputs_are(fit, as_text):
    model, expected = twice(lambda: mlp(nn.BatchNorm1d(6).eval()))
    rows = table([" ".join(map(repr, row)) for row in X.tolist()] if as_text else X)
    fit(model, F.cross_entropy, sgd(model), rows, rows, transform=Centring())
    plain(expected, x=X - X.mean(0))
    assert_same_model(model, expected)


def test_a_metric_object_reaches_the_driver_on_the_cpu(fit):
    torchmetrics = pytest.importorskip("torchmetrics")
    metric = torchmetrics.MultioutputWrapper(torchmetrics.PearsonCorrCoef(), 3)
    model, rows = mlp(), table(label=X[:, :3])
    result = fit(model, F.mse_loss, sgd(model), rows, rows, metrics={"r": metric})
    expected = torch.corrcoef(torch.stack([model(X)[:, 0], X[:, 0]]))[0, 1].item()
    assert result.history[-1]["val_r_0"] == pytest.approx(expected, abs=1e-5)


def test_attributes_of_tensors_on_the_device_travel_with_them(chosen_device):
    model = mlp().to(chosen_device)
    model[0].weight.fan_in = 8
    model.probe = torch.ones(2, device=chosen_device, requires_grad=True)
    copy = pickle.loads(pack_for_workers(model))
    assert copy[0].weight.fan_in == 8 and copy[0].weight.is_cpu
    assert copy.probe.requires_grad and copy.probe.is_cpu


def test_counts_in_half_precision_add_up_in_full(fit):
    def loss(output, target):
        total = F.cross_entropy(output, target, reduction="sum")
        return 4096 * total, target.new_full((), 4096 * len(target), dtype=torch.float16)

    model, expected = twice(mlp)
    fit(model, loss, sgd(model), table(), micro_batch_size=8)
    plain(expected)
    assert_same_model(model, expected)


class Masking(nn.Linear):
    def forward(self, x, labels):
        return super().forward(mask({"x": x, "labels": labels})["x"] if self.masks else x)


def mask(inputs):
    inputs["labels"].data.masked_fill_(inputs["x"][:, 0] > 0, -100)
    return inputs


@pytest.mark.parametrize("in_model", [False, True])
def test_labels_that_are_overwritten_among_the_inputs_are_counted_as_they_are(fit, in_model):
    model, expected = twice(lambda: Masking(8, 3, dtype=X.dtype))
    model.masks, expected.masks = in_model, False
    options = {"features": {"x": "features", "labels": "label"}, "label": None}
    fit(
        model, F.cross_entropy, sgd(model), table(), transform=None if in_model else mask, **options
    )
    y = Y.masked_fill(X[:, 0] > 0, -100)
    plain(lambda x: expected(x, y), optimizer=sgd(expected), y=y)
    assert_same_model(model, expected)
