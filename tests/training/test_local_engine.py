"""What only engine="local" promises. The other tests of training hold it to the plain loop."""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from sparkopt import ClusterError, DataError, Trainer, all_gather
from sparkopt.optim import BMUF, LARS
from sparkopt.training.startup import local
from tests.support import (
    assert_same_model,
    frame,
    global_batches,
    make_rows,
    mlp,
    plain_bmuf,
    plain_loop,
)


def trainer(model, optimizer=None, loss=F.cross_entropy, **options):
    options = {"engine": "local", "batch_size": 7, "progress": False} | options
    return Trainer(model, loss, optimizer or optim.SGD(model.parameters(), 0.1), **options)


@pytest.mark.parametrize(
    "make", [lambda m: LARS.for_module(m, 0.05), lambda m: BMUF(optim.Adam(m.parameters()), 0.5, 2)]
)
def test_it_draws_and_averages_as_the_barrier_engine_does(df, make):
    here, there = (mlp(nn.BatchNorm1d(7), nn.Dropout()) for _ in range(2))
    found = trainer(here, make(here), num_workers=3).fit(df, df, epochs=2)
    expected = trainer(there, make(there), num_workers=3, engine="barrier").fit(df, df, epochs=2)
    assert_same_model(here, there)
    assert found.validations[-1] == pytest.approx(expected.validations[-1])


def test_64_workers_cost_no_more_spark_jobs_than_one(spark):
    df, scheduler = frame(spark, make_rows(300)), spark.sparkContext._jsc.sc().dagScheduler()
    jobs, (one, many, expected) = [], (mlp() for _ in range(3))
    for model, options in ((one, {}), (many, {"num_workers": 64})):
        before = scheduler.numTotalJobs()
        optimizer = BMUF(optim.SGD(model.parameters(), 0.1), sync_iter=2)
        result = trainer(model, optimizer, batch_size=64, **options).fit(df, epochs=2)
        jobs.append((result.workers, scheduler.numTotalJobs() - before))
    assert jobs == [(1, jobs[0][1]), (64, jobs[0][1])]
    plain_bmuf(expected, lambda m: optim.SGD(m.parameters(), 0.1), global_batches(df, 64, 2), 64, 2)
    assert_same_model(many, expected)


def test_an_error_keeps_its_type_and_its_frames_in_this_process(df):
    def loss(output, target):
        raise ZeroDivisionError(os.getpid())

    with pytest.raises(ZeroDivisionError, match=str(os.getpid())) as raised:
        trainer(mlp(), loss=loss).fit(df)
    assert raised.traceback[-1].locals["output"].shape == (7, 3)


def test_it_leaves_the_programs_generators_alone(df):
    def draws(work):
        torch.manual_seed(5), np.random.seed(5), random.seed(5)
        work()
        return torch.rand(1).item(), np.random.rand(), random.random()

    ours = trainer(mlp(nn.Dropout()), num_workers=2)
    assert draws(lambda: (ours.fit(df, df), ours.evaluate(df))) == draws(lambda: None)


def test_the_programs_modes_do_not_reach_the_workers(df):
    model, expected = mlp().float(), mlp().float()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        trainer(model).fit(df)
    trainer(expected).fit(df)
    assert_same_model(model, expected, 0)
    with torch.inference_mode():
        figures = trainer(model).evaluate(df)
    assert figures == trainer(model).evaluate(df)


@pytest.mark.parametrize("engine", ["local", "barrier"])
def test_a_notebooks_classes_still_see_its_variables_after_a_fit(df, engine):
    notebook = {"__name__": "notebook", "nn": nn, "SCALE": 1.0}
    exec(
        "class Net(nn.Linear):\n"
        "    def forward(self, x): return super().forward(x) * SCALE\n"
        "class Metric:\n"
        "    def update(self, output, target): pass\n"
        "    def compute(self): return SCALE\n",
        notebook,
    )
    model, metric = notebook["Net"](4, 3).double(), notebook["Metric"]()
    trainer(model, engine=engine, metrics={"scale": metric}).fit(df, df)
    notebook["SCALE"] = 0.0
    assert not model(torch.ones(4).double()).any()
    assert metric.compute() == 0


def test_a_run_resumes_on_another_engine(df, tmp_path):
    model, expected = mlp(), mlp()
    trainer(mlp(), num_workers=2, checkpoint_dir=tmp_path).fit(df, max_steps=3)
    trainer(model, engine="rdd", checkpoint_dir=tmp_path).fit(df, epochs=2)
    plain_loop(expected, optim.SGD(expected.parameters(), 0.1), global_batches(df, 7, 2))
    assert_same_model(model, expected)


def test_rows_that_come_in_many_results_give_the_same_model(df, monkeypatch):
    monkeypatch.setattr(local, "_RESULT_BYTES", 1000)
    model, expected = mlp(), mlp()
    trainer(model, num_workers=2).fit(df)
    plain_loop(expected, optim.SGD(expected.parameters(), 0.1), global_batches(df, 7, 1))
    assert_same_model(model, expected)


@pytest.mark.slow
def test_a_fit_leaves_no_rows_in_the_jvm(spark):
    columns = "transform(sequence(1, 2048), i -> float(rand(0))) AS features", "id % 2 AS label"
    rows, java = spark.range(4096).selectExpr(*columns), spark._jvm.java.lang  # 32 MiB

    def heap_after_a_fit():
        trainer(nn.Linear(2048, 2)).fit(rows, max_steps=1)
        java.System.gc()
        return java.Runtime.getRuntime().totalMemory() - java.Runtime.getRuntime().freeMemory()

    first, _, last = (heap_after_a_fit() for _ in range(3))
    assert last - first < 32 << 20


def test_what_it_cannot_do_is_refused_with_the_cure(df, monkeypatch):
    with pytest.raises(ClusterError, match='use engine="barrier"'):
        trainer(mlp(), loss=lambda o, t: all_gather(o).sum(), num_workers=2).fit(df)
    with pytest.raises(DataError, match="has no rows"):
        trainer(mlp()).fit(df.where("label > 9"))
    with pytest.raises(ValueError, match="work_dir is for"):
        trainer(mlp(), work_dir="folder")
    monkeypatch.setattr(local, "machine_bytes", lambda: 400)
    with pytest.raises(DataError, match="train on a sample, or use another engine"):
        trainer(mlp()).fit(df)
