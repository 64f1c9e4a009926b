"""A library is a guest: whatever the host program has set up is the same afterwards."""

import logging
import os
import random

import mlflow
import numpy as np
import pytest
import torch
from torch import nn

from sparkopt.ml import TorchClassifier
from sparkopt.reporting import MLflowCallback, TensorBoardCallback

# Other variables are set by the packages that torch and MLflow import on first use.
WATCHED = ("SPARK", "PYSPARK", "MLFLOW", "OMP", "CUDA", "GLOO", "NCCL", "MASTER")


def global_state(spark):
    context = spark.sparkContext
    loggers = [logging.getLogger(name) for name in (None, "sparkopt", "py4j")]
    return {
        "session": dict(spark.sql("SET").collect()),
        "context": dict(context.getConf().getAll()),
        "job": {k: v for k, v in context._jsc.sc().getLocalProperties().items() if v},
        "checkpoints": context.getCheckpointDir(),
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state(legacy=False)["state"]["pos"],
        "numpy key": np.random.get_state(legacy=False)["state"]["key"].tolist(),
        "random": random.getstate(),
        "threads": torch.get_num_threads(),
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "process group": torch.distributed.is_initialized(),
        "logging": [(each.level, list(each.handlers), each.disabled) for each in loggers],
        "environment": {k: v for k, v in os.environ.items() if k.startswith(WATCHED)},
        "mlflow": (mlflow.get_tracking_uri(), mlflow.active_run().info.run_id),
    }


@pytest.fixture
def host(spark, tracking):
    context, threads = spark.sparkContext, torch.get_num_threads()
    context.setJobGroup("the host's group", "the host's description")
    torch.set_num_threads(3)
    with mlflow.start_run() as run:
        yield run
    torch.set_num_threads(threads)
    for key in ("spark.jobGroup.id", "spark.job.description", "spark.job.interruptOnCancel"):
        context.setLocalProperty(key, None)


@pytest.mark.parametrize("engine", [pytest.param("rdd", marks=pytest.mark.slow), "barrier"])
def test_fitting_tracking_scoring_and_saving_leave_it_alone(
    spark, points, host, tracking, engine, tmp_path
):
    module = nn.Sequential(nn.Dropout(), nn.Linear(3, 2))
    callbacks = [MLflowCallback(), TensorBoardCallback(tmp_path)]
    before, cached = global_state(spark), spark.sparkContext._jsc.getPersistentRDDs()

    model = TorchClassifier(module, engine=engine, numWorkers=2, callbacks=callbacks).fit(points)
    model.transform(points).collect()
    model.save(str(tmp_path / "model"))
    model.summary.plot(tmp_path / "curves.png")

    assert global_state(spark) == before
    # `cached` keeps earlier tests' RDDs alive, which a garbage collection would otherwise drop.
    assert set(spark.sparkContext._jsc.getPersistentRDDs()) == set(cached)
    run = tracking.get_run(host.info.run_id)
    assert (run.info.status, run.data.params["engine"]) == ("RUNNING", engine)
