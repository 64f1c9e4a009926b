import os
import re
import sys

import matplotlib.image
import pytest
import torch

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
    print(output)  # pytest shows it when a figure falls short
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
    for flavor in ("model", "pyfunc"):  # two rates in two folds, and a refit
        assert len(list(tmp_path.glob(f"mlruns/**/{flavor}/MLmodel"))) == 5


@pytest.mark.slow
def test_the_text_classifier_beats_a_guess_and_loads_again(tmp_path):
    output = execute(tmp_path, NOTEBOOKS / "text_classifier.py")
    tuned = figure_after("tuned model:", output)
    assert tuned > figure_after("best guess:", output) + 0.25
    validated = float(re.findall(r"val_accuracy ([\d.]+)", output)[-1])
    assert tuned == pytest.approx(validated, abs=0.011)  # one row may be a tie
    assert "breakpoints under: debugger" in output


@pytest.mark.slow
def test_lora_lowers_the_perplexity_and_stores_only_the_adapters(tmp_path):
    output = execute(tmp_path, NOTEBOOKS / "lora.py")
    untuned = figure_after("of the untuned model:", output)
    assert figure_after("of the tuned model:", output) < 0.8 * untuned
    assert 0 < figure_after("all checkpoints:", output) < 10  # the base model has 328 MB
    assert (tmp_path / "runs/lora/adapter/adapter_model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="shard_model needs torch 2.13")
def test_full_tuning_lowers_the_perplexity_of_the_exported_model(tmp_path):
    output = execute(tmp_path, NOTEBOOKS / "full_tuning.py")
    untuned, tuned = (
        figure_after(f"of the {kind} model:", output) for kind in ("untuned", "tuned")
    )
    assert tuned < 0.8 * untuned
    assert figure_after("of the exported model:", output) == pytest.approx(tuned, abs=0.11)


@pytest.mark.slow
def test_simclr_beats_chance_and_the_untrained_encoder(tmp_path):
    output = execute(tmp_path, NOTEBOOKS / "simclr.py")
    trained = figure_after("of the trained encoder:", output)
    assert trained > figure_after("chance:", output) + 0.6
    assert trained > figure_after("of the untrained encoder:", output) + 0.01


@pytest.mark.slow
def test_the_recommender_finds_the_genres(tmp_path):
    output = execute(tmp_path, "-c", AS_CELLS, NOTEBOOKS / "two_tower.py")
    assert figure_after("of the untrained model:", output) == pytest.approx(0.5, abs=0.05)
    assert figure_after("of the trained model:", output) > 0.83
    recommended = re.search(r"Recommended items: (.*)", output)[1].split()
    assert sum(item.endswith("7") for item in recommended) >= 7
