"""`sparkopt train` on a wide CSV file, beside the same command on penguins."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workloads import alternate

_PENGUINS = Path(__file__).parents[1] / "examples" / "penguins.csv"
_ROWS, _COLUMNS = 300, 2000


def write_wide(path: Path) -> None:
    """Half of the columns hold fractions and half whole numbers. One cell in 200 is empty."""
    random = np.random.default_rng(0)
    values = random.normal(size=(_ROWS, _COLUMNS))
    cells = np.char.mod("%.4f", values)
    cells[:, ::2] = np.char.mod("%d", 10 * values[:, ::2])
    cells[random.random(cells.shape) < 0.005] = ""
    labels = np.where(values[:, :10].sum(1) > 0, "yes", "no")
    header = ",".join([*(f"gene{number}" for number in range(_COLUMNS)), "label"])
    np.savetxt(path, np.c_[cells, labels], "%s", ",", header=header, comments="")


def _train(data: Path, label: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        options = "--data", str(data), "--label", label, "--output", f"{folder}/run"
        start = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "sparkopt", "train", *options])
        return {"seconds": time.perf_counter() - start}


def wide_table(rounds: int) -> Iterator[str]:
    """From the start of the process to its end."""
    with tempfile.TemporaryDirectory() as folder:
        write_wide(data := Path(folder, "wide.csv"))
        runs = {"wide": partial(_train, data, "label")}
        runs["penguins"] = partial(_train, _PENGUINS, "species")
        wide, narrow = (figures["seconds"] for figures in alternate(rounds, **runs).values())
    yield f"The job on {_COLUMNS} columns: {wide:.1f} s, {wide / narrow:.2f}x its {narrow:.1f} s"
