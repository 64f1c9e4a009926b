"""Regression on one number per row."""

from typing import Any

from pyspark.sql import Column, DataFrame
from torch import Tensor, nn

from sparkopt.ml.base import RowOutputs, TorchEstimator, TorchModel
from sparkopt.worker.program import Measure


class TorchRegressionModel(TorchModel):
    """Adds `prediction`."""

    def _head(self) -> nn.Module:
        return RowOutputs(self.module)

    def _columns(self, outputs: Column) -> list[tuple[str, Column, dict[str, Any]]]:
        return [(self.getPredictionCol(), outputs[0].cast("double"), {})]


class TorchRegressor(TorchEstimator[TorchRegressionModel]):
    """Trains a copy of `model`, which gives [rows] or [rows, 1], by squared error.

    Any Param may be given by keyword; `explainParams()` lists them.
    """

    _MODEL = TorchRegressionModel

    def _measures(self) -> tuple[Measure, dict[str, Measure]]:
        return _squared_error, {}

    def _target(self, dataset: DataFrame, label: Column, width: int) -> Column:
        if width != 1:
            raise ValueError(
                f"the model gives {width} values for a row, and TorchRegressor takes one; "
                "sparkopt.Trainer fits several targets"
            )
        return label


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    return (output.reshape(len(target)) - target).square()
