"""A model that the workers build, against the same model made here."""

import os
import socket
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparkopt import (
    Callback,
    CheckpointError,
    Trainer,
    WorkerError,
    WorkerLostError,
    load_weights,
    predict,
)
from sparkopt.optim import BMUF, KFAC, LARS, NTASGD
from sparkopt.reporting import MLflowCallback
from tests import without_spark
from tests.exactness.problem import ROWS, X, Y, frame_of, mlp, plain, sgd, table
from tests.support import assert_same_model, kill_worker

OPTIONS = {"batch_size": ROWS, "num_workers": 2, "progress": False, "seed": 5}
ENGINES = [
    "barrier",
    *(pytest.param(e, marks=pytest.mark.slow) for e in ("rdd", "dataframe", "local")),
]


def partly_frozen():
    model = mlp(nn.BatchNorm1d(6).eval())
    model[0].requires_grad_(False)
    return model


def seeded(build):
    torch.manual_seed(OPTIONS["seed"])
    return build()


def loaded(build, folder):
    model = seeded(build)
    assert not model.load_state_dict(load_weights(folder), strict=False).unexpected_keys
    return model


def fit(build, folder, optimizer=sgd, loss=F.cross_entropy, epochs=3, validation=None, **options):
    trainer = Trainer(build, loss, optimizer, checkpoint_dir=folder, **OPTIONS | options)
    return without_spark.fit(trainer, table(), validation, epochs)


def counting(log, build):
    with log.open("a") as file:
        print(os.getpid(), file=file)
    return build()


@pytest.mark.parametrize("engine", ENGINES)
def test_it_trains_as_in_a_plain_loop_and_later_calls_go_on_from_the_result(
    spark, tmp_path, engine
):
    df, log, folder = frame_of(spark, table()), tmp_path / "log", tmp_path / "run"
    build, expected = partial(counting, log, partly_frozen), seeded(partly_frozen)
    trainer = Trainer(build, F.cross_entropy, sgd, engine=engine, checkpoint_dir=folder, **OPTIONS)
    trainer.fit(df, epochs=2)
    builders = log.read_text().split()
    assert len(builders) == 3 if engine in ("barrier", "local") else len(builders) >= 2
    assert (str(os.getpid()) in builders) == (engine == "local")

    trainer.fit(df, epochs=3)
    plain(expected)
    assert_same_model(loaded(partly_frozen, folder), expected)
    assert not any(key.startswith("0.") for key in load_weights(folder))
    assert [path.name[:5] for path in folder.iterdir()] == ["step-"] * 2
    assert trainer.evaluate(df)["loss"] == pytest.approx(F.cross_entropy(expected(X), Y).item())
    rows = predict(build, df, folder).collect()
    scores, inputs = (torch.tensor([row[at] for row in rows], dtype=X.dtype) for at in (2, 0))
    torch.testing.assert_close(scores, expected(inputs))


def test_with_no_engine_named_it_takes_barrier_and_callbacks_get_no_model(spark, tmp_path, caplog):
    class Look(Callback):
        def on_fit_start(self, run):
            self.run = run

        def on_epoch_end(self, record):
            self.record = record

    options = OPTIONS | {"checkpoint_dir": tmp_path, "callbacks": [look := Look()]}
    Trainer(mlp, F.cross_entropy, sgd, **options).fit(frame_of(spark, table()))
    assert look.run.model is None
    assert (look.run.parameters["engine"], look.record["step"]) == ("barrier", 1)
    assert caplog.text.count('Using engine="barrier"') == 1


def halving(optimizer, *_):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def by_kind_of_layer(model):
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return [LARS(layers[0].parameters(), 0.1), torch.optim.Adagrad(layers[1].parameters(), 0.1)]


PROGRAMS = {
    "a list": {"optimizer": by_kind_of_layer, "scheduler": halving},
    "BMUF": {"optimizer": lambda model: BMUF(sgd(model), sync_iter=2), "batch_size": 12},
    "K-FAC": {"optimizer": sgd, "preconditioner": KFAC},
    "EMA": {"optimizer": sgd, "ema_decay": 0.5},
    "early stopping": {"optimizer": sgd, "early_stopping": 9},
    "NT-ASGD": {"optimizer": lambda m: NTASGD(m.parameters(), 0.5, non_monotone_interval=0)},
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_resumed_run_leaves_the_weights_of_a_ready_made_model(tmp_path, name):
    options, worsening = PROGRAMS[name], table(X, (Y + 1) % 3)
    trainer = Trainer(expected := seeded(mlp), F.cross_entropy, **OPTIONS | options)
    without_spark.fit(trainer, table(), worsening, 6)
    for epochs in (3, 6):
        fit(mlp, tmp_path, epochs=epochs, validation=worsening, **options)
    assert_same_model(loaded(mlp, tmp_path), expected)


def test_a_result_that_another_run_pushed_aside_is_not_passed_off_as_found(tmp_path):
    class Intrude(Callback):
        def on_fit_start(self, run):
            fit(mlp, tmp_path, epochs=1)

    with pytest.raises(CheckpointError, match="another run shared its checkpoint_dir"):
        fit(mlp, tmp_path, callbacks=[Intrude()])
    plain(expected := seeded(mlp))
    assert_same_model(loaded(mlp, next(tmp_path.glob("run-*"))), expected)


def test_mlflow_is_not_asked_for_a_model_that_the_driver_lacks(tmp_path):
    pytest.importorskip("mlflow")
    with pytest.raises(ValueError, match="MLflow gets no model"):
        fit(mlp, tmp_path, callbacks=[MLflowCallback(log_model="pyfunc")])


def test_the_model_need_not_be_picklable(tmp_path):
    def build():
        model = mlp()
        model.lock = threading.Lock()
        return model

    fit(build, tmp_path)
    plain(expected := seeded(mlp))
    assert_same_model(loaded(mlp, tmp_path), expected)


class Following(nn.Module):
    """Its frozen part is too large to be backed up, and moves in every pass."""

    def __init__(self):
        super().__init__()
        self.student = mlp()
        self.teacher = nn.Parameter(torch.ones(9_000_000, dtype=X.dtype), requires_grad=False)

    def forward(self, x):
        self.teacher.mul_(0.9)
        return self.student(x) * self.teacher[0].item()


def test_a_trial_pass_that_moves_large_frozen_weights_is_taken_back(tmp_path):
    def loss(output, target):
        return F.cross_entropy(output, target)

    fit(Following, tmp_path, loss=loss, epochs=1)
    plain(expected := seeded(Following), steps=1)
    assert_same_model(loaded(Following, tmp_path), expected)


def test_workers_whose_weights_differ_are_refused(tmp_path):
    def build():
        model = partly_frozen()
        nn.init.constant_(model[0].bias, os.urandom(1)[0] + len(log.read_text()) * 256)
        return model

    log = tmp_path / "log"
    with pytest.raises(WorkerError, match=f"built on {socket.gethostname()} differs.*'0.bias'"):
        fit(partial(counting, log, build), tmp_path / "run")


def test_a_resume_and_a_prediction_refuse_other_frozen_weights(spark, tmp_path):
    def other():
        model = partly_frozen()
        nn.init.zeros_(model[0].bias)
        return model

    fit(partly_frozen, tmp_path)
    with pytest.raises(CheckpointError, match=r"differs in '0.bias'"):
        fit(other, tmp_path, epochs=4)
    df = frame_of(spark, table())
    trainer = Trainer(other, F.cross_entropy, sgd, checkpoint_dir=tmp_path, **OPTIONS)
    with pytest.raises(CheckpointError, match=r"differs in '0.bias'"):
        trainer.evaluate(df)
    with pytest.raises(CheckpointError, match=r"left '0.bias' as it was built"):
        predict(other, df, tmp_path)


@pytest.mark.parametrize("working", [0, 1])
def test_a_failing_build_is_one_error_that_names_the_host(spark, tmp_path, working):
    def build():
        if len(log.read_text().split()) > working:
            raise FileNotFoundError("/Volumes/models/llama")
        return mlp()

    log, options = tmp_path / "log", OPTIONS | {"checkpoint_dir": tmp_path / "run"}
    trainer = Trainer(partial(counting, log, build), F.cross_entropy, sgd, **options)
    first_line = (
        f"^Building the model failed on {socket.gethostname()}, with FileNotFoundError: /Vol"
    )
    with pytest.raises(WorkerError, match=first_line):
        trainer.fit(frame_of(spark, table()))


@pytest.mark.slow
@pytest.mark.parametrize("working", [0, 1])
def test_a_build_that_is_killed_names_the_host(spark, tmp_path, working):
    def build():
        return mlp() if len(log.read_text().split()) <= working else kill_worker(None)

    log = tmp_path / "log"
    options = OPTIONS | {"checkpoint_dir": tmp_path / "run", "max_retries": 0}
    trainer = Trainer(partial(counting, log, build), F.cross_entropy, sgd, **options)
    with pytest.raises(WorkerLostError, match=r"A worker on \S+ died while it built the model"):
        trainer.fit(frame_of(spark, table()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": sgd(mlp())}, "the optimizer must be a function"),
        ({"preconditioner": KFAC(mlp())}, "the preconditioner must be a function"),
        ({"scheduler": halving(sgd(mlp()))}, "a scheduler must be a function"),
        ({"checkpoint_dir": None}, "needs a checkpoint_dir"),
    ],
)
def test_objects_of_the_driver_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Trainer(mlp, F.cross_entropy, **{"optimizer": sgd, "checkpoint_dir": "run"} | arguments)


@pytest.mark.parametrize(
    ("build", "optimizer", "error", "message"),
    [
        (lambda: None, sgd, WorkerError, "must return a torch.nn.Module, not None"),
        (lambda: nn.LazyLinear(3), sgd, WorkerError, "left weights without values"),
        (mlp, lambda model: None, ValueError, "must be a torch optimizer, not NoneType"),
    ],
)
def test_what_the_functions_return_is_checked(tmp_path, build, optimizer, error, message):
    with pytest.raises(error, match=message):
        fit(build, tmp_path, optimizer)
