"""Spark ML estimators over `Trainer`."""

from importlib.util import find_spec

if find_spec("pyspark") is None:
    raise ImportError('sparkopt.ml needs pyspark: pip install "sparkopt[spark]"')

from sparkopt.ml.classification import TorchClassificationModel, TorchClassifier
from sparkopt.ml.regression import TorchRegressionModel, TorchRegressor

__all__ = ["TorchClassificationModel", "TorchClassifier", "TorchRegressionModel", "TorchRegressor"]
