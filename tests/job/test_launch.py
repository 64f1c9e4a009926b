"""The job as a process of its own."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def run(command, cwd, **environment):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | environment
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_the_bundled_cut_trains_from_a_zip_on_separate_executors(tmp_path):
    with zipfile.ZipFile(tmp_path / "sparkopt.zip", "w") as archive:
        for file in (ROOT / "sparkopt").rglob("*"):
            if "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(ROOT))
    options = ["--master", "local-cluster[2,1,1024]", "--py-files", "sparkopt.zip"]
    done = run(["spark-submit", *options, ROOT / "jobs/train.py"], tmp_path, PYTHONPATH="")
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "runs/sample/summary.json").read_text())
    assert summary["rows"] == 4000
    assert summary["val_accuracy"] > 0.8
    last_line = done.stdout.splitlines()[-1]
    assert last_line.startswith(f"Validation accuracy {summary['val_accuracy']:.4f}")


def test_a_misspelt_column_shows_no_java(tmp_path):
    (tmp_path / "rows.csv").write_text("size,species\n1,a\n2,b\n")
    arguments = ["train", "--data=rows.csv", "--label=specis"]
    done = run([sys.executable, "-m", "sparkopt", *arguments], tmp_path)
    assert done.returncode == 1
    (line,) = (line for line in done.stderr.splitlines() if "incubator modules" not in line)
    assert "Did you mean 'species'" in line


@pytest.mark.parametrize("java_home", ["", "no-such-folder"])
def test_a_missing_java_is_one_line(java_home, tmp_path):
    command = [sys.executable, "-m", "sparkopt", "inspect", "rows.csv"]
    done = run(command, tmp_path, PATH=str(tmp_path), JAVA_HOME=java_home)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "Java 17" in line) == (1, True)
