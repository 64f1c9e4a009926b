"""`load_weights`, `sparkopt export` and `predict(weights=)`."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from sparkopt import CheckpointError, Trainer, load_weights, predict
from sparkopt.checkpoint import loading
from sparkopt.job.cli import main
from sparkopt.optim import BMUF, NTASGD
from tests import without_spark
from tests.exactness.problem import X, frame_of, mlp, sgd, table


class Annealed(nn.Module):
    """Tied and frozen weights, a buffer, and a plain attribute that training moves."""

    def __init__(self):
        super().__init__()
        self.body, self.calls = mlp(nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 6)), 0
        self.body[3].weight = self.body[2].weight
        self.body[0].requires_grad_(False)

    def forward(self, x):
        self.calls += self.training
        return self.body(x) * (1 + self.calls)


def train(folder, steps=3, validation=None, **options):
    torch.manual_seed(0)
    options |= {"batch_size": 12, "num_workers": 2, "progress": False, "checkpoint_dir": folder}
    trainer = Trainer(model := Annealed(), F.cross_entropy, sgd, **options)
    without_spark.fit(trainer, table(), validation, max_steps=steps)
    return model.eval()


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.5}, {"early_stopping": 9}])
@pytest.mark.parametrize("steps", [6, 8])
def test_they_are_those_that_the_fit_left_in_the_model(tmp_path, options, steps):
    model = train(tmp_path, steps, table(), **options)
    assert_equal(load_weights(tmp_path), model.state_dict())


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.5}])
def test_an_earlier_step_has_what_a_fit_that_ended_there_leaves(tmp_path, options):
    train(tmp_path / "long", 8, checkpoint_interval=0, keep_checkpoints=9, **options)
    expected = train(tmp_path / "short", 4, **options)
    assert_equal(load_weights(tmp_path / "long", step=4), expected.state_dict())
    with pytest.raises(CheckpointError, match=r"no checkpoint of step 99; it has \[.*4, .*8\]"):
        load_weights(tmp_path / "long", step=99)


def test_a_damaged_file_is_named_when_it_is_first_read(tmp_path):
    train(tmp_path)
    (file,) = tmp_path.glob("step-*/model.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    weights = load_weights(tmp_path)
    assert weights["body.0.bias"].shape == (6,)  # which is frozen, and in another file
    with pytest.raises(CheckpointError, match=r"model.safetensors does not match its checksum"):
        weights["body.2.bias"]


@pytest.mark.parametrize("name", ["", "missing", "step-0000000003/model.json"])
def test_a_path_with_no_weights_is_refused(tmp_path, name):
    train(tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"holds no checkpoint|Cannot read"):
        load_weights(tmp_path / "run" / name if name else tmp_path)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_model_folders_of_every_format(version):
    files = list(Path(__file__).parents[1].glob(f"job/model_format_{version}/**/model.safetensors"))
    assert files
    for file in files:
        assert_equal(load_weights(file.parent), safetensors.torch.load_file(file))


def test_checkpoints_of_every_format():
    manifests = list(Path(__file__).parents[1].glob("training/checkpoints/**/manifest.json"))
    assert {json.loads(path.read_text())["format_version"] for path in manifests} == {1, 2, 3}
    for manifest in manifests:
        weights = load_weights(manifest.parents[1], int(manifest.parent.name[5:]))
        stored = safetensors.torch.load_file(manifest.with_name("model.safetensors"))
        assert weights
        assert {name[1:] for name in stored if name[1] != "<"} <= weights.keys()
        assert all(value is not None for value in weights.values())


@pytest.mark.parametrize("gigabytes", ["5", "3e-7"])
def test_an_export_is_the_state_dict_and_needs_no_spark(tmp_path, gigabytes):
    expected, output = train(tmp_path / "run").state_dict(), tmp_path / "export"
    arguments = ["export", tmp_path / "run", "--output", output, "--max-file-gb", gigabytes]
    code = (
        "import sys; sys.modules['pyspark'] = None; from sparkopt.job.cli import main; exit(main())"
    )
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    files = {path.name: safetensors.torch.load_file(path) for path in output.glob("*.safetensors")}
    assert_equal({key: value for held in files.values() for key, value in held.items()}, expected)
    assert_equal(load_weights(output), expected)
    if gigabytes != "5":
        index = json.loads((output / "model.safetensors.index.json").read_text())
        assert len(files) > 2
        assert index["weight_map"] == {key: name for name, held in files.items() for key in held}


def test_an_export_replaces_only_an_export_and_only_if_asked_to(tmp_path, capsys):
    train(tmp_path / "run")
    (output := tmp_path / "export").mkdir()
    (output / "tokenizer.json").touch()
    command = ["export", str(tmp_path / "run"), "--output", str(output)]
    statuses = [main([*command, *more]) for more in (["--max-file-gb=3e-7"], [], ["--overwrite"])]
    assert statuses == [0, 2, 0]
    assert "pass --overwrite" in capsys.readouterr().err
    names = {path.name for path in output.iterdir()}
    assert names == {"_sparkopt_export", "model.safetensors", "tokenizer.json"}
    (output / "_sparkopt_export").unlink()
    assert main([*command, "--overwrite"]) == 2


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Annealed()

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize(
    ("model", "are_large"), [(Annealed, False), (Wrapped, True), (Annealed(), False)]
)
def test_predict_loads_them_over_its_model(spark, tmp_path, monkeypatch, model, are_large):
    """Large ones are read by the workers themselves."""
    expected = train(tmp_path)
    monkeypatch.setattr(loading, "_BATCH_BYTES", 1 if are_large else 1 << 20)
    rows = predict(model, frame_of(spark, table()), weights=tmp_path).collect()
    scores, inputs = (torch.tensor([row[at] for row in rows], dtype=X.dtype) for at in (2, 0))
    torch.testing.assert_close(scores, expected(inputs))


@pytest.mark.slow
def test_predict_sends_them_if_only_the_driver_can_read_them(sessions, tmp_path, monkeypatch):
    mount = {"spark.hadoop.fs.viewfs.mounttable.weights.link./a": tmp_path.as_uri()}
    df, expected = frame_of(sessions.get("local[3]", mount), table()), train(tmp_path / "run")
    monkeypatch.setattr(loading, "_BATCH_BYTES", 1)
    rows = predict(Annealed, df, "viewfs://weights/a/run").collect()
    scores, inputs = (torch.tensor([row[at] for row in rows], dtype=X.dtype) for at in (2, 0))
    torch.testing.assert_close(scores, expected(inputs))


def wider():
    model = Annealed()
    model.body[-1] = nn.Linear(6, 4)
    return model


def deeper():
    model = Annealed()
    model.body.append(nn.Linear(3, 3).double())
    return model


@pytest.mark.parametrize(
    ("model", "how"),
    [(mlp, "is not among the model's"), (wider, r"is \[3"), (deeper, "lack the model's 'body")],
)
def test_predict_refuses_the_weights_of_another_model(spark, tmp_path, model, how):
    train(tmp_path)
    with pytest.raises(CheckpointError, match=f"of another model: their .*{how}"):
        predict(model, frame_of(spark, table()), tmp_path)


def export(run, output):
    assert main(["export", str(run), "--output", str(output), "--overwrite"]) == 0
    return output


def test_an_export_beside_the_checkpoints_does_not_hide_newer_ones(tmp_path):
    train(tmp_path)
    export(tmp_path, tmp_path)
    assert_equal(train(tmp_path, 6).state_dict(), load_weights(tmp_path))


def test_another_process_notices_that_an_export_was_replaced_or_is_missing(tmp_path):
    train(tmp_path / "run")
    sent = pickle.dumps(load_weights(output := export(tmp_path / "run", tmp_path / "export")))
    train(tmp_path / "run", 6)
    export(tmp_path / "run", output)
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        dict(pickle.loads(sent))
    shutil.rmtree(output)
    assert not loading.can_be_read(pickle.loads(sent))


def test_predict_loads_an_export_of_a_model_that_renames_its_keys(spark, tmp_path):
    def build():
        return nn.Sequential(checkpoint_wrapper(nn.Linear(X.shape[1], 3).double()))

    options = {"num_workers": 2, "progress": False, "checkpoint_dir": tmp_path / "run"}
    without_spark.fit(Trainer(expected := build(), F.cross_entropy, sgd, **options), table())
    output = export(tmp_path / "run", tmp_path / "export")
    rows = predict(build, frame_of(spark, table()), output).collect()
    scores, inputs = (torch.tensor([row[at] for row in rows], dtype=X.dtype) for at in (2, 0))
    torch.testing.assert_close(scores, expected(inputs))


def test_a_checkpoint_without_the_weights_to_evaluate_is_refused(tmp_path):
    model, options = mlp(), {"checkpoint_interval": 0, "keep_checkpoints": 9, "batch_size": 12}
    (averager := NTASGD(model.parameters(), 0.1, non_monotone_interval=0)).observe(1)
    assert averager.observe(2)
    options |= {"num_workers": 2, "progress": False, "checkpoint_dir": tmp_path}
    trainer = Trainer(model, F.cross_entropy, BMUF(averager, sync_iter=2), **options)
    without_spark.fit(trainer, table(), table(), max_steps=6)
    assert_equal(load_weights(tmp_path), model.state_dict())
    with pytest.raises(CheckpointError, match="not those that it evaluates"):
        load_weights(tmp_path, step=2)
