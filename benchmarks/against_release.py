"""Steady steps beside those of an earlier revision, which git unpacks into a temporary folder."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import ours
from benchmarks.workloads import Workload, alternate
from sparkopt.job.session import spark_session

REVISION = os.environ.get("BENCH_REVISION", "ea7ce71")
_SMALL, _LARGE = Workload(epochs=5, lr=0.05), Workload("10M", epochs=3, files=1, lr=0.01)
_CASES = {
    "barrier, SGD, 0.24M": (_SMALL, "barrier", None),
    "barrier, BMUF, 0.24M": (_SMALL, "barrier", 50),
    "barrier, SGD, 10M": (_LARGE, "barrier", None),
    "rdd, LARS, 0.24M": (Workload(optimizer="lars", epochs=5, files=1), "rdd", None),
    "rdd, BMUF, 0.24M": (_SMALL, "rdd", 50),
}


def release_steps(rounds: int) -> Iterator[str]:
    """Each side runs all the cases in a new process, with its own package and these benchmarks."""

    def steps_in(root: Path) -> dict[str, float]:
        environment = os.environ | {"PYTHONPATH": str(root)}
        printed = subprocess.check_output(
            [sys.executable, "-m", __name__], cwd=root, env=environment
        )
        return json.loads(printed.splitlines()[-1])

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", REVISION, "sparkopt"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for name in ("benchmarks", "data"):
            Path(folder, name).symlink_to(Path(name).absolute())
        now, then = alternate(
            rounds, now=partial(steps_in, Path.cwd()), then=partial(steps_in, Path(folder))
        ).values()
    for name in _CASES:
        ratio = now[name] / then[name]
        yield f"Step, {name}: {now[name]:.2f} ms, {ratio:.2f}x {REVISION}'s {then[name]:.2f} ms"


if __name__ == "__main__":
    with spark_session():
        print(json.dumps({name: ours.step_ms(ours.fit(*case)[1]) for name, case in _CASES.items()}))
