"""The estimators, the job and the quick start, over Spark Connect."""

import json
import os
import sys
from pathlib import Path

import pyspark
import pytest
import torch
from pyspark.ml import Pipeline, PipelineModel
from torch import nn

from sparkopt import CheckpointError, ClusterError, Trainer, predict
from sparkopt.job.cli import main
from sparkopt.ml import TorchClassificationModel, TorchClassifier, TorchRegressor
from tests.conftest import ROOT
from tests.shipping.conftest import run
from tests.shipping.test_notebooks import NOTEBOOKS, execute, figure_after
from tests.support import assert_same_model, global_batches, mlp, plain_loop

pytestmark = pytest.mark.slow

# As on a client that has only the packages for Spark Connect.
AS_CELLS = """
import pathlib, sys
sys.modules["py4j"] = sys.modules["pyspark.core"] = None
from pyspark.sql import SparkSession

spark = SparkSession.builder.remote(sys.argv[2]).getOrCreate()
for cell in pathlib.Path(sys.argv[1]).read_text().split("# COMMAND ----------"):
    exec(cell)
"""


def test_the_quick_start_runs_unchanged(sessions, spark, tmp_path):
    output = execute(tmp_path, "-c", AS_CELLS, NOTEBOOKS / "quick_start.py", sessions.address)
    assert "engine dataframe" in output
    assert figure_after("test rows:", output) > 0.78


def test_a_classifier_fits_and_scores(df, scratch):
    classifier = TorchClassifier(mlp(), optimizer="sgd", lr=0.5, batchSize=7)
    fitted, expected = classifier.setTrainerOptions(scratch).fit(df), mlp()
    batches = global_batches(df.selectExpr("features", "bigint(label) label"), 7, 1)
    plain_loop(expected, torch.optim.SGD(expected.parameters(), 0.5), batches)
    assert_same_model(fitted.module, expected)
    for row in fitted.transform(df).collect():
        logits = expected(torch.tensor(row.features, dtype=torch.float64))
        assert row.prediction == logits.argmax()
        assert list(row.probability) == pytest.approx(logits.softmax(0).tolist())


def test_a_pipeline_is_saved_and_loaded(df, tmp_path):
    fitted = Pipeline(stages=[TorchRegressor(nn.Linear(4, 1))]).fit(df)
    fitted.save(str(tmp_path / "pipeline"))
    loaded = PipelineModel.load(str(tmp_path / "pipeline"))
    assert sorted(loaded.transform(df).collect()) == sorted(fitted.transform(df).collect())


def test_a_stage_is_replaced_only_when_asked_and_only_where_both_sides_reach(
    df, tmp_path, monkeypatch
):
    first, second = (TorchClassifier(mlp(), lr=lr).fit(df) for lr in (0.1, 0.2))
    first.save(path := str(tmp_path / "stage"))
    with pytest.raises(Exception, match="already exists"):
        second.save(path)
    with monkeypatch.context() as older, pytest.raises(CheckpointError, match="Before Spark 4"):
        older.setattr(pyspark, "__version__", "3.5.0")
        second.write().overwrite().save(path)
    assert_same_model(TorchClassificationModel.load(path).module, first.module)
    second.write().overwrite().save(path)
    assert_same_model(TorchClassificationModel.load(path).module, second.module)
    monkeypatch.chdir(tmp_path)  # which is not the server's folder
    with pytest.raises(CheckpointError, match="both this process and the server must reach"):
        first.save("relative")


@pytest.fixture
def penguins(spark, tmp_path):
    rows = spark.read.csv(
        str(ROOT / "examples" / "penguins.csv"), header=True, inferSchema=True, nullValue="NA"
    )
    rows.write.parquet(path := str(tmp_path / "penguins"))
    spark.read.parquet(path).createOrReplaceTempView("penguins")
    return path


@pytest.mark.parametrize(
    ("source", "scratch"), [("table", "serverless"), ("parquet", "cached")], indirect=["scratch"]
)
def test_the_job_trains_and_predicts(spark, penguins, scratch, tmp_path, source):
    data = "penguins" if source == "table" else penguins
    model, scored = str(tmp_path / "model"), str(tmp_path / "scored")
    settings = [f"--set=trainer.{key}={json.dumps(value)}" for key, value in scratch.items()]
    assert main(["train", "--data", data, "--label", "species", "--output", model, *settings]) == 0
    assert main(["predict", model, "--data", data, "--output", scored]) == 0
    assert spark.read.parquet(scored).where("prediction = species").count() > 330


def test_the_job_says_what_it_cannot_do(penguins, serverless, tmp_path, capsys):
    train = ["train", "--label", "species", "--output", str(tmp_path / "run"), "--data"]
    for arguments, words in (
        ([penguins], "give a `work_dir`"),
        ([penguins, "--set", "trainer.engine=rdd"], 'or "dataframe"'),
        ([str(ROOT / "examples" / "penguins.csv")], "name a catalog table, or a typed format"),
        ([penguins + "-absent"], "there is no such file or folder"),
    ):
        assert main([*train, *arguments]) != 0
        assert words in capsys.readouterr().err


def test_the_job_is_refused_on_a_client_without_spark_ml(penguins, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(pyspark, "__version__", "3.5.0")
    assert main(
        ["train", "--data", penguins, "--label", "species", "--output", str(tmp_path / "a")]
    )
    assert "which Spark Connect has from Spark 4.0" in capsys.readouterr().err


def test_the_job_prepares_and_trains_as_on_classic_spark(sessions, tmp_path):
    """Every kind of column, with other spellings and missing values."""
    columns = (
        "if(id % 9 = 0, null, id % 13) AS count",
        "pow(2, id % 23) AS long_tail",
        "array('red', 'Red ', 'blue', null)[id % 4] AS colour",
        "date_add('2024-01-01', int(id * 3)) AS day",
        "id % 3 = 0 AS flag",
        "named_struct('a', sin(id)) AS nested",
        "array(cos(id), sin(id * 2)) AS pair",
        "id % 13 + id % 4 + sin(id) AS `the label`",
    )
    data, scored = str(tmp_path / "rows"), {}
    sessions.get("local[3]").range(200).selectExpr(*columns).write.parquet(data)
    train = ["train", "--data", data, "--label", "the label", "--set", "optimizer.name=bmuf"]
    for name, start in {"classic": sessions.get, "connect": sessions.connect}.items():
        spark, model, output = start("local[3]"), tmp_path / name, tmp_path / f"{name} scored"
        assert main([*train, "--set", "trainer.epochs=2", "--output", str(model)]) == 0
        assert main(["predict", str(model), "--data", data, "--output", str(output)]) == 0
        rows = spark.read.parquet(str(output)).orderBy("day").collect()
        scored[name] = [row.prediction for row in rows]
    assert scored["connect"] == pytest.approx(scored["classic"], abs=1e-4)


def test_the_job_runs_under_spark_submit(sessions, penguins, tmp_path):
    submit = [Path(sys.executable).with_name("spark-submit"), "--remote", sessions.address]
    job = [ROOT / "jobs" / "train.py", "--data", penguins, "--label", "species"]
    variables = os.environ | {"SPARK_HOME": str(Path(pyspark.__file__).parent)}
    del variables["SPARK_CONNECT_MODE_ENABLED"]  # by this process's own session
    output = run([*submit, *job], tmp_path, variables)
    assert "engine dataframe" in output
    assert figure_after("Validation accuracy", output) > 0.95


def test_a_model_from_a_function_trains_and_scores(df, scratch, tmp_path):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.5)

    df, folder = df.selectExpr("features", "bigint(label) label"), tmp_path / "run"
    options = {"batch_size": 7, "num_workers": 2, "checkpoint_dir": folder} | scratch
    Trainer(mlp, nn.CrossEntropyLoss(), sgd, **options).fit(df)
    plain_loop(expected := mlp(), sgd(expected), global_batches(df, 7, 1))
    for row in predict(mlp, df, folder).collect():
        logits = expected(torch.tensor(row.features, dtype=torch.float64))
        assert row.prediction == pytest.approx(logits.tolist())
    with pytest.raises(ClusterError, match="shard_model"):
        Trainer(mlp, nn.CrossEntropyLoss(), sgd, checkpoint_dir=folder, shard_model=True).fit(df)
