import os
import re
import sys

import matplotlib.image
import pytest

from tests.conftest import ROOT
from tests.shipping.conftest import run

NOTEBOOKS = ROOT / "notebooks"

# As a notebook server does it: cell by cell in __main__, with a session that is already there.
AS_CELLS = """
import pathlib, sys
from pyspark.sql import SparkSession
from tests.conftest import BASE_SETTINGS

spark = given = SparkSession.Builder().master("local[2]").config(map=BASE_SETTINGS).getOrCreate()
for cell in pathlib.Path(sys.argv[1]).read_text().split("# COMMAND ----------"):
    exec(cell)
assert spark is given and spark.conf.get("spark.log.level") == "OFF"
"""


def execute(folder, *arguments):
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW", "PYSPARK"))}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MPLBACKEND": "agg"}
    output = run([sys.executable, *arguments], folder, variables)
    (plot,) = folder.glob("runs/*/*.png")
    assert matplotlib.image.imread(plot).std() > 0.05
    return output


def figure_after(words, output):
    return float(re.search(rf"{re.escape(words)} +([\d.]+)", output)[1])


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.py")), ids=lambda path: path.stem)
def test_the_source_format_is_databricks(path):
    header, _, body = path.read_text().partition("\n")
    assert header == "# Databricks notebook source"
    for cell in body.split("# COMMAND ----------"):
        compile(cell, path.name, "exec")
        assert len({line.startswith("# MAGIC") for line in cell.strip().splitlines()}) == 1


@pytest.mark.slow
def test_the_quick_start_uses_the_notebooks_session(tmp_path):
    output = execute(tmp_path, "-c", AS_CELLS, NOTEBOOKS / "quick_start.py")
    validated = float(re.findall(r"val_accuracy ([\d.]+)", output)[-1])
    assert figure_after("test rows:", output) == pytest.approx(validated, abs=0.002)
    assert validated > 0.78


@pytest.mark.slow
def test_all_five_algorithms_learn(tmp_path):
    output = execute(tmp_path, NOTEBOOKS / "five_algorithms.py")
    for name in ("LARS", "NovoGrad", "NT-ASGD", "BMUF", "K-FAC"):
        assert float(re.search(rf"^{name} .* ([\d.]+)$", output, re.MULTILINE)[1]) > 0.75, name


@pytest.mark.slow
def test_the_pipeline_is_tuned_saved_and_tracked(tmp_path):
    output = execute(tmp_path, NOTEBOOKS / "ml_pipeline.py")
    assert figure_after("test rows:", output) > 0.95
    assert figure_after("(0, 2):", output) == 1
    assert len(list(tmp_path.glob("mlruns/**/MLmodel"))) == 5  # two rates in two folds, and a refit
