"""Each job equals its plain loop on any number of workers, and after a kill and a resume."""

from functools import partial

import pytest

import sparkopt.training.loop
from sparkopt import Trainer
from sparkopt.optim import BMUF
from tests.real_models.jobs import Contrastive, Lora, MuonBesideAdamW, Recommender, Text
from tests.support import (
    ENGINES,
    Interrupt,
    Sabotage,
    assert_same_model,
    frame,
    global_rows,
    kill_worker,
)

JOBS = [Text, Lora, Contrastive, Recommender, MuonBesideAdamW]
CASES = [
    (job, engine) for job in JOBS for engine in ENGINES if (job, engine) != (Contrastive, "rdd")
]
QUICK = [(Contrastive, "barrier", 3), (Recommender, "barrier", 2), (Recommender, "rdd", 3)]


def fit(kind, df, wrap=lambda optimizers: optimizers, **options):
    job = kind()
    options |= job.options() | {"batch_size": 7, "progress": False}
    trainer = Trainer(job.model, job.loss, wrap(job.optimizers), **options)
    return job.model, trainer.fit(df, max_steps=6)


def assert_plain(kind, df, model, result):
    plain = kind()
    first, second = global_rows(df, 7, 2, columns=plain.columns)
    losses = plain.train_plainly([*first, *second][:6])
    assert_same_model(model, plain.model, kind.tolerance)
    assert [step["loss"] for step in result.steps] == pytest.approx(losses, abs=kind.tolerance)


@pytest.mark.parametrize(
    ("kind", "engine", "workers"),
    [
        pytest.param(*case, workers, marks=() if (*case, workers) in QUICK else pytest.mark.slow)
        for case in CASES
        for workers in (1, 2, 3)
    ],
)
def test_a_job_equals_its_plain_loop(spark, heard, kind, engine, workers):
    df = frame(spark, kind().rows(), kind.schema)
    options = {"shard_optimizer": True} if workers == 3 else {}
    assert_plain(kind, df, *fit(kind, df, engine=engine, num_workers=workers, **options))
    assert heard() == []


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", JOBS)
def test_and_does_so_under_bmuf_on_one_worker(spark, kind, engine):
    rows = kind().rows()[:21]  # in a batch of one row, a local batch norm takes no statistics
    df, wrap = frame(spark, rows, kind.schema), partial(BMUF, sync_iter=2)
    assert_plain(kind, df, *fit(kind, df, wrap, engine=engine, num_workers=1))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "engine"), CASES)
def test_and_does_so_after_a_kill_and_a_resume(spark, tmp_path, monkeypatch, kind, engine):
    monkeypatch.setattr(sparkopt.training.loop, "_SPAN_SECONDS", 0)
    df, sabotage = frame(spark, kind().rows(), kind.schema), Sabotage(tmp_path, 1, kill_worker)
    options = {"engine": engine, "checkpoint_dir": tmp_path / "run", "checkpoint_interval": 0}
    faults = {"transform": sabotage.transform, "callbacks": [sabotage, Interrupt(3)]}
    with pytest.raises(KeyboardInterrupt):
        fit(kind, df, num_workers=2, **options, **faults)
    assert sabotage.fired.exists()
    assert_plain(kind, df, *fit(kind, df, num_workers=3, **options))
