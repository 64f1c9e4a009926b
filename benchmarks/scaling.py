"""What a step of the rdd engine costs, and what grows with the rows."""

import json
import operator
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from benchmarks import ours
from benchmarks.workloads import WORKERS, Workload, alternate
from sparkopt import Callback
from sparkopt.job.session import spark_session
from sparkopt.reporting import Progress


class Enough(Exception):
    pass


class StepTimer(Callback):
    """Ends the run after `steps`."""

    def __init__(self, steps: int) -> None:
        self.steps, self.marks = steps, list[tuple[int, float]]()

    def on_progress(self, progress: Progress) -> None:
        self.marks.append((progress.step, time.perf_counter()))
        if progress.step >= self.steps:
            raise Enough

    def median_ms(self, first: int = 10, last: float = float("inf")) -> float:
        spans = pairwise(mark for mark in self.marks if first <= mark[0] <= last)
        return 1000 * statistics.median((t1 - t0) / (s1 - s0) for (s0, t0), (s1, t1) in spans)


def _copies(times: int) -> DataFrame:
    """The training rows several times over, each copy with its own first pixel."""
    rows = SparkSession.active().read.parquet(*Workload().training_files())
    marked = "concat(array(float({} / 255)), slice(features, 2, 783)) features"
    return reduce(
        DataFrame.union, (rows.selectExpr(marked.format(i), "label") for i in range(times))
    )


def _rdd_step(times: int) -> dict[str, float]:
    timer = StepTimer(40)
    with suppress(Enough):
        ours.fit(Workload(optimizer="lars"), "rdd", df=_copies(times), callbacks=[timer])
    return {"ms": timer.median_ms()}


def _bare_job() -> dict[str, float]:
    """In the Python workers that sparkopt has already tuned, which only helps it."""
    pairs = SparkSession.active().sparkContext.parallelize([(0, 1), (1, 1)] * WORKERS, WORKERS)
    seconds = []
    for _ in range(50):
        start = time.perf_counter()
        pairs.reduceByKey(operator.add, WORKERS).collect()
        seconds.append(time.perf_counter() - start)
    return {"ms": 1000 * statistics.median(seconds[10:])}


def rdd_steps(rounds: int) -> Iterator[str]:
    with spark_session():
        runs = {"step": partial(_rdd_step, 1), "bare": _bare_job, "tenfold": partial(_rdd_step, 10)}
        step, bare, tenfold = (figures["ms"] for figures in alternate(rounds, **runs).values())
    yield f"LARS step on rdd: {step:.0f} ms, {step / bare:.2f}x a bare job's {bare:.0f} ms"
    yield f"The same with ten times the rows: {tenfold:.0f} ms, {tenfold / step:.2f}x"


def python_memory(field: str) -> dict[str, float]:
    """A field of /proc in MiB, of this process, the largest Python worker below it, and all."""
    status, children = {}, defaultdict(list)
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            fields = dict(line.split(":", 1) for line in path.read_text().splitlines())
            status[int(fields["Pid"])] = fields
            children[int(fields["PPid"])].append(int(fields["Pid"]))
    family = [int(Path("/proc/self").resolve().name)]
    for pid in family:
        family += children[pid]
    pythons = [status[pid] for pid in family if "python" in status[pid]["Name"]]
    driver, *workers = (int(fields.get(field, "0").split()[0]) / 1024 for fields in pythons)
    return {"driver": driver, "worker": max(workers, default=0), "workers": sum(workers)}


def _epoch_and_peaks(engine: str, times: int) -> dict[str, float]:
    peaks, done = defaultdict[str, float](float), threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            peaks.update(
                {who: max(size, peaks[who]) for who, size in python_memory("RssAnon").items()}
            )

    threading.Thread(target=watch, daemon=True).start()
    epochs = 6 if times > 1 else 21  # short epochs are the noisier
    _, result = ours.fit(Workload(epochs=epochs, lr=0.05), engine, 120, _copies(times))
    done.set()
    # The second epoch runs while the system is still writing the dealt rows to disk.
    seconds = [record["seconds"] for record in result.history[1:]]
    return {"epoch": statistics.median(seconds), "second epoch": seconds[0], **peaks}


def rows_tenfold(rounds: int) -> Iterator[str]:
    """BMUF on 60,000 and 600,000 rows, each in a new process."""

    def in_new_process(engine: str, times: int) -> dict[str, float]:
        command = [sys.executable, "-m", __name__, engine, str(times)]
        return json.loads(subprocess.check_output(command))

    for engine in ("barrier", "rdd"):
        runs = {f"{engine} x{times}": partial(in_new_process, engine, times) for times in (1, 10)}
        few, many = alternate(rounds, **runs).values()
        yield (
            f"Ten times the rows on {engine}: epoch {few['epoch']:.2f} to {many['epoch']:.2f} s "
            f"({many['epoch'] / few['epoch']:.1f}x), the second {few['second epoch']:.2f} to "
            f"{many['second epoch']:.2f} s; driver's peak heap {few['driver']:.0f} to "
            f"{many['driver']:.0f} MiB, a worker's {few['worker']:.0f} to {many['worker']:.0f} MiB"
        )


def long_run(_: int) -> Iterator[str]:
    """500 steps on rdd: their time, and the memory of the driver, the JVM and a worker."""
    memory: dict[int, dict[str, float]] = {}

    class Sampler(StepTimer):
        def on_progress(self, progress: Progress) -> None:
            if (due := 500 if 250 in memory else 250) <= progress.step:
                jvm: Any = SparkSession.active().sparkContext._jvm
                runtime = jvm.Runtime.getRuntime()
                runtime.gc()
                used = (runtime.totalMemory() - runtime.freeMemory()) / 2**20
                memory[due] = python_memory("RssAnon") | {"JVM": used}
            super().on_progress(progress)

    timer = Sampler(500)
    with spark_session(), suppress(Enough):
        ours.fit(Workload(optimizer="lars"), "rdd", callbacks=[timer])
    sizes = ", ".join(
        f"{who} {memory[250][who]:.0f} to {memory[500][who]:.0f}" for who in memory[250]
    )
    yield (
        f"500 steps on rdd: {timer.median_ms(50, 150):.0f} ms at steps 50-150, "
        f"{timer.median_ms(400):.0f} ms at 400-500; MiB at steps 250 and 500: {sizes}"
    )


if __name__ == "__main__":
    with spark_session():
        print(json.dumps(_epoch_and_peaks(sys.argv[1], int(sys.argv[2]))))
