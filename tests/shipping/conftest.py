"""Environments that hold a real install of the package, and processes to run in them."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.conftest import ROOT


class Environment:
    """A new virtual environment that borrows the installed packages, but not the checkout."""

    def __init__(self, folder, without=()):
        self.folder, self.python = folder, folder / ".venv" / "bin" / "python"
        venv.create(folder / ".venv", symlinks=True)
        self.packages = next(folder.glob(".venv/lib/python*/site-packages"))
        self.borrowed = folder / "borrowed"
        self.borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not any(name in entry.name.lower() for name in ("sparkopt", *without)):
                (self.borrowed / entry.name).symlink_to(entry)
        (self.packages / "borrowed.pth").write_text(f"{self.borrowed}\n")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PYSPARK"))}
        self.variables = inherited | {"SPARK_HOME": str(self.borrowed / "pyspark")}

    def run(self, *command):
        return run(command, self.folder, self.variables)

    def install(self, requirement):
        self.run(self.python, "-m", "pip", "install", requirement)
        assert not (self.packages / "torch").exists()
        found = self.run(self.python, "-c", "import sparkopt; print(sparkopt.__file__)")
        assert Path(found.strip()).is_relative_to(self.packages)


@contextmanager
def started(command, folder, variables=None, output=subprocess.PIPE):
    """A process that ends with the block, and its JVMs with it."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=variables,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(command, folder, variables=None):
    with started(command, folder, variables) as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the package as it is now, so that no build touches the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "sparkopt", folder / "sparkopt")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run([*git, *step], folder)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", repository], folder)
    return next(folder.glob("sparkopt-*.whl"))
