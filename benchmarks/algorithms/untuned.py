"""Two programs that give an algorithm nothing but an SGD that suits the model."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from pyspark.sql import DataFrame
from torch import nn
from torch.optim import SGD

from benchmarks.workloads import DATA, Workload, test_accuracy
from sparkopt import Trainer
from sparkopt.job.session import spark_session
from sparkopt.optim import BMUF, KFAC

_TWELVE = {"num_workers": 12, "batch_size": 384}
_LARGE = {"num_workers": 2, "batch_size": 1024}
_Program = Callable[[nn.Module, SGD], dict[str, Any]]
_PROGRAMS: dict[str, _Program] = {
    "BMUF": lambda _, sgd: {"optimizer": BMUF(sgd, sync_iter=4), **_TWELVE},
    "Averaging": lambda _, sgd: {"optimizer": BMUF(sgd, sync_iter=4, block_momentum=0), **_TWELVE},
    "K-FAC": lambda model, sgd: {"optimizer": sgd, "preconditioner": KFAC(model), **_LARGE},
    "SGD": lambda _, sgd: {"optimizer": sgd, **_LARGE},
}


def _accuracy(program: _Program, rows: DataFrame, seed: int) -> float:
    model = Workload().model()
    arguments = program(model, SGD(model.parameters(), lr=0.05, momentum=0.9))
    trainer = Trainer(
        model, F.cross_entropy, engine="local", seed=seed, progress=False, **arguments
    )
    trainer.fit(rows, epochs=2)
    return test_accuracy(model)


def untuned_programs(seeds: int) -> Iterator[str]:
    with spark_session() as spark:
        rows = spark.read.parquet(str(DATA / "train"))
        for name, program in _PROGRAMS.items():
            accuracy = statistics.mean(_accuracy(program, rows, seed) for seed in range(seeds))
            yield f"{name}, untuned, after two epochs: {accuracy:.4f}"
