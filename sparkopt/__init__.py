"""Train PyTorch models on Spark DataFrames."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkopt.compat import pickled_names
from sparkopt.errors import (
    CheckpointError,
    ClusterError,
    DataError,
    NonFiniteError,
    SparkOptError,
    WorkerError,
    WorkerLostError,
    WorkerTimeoutError,
)

if TYPE_CHECKING:
    from sparkopt.checkpoint.weights import load_weights
    from sparkopt.inference import predict
    from sparkopt.model.peers import all_gather
    from sparkopt.reporting.callback import Callback
    from sparkopt.reporting.result import FitResult
    from sparkopt.trainer import Trainer
    from sparkopt.training.stopping import EarlyStopping

__version__ = "0.2.0"
__all__ = [
    "Callback",
    "CheckpointError",
    "ClusterError",
    "DataError",
    "EarlyStopping",
    "FitResult",
    "NonFiniteError",
    "SparkOptError",
    "Trainer",
    "WorkerError",
    "WorkerLostError",
    "WorkerTimeoutError",
    "all_gather",
    "load_weights",
    "predict",
]

# Imported on first use, so that `sparkopt.optim` works on a host without pyspark.
_LAZY = {
    "Callback": "sparkopt.reporting.callback",
    "EarlyStopping": "sparkopt.training.stopping",
    "FitResult": "sparkopt.reporting.result",
    "Trainer": "sparkopt.trainer",
    "all_gather": "sparkopt.model.peers",
    "load_weights": "sparkopt.checkpoint.weights",
    "predict": "sparkopt.inference",
}

pickled_names.install()


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'sparkopt' has no attribute {name!r}")
    try:
        return getattr(import_module(_LAZY[name]), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "pyspark":
            raise
        raise ImportError(f'sparkopt.{name} needs pyspark: pip install "sparkopt[spark]"') from None
