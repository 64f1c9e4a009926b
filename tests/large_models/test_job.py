"""The job with `build_on_workers` and `shard_model`, against the job without them."""

import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from sparkopt import load_weights
from sparkopt.job.cli import main
from tests.job.test_commands import HEADER, fruit, predict, train, write_csv

pytestmark = [pytest.mark.usefixtures("spark"), pytest.mark.slow]


def adapted(input_shape, outputs):
    base = nn.Linear(input_shape[0], 6).requires_grad_(False)
    return nn.Sequential(base, nn.Tanh(), nn.Linear(6, outputs)).double()


def test_the_same_weights_and_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # or `tests` would count as the user's code, and travel by value
    data = write_csv(tmp_path / "fruit.csv", [HEADER, *fruit()])
    common = [f"data.path={data}", "data.label=kind", f"model.name={__name__}:adapted"]
    common += ["trainer.epochs=3", "trainer.seed=3", "trainer.early_stopping=5", "optimizer.lr=0.1"]
    on_workers = ["trainer.build_on_workers=true"]
    variants = {"plain": [], "built": on_workers}
    if torch.__version__ >= "2.13":
        variants["sharded"] = [*on_workers, "trainer.shard_model=true"]

    found = {}
    for name, settings in variants.items():
        run, scored = tmp_path / name, tmp_path / f"{name} scored"
        summary = train(run, *common, *settings, f"trainer.checkpoint_dir={name}-checkpoints")
        assert predict(run, data, scored, "--trust-code") == 0
        scores = sorted(pq.read_table(scored)["prediction_probability"].to_pylist())
        trained = {key: value for key, value in load_weights(run).items() if key[0] != "0"}
        found[name] = summary["val_loss"], scores, trained
        torch.testing.assert_close(found[name], found["plain"])
        assert ("0.weight" in load_weights(run)) == (name == "plain")


def test_it_needs_a_checkpoint_dir(tmp_path, capsys):
    assert main(["train", f"--output={tmp_path}", "--set=trainer.build_on_workers=true"]) == 2
    assert "needs a trainer.checkpoint_dir" in capsys.readouterr().err
