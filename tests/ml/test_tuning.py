import pytest
import torch
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from pyspark.sql import functions as sql
from torch.nn import functional

from sparkopt.ml import TorchClassifier
from tests.ml.conftest import CLASSES, FEATURES, linear

X, Y = torch.tensor(FEATURES), torch.tensor(CLASSES)


def one_step(rows, lr):
    module = linear(3)
    functional.cross_entropy(module(X[rows]), Y[rows]).backward()
    torch.optim.SGD(module.parameters(), lr=lr).step()
    return module


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["rdd", "barrier"])
def test_parallel_cross_validation_scores_each_fit_apart(points, engine, tmp_path):
    # Two barrier fits want four of the three slots, so one has to wait for the other.
    estimator = TorchClassifier(linear(3), optimizer="sgd", engine=engine, numWorkers=2)
    rates, folds = [0.1, 2.0], torch.arange(48) % 2
    tuned = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.lr, rates).build(),
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
        numFolds=2,
        foldCol="fold",
        parallelism=2,
    ).fit(points.withColumn("fold", (sql.col("id") % 2).cast("int")))

    def held_out_loss(lr, fold):
        rows = folds == fold
        return functional.cross_entropy(one_step(~rows, lr)(X[rows]), Y[rows]).item()

    expected = [(held_out_loss(lr, 0) + held_out_loss(lr, 1)) / 2 for lr in rates]
    assert tuned.avgMetrics == pytest.approx(expected)
    tuned.save(str(tmp_path / "tuned"))
    best = CrossValidatorModel.load(str(tmp_path / "tuned")).bestModel
    assert best.getLr() == 2.0
    torch.testing.assert_close(best.module.weight, one_step(folds >= 0, 2.0).weight)
