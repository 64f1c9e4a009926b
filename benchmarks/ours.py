"""A workload on sparkopt, as a user would write it, with the trainer's defaults."""

import statistics
from typing import Any

import torch.nn.functional as F
from pyspark.sql import DataFrame, SparkSession
from torch import nn

from benchmarks.workloads import WORKERS, Workload, cosine
from sparkopt import FitResult, Trainer
from sparkopt.job.session import spark_session
from sparkopt.optim import BMUF, LARS

# The default one is a notebook's, but for its ports, which stay on loopback.
SESSIONS = {"job": spark_session, "default": SparkSession.Builder().getOrCreate}


def fit(
    workload: Workload,
    engine: str,
    block: int | None = None,
    df: DataFrame | None = None,
    validation: DataFrame | None = None,
    loss: Any = F.cross_entropy,
    **more: Any,
) -> tuple[nn.Module, FitResult]:
    model = workload.model()
    if workload.optimizer == "lars":
        optimizer: Any = LARS.for_module(model, lr=0.01, momentum=0.9)
    else:
        kind, options = workload.recipe()
        optimizer = kind(model.parameters(), **options)
    if block is not None:
        optimizer = BMUF(optimizer, block_momentum=None, sync_iter=block)
    if df is None:
        df = SparkSession.active().read.parquet(*workload.training_files())
    settings = {"num_workers": WORKERS, "scheduler": cosine, "progress": False} | more
    trainer = Trainer(
        model, loss, optimizer, batch_size=workload.batch_size, engine=engine, **settings
    )
    return model, trainer.fit(df, validation, workload.epochs)


def step_ms(result: FitResult) -> float:
    """The median over the epochs after the first, the driver's share of each step included."""
    steady = [record["seconds"] for record in result.history[1:] or result.history]
    return 1000 * statistics.median(steady) / result.history[0]["step"]
