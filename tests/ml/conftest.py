import numpy as np
import pytest
import torch
from pyspark.ml.linalg import Vectors
from torch import nn

FEATURES = np.random.default_rng(0).normal(size=(48, 3))
CLASSES = FEATURES.argmax(axis=1)
WEIGHTS = np.linspace(0.5, 2, 48)
HELD_OUT = np.arange(48) % 4 == 0
QUICK = {"engine": "barrier", "numWorkers": 1, "progress": False}


def linear(outputs):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Linear(3, outputs, dtype=torch.float64)


def table(spark):
    rows = [
        (row, Vectors.dense(x), float(label), "abc"[label], float(weight), bool(held_out))
        for row, (x, label, weight, held_out) in enumerate(
            zip(FEATURES, CLASSES, WEIGHTS, HELD_OUT, strict=True)
        )
    ]
    names = ["id", "features", "label", "kind", "weight", "held_out"]
    return spark.createDataFrame(rows, names).coalesce(1).localCheckpoint()


@pytest.fixture
def points(spark):
    return table(spark)


def column(df, name):
    return np.array([row[0] for row in df.orderBy("id").select(name).collect()])
