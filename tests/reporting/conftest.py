import os
from importlib.metadata import version

import pytest
import torch
from torch import nn

from sparkopt.reporting import RunInfo

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture
def points(spark):
    generator = torch.Generator().manual_seed(0)
    rows = [(x.tolist(), int(x[0] > 0)) for x in torch.randn(24, 3, generator=generator)]
    return (
        spark.createDataFrame(rows, "features array<float>, label long")
        .coalesce(1)
        .localCheckpoint()
    )


def run_info(model=None, *, inputs=None, history=(), **parameters):
    shapes = inputs or {None: ((3,), "float32")}
    return RunInfo(model or nn.Linear(3, 2), parameters, shapes, 40, 2, 5, list(history))


def record(epoch, **figures):
    return {"epoch": epoch, "step": 5 * epoch, "rows": 40, "loss": 1.0, "seconds": 2.0, **figures}


def store_in(folder):
    """The kind of local store that this MLflow uses by default."""
    if version("mlflow").startswith("2."):
        return (folder / "mlruns").as_uri()
    return f"sqlite:///{folder}/mlflow.db"


@pytest.fixture(scope="module")
def tracking(tmp_path_factory):
    import mlflow  # only now that its telemetry is off

    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # artifacts go to ./mlruns
        patch.setenv("MLFLOW_TRACKING_URI", store_in(folder))
        yield mlflow.MlflowClient()
