"""48 rows of 8 features in 3 classes, and the plain loop over them."""

import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import frame

ROWS = 48
X = torch.randn(ROWS, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long() + (X[:, 1] > 0.5)


def table(features=X, label=Y, **others):
    columns = {"features": features, "label": label} | others
    return pa.table({k: v.tolist() if torch.is_tensor(v) else v for k, v in columns.items()})


def frame_of(spark, table):
    from pyspark.sql.pandas.types import from_arrow_schema

    rows = [tuple(row.values()) for row in table.to_pylist()]
    return frame(spark, rows, from_arrow_schema(table.schema))


def twice(build):
    """Two equal results of `build`, since not everything can be copied."""
    built = []
    for _ in range(2):
        torch.manual_seed(1)
        built.append(build())
    return built


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 6), *middle, nn.Tanh(), nn.Linear(6, 3)).double()


def sgd(*modules):
    parameters = [p for module in modules for p in module.parameters() if p.requires_grad]
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def plain(model, loss=F.cross_entropy, optimizer=None, x=X, y=Y, steps=3, after_step=None):
    """Gives the loss of each step."""
    optimizer, losses = optimizer or sgd(model), []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        losses.append(value.item())
        if after_step:
            after_step()
    return losses


def assert_told(heard, *phrases):
    """There was exactly one warning, and it has these phrases."""
    (warning,) = heard()
    assert all(phrase in warning for phrase in phrases), warning
