"""What a cluster offers, and whether that is enough, asked before any training starts."""

from __future__ import annotations

import logging
import math
import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pyspark import TaskContext

from sparkopt.devices.gpus import Gpus, no_cuda, survey
from sparkopt.errors import ClusterError, missing_module, not_loaded
from sparkopt.spark import settings, status
from sparkopt.spark.broadcasts import Published
from sparkopt.spark.profiles import AS_THE_SESSION, TaskResources
from sparkopt.spark.tasks import run_task

if TYPE_CHECKING:
    from pyspark import SparkContext

logger = logging.getLogger("sparkopt")

_REGISTRATION_SECONDS = 20  # how long after its start an application may still be gaining executors
_LEAST_RESULT, _LARGEST_RESULT = 16 << 20, 96 << 20  # for heaps up to 1 GB, and from 3.5 GB


def check_gpu_resources(context: SparkContext) -> None:
    if settings.is_local(context) and settings.gpus_a_task(context):
        raise ClusterError(
            "In local mode Spark schedules no GPUs, and a task that asks for one waits for ever; "
            'unset spark.task.resource.gpu.amount, and pass device="cuda".'
        )


def check_task_resources(context: SparkContext, wanted: TaskResources) -> None:
    """Spark would wait for ever for an executor that is large enough."""
    conf, is_local = context.getConf(), settings.is_local(context)
    cores = float(conf.get("spark.executor.cores", "inf"))
    gpus = float(conf.get("spark.executor.resource.gpu.amount", "0"))
    if not is_local and ((wanted.cpus or 0) > cores or (wanted.gpus or 0) > gpus):
        raise wanted.too_many()
    wanted.check_support(context)
    if await_slots(context, 1) and not status.task_slots(context, wanted):
        raise wanted.too_many()


def await_slots(
    context: SparkContext,
    count: int,
    seconds: float | None = None,
    wanted: TaskResources = AS_THE_SESSION,
) -> int:
    """Wait for so many slots, and give their count. By default it waits only during start-up."""
    if seconds is None:
        seconds = context.startTime / 1000 + _REGISTRATION_SECONDS - time.time()
    deadline = time.monotonic() + (0 if settings.is_local(context) else seconds)
    while (slots := status.task_slots(context, wanted)) < count and time.monotonic() < deadline:
        time.sleep(0.2)
    return slots


def await_executors(context: SparkContext, seconds: float) -> None:
    """YARN and Kubernetes may take minutes to start the executors that were asked for."""
    if not str(context.master).startswith(("yarn", "k8s")) or settings.scales(context):
        return
    wanted = int(context.getConf().get("spark.executor.instances", "2"))
    deadline = context.startTime / 1000 + seconds
    while status.executors(context) < wanted and time.time() < deadline:
        time.sleep(0.5)


def result_limit(context: SparkContext) -> float:
    """The most bytes that one job may return to the driver."""
    return settings.size(context.getConf(), "spark.driver.maxResultSize", 1 << 30, "b") or math.inf


def safe_result_size(context: SparkContext) -> float:
    """A JVM holds a result several times over, but each further job and shuffle takes time."""
    by_heap = min(
        max(status.least_heap(context) // 32 - _LEAST_RESULT, _LEAST_RESULT), _LARGEST_RESULT
    )
    return min(result_limit(context) / 1.1, by_heap)


def check_result_size(context: SparkContext, size: int) -> None:
    if (limit := result_limit(context)) < size:
        raise ClusterError(
            f"This model returns {size / 2**20:.1f} MiB to the driver in one job, and "
            f"spark.driver.maxResultSize allows {limit / 2**20:.1f}; raise it to "
            f'{(size >> 20) + 2}m or more, or use engine="barrier".'
        )


def probe_executors(
    context: SparkContext, program: Published, tasks: int, device: str | None, wanted: TaskResources
) -> list[Gpus]:
    """Have the executors load the pickled program, which also warms their Python workers.

    Gives the GPUs that each task finds, unless the CPU was asked for.
    """
    broadcasts = program.broadcasts

    # Nested, so that it travels by value and can report that sparkopt itself is missing.
    def load(records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        list(records)
        try:
            from sparkopt.devices.gpus import survey
            from sparkopt.spark.broadcasts import as_file, frames_in
            from sparkopt.spark.tasks import run_task

            pickle.load(as_file(frames_in(broadcasts)))
        except ModuleNotFoundError as error:
            yield "missing", error.name or str(error)
        except Exception as error:
            yield "failed", f"{type(error).__name__}: {error}"
        else:
            looks = device != "cpu"
            yield from run_task(lambda *_: [("gpus", looks and survey(TaskContext.get()))], 0, ())

    answers = wanted.given_to(context.parallelize([], tasks).mapPartitions(load)).collect()
    findings = dict(answers)
    if "missing" in findings:
        raise missing_module(findings["missing"])
    if "failed" in findings:
        raise not_loaded(findings["failed"])
    return [gpus for _, gpus in answers if gpus]


class Hardware(NamedTuple):
    """What the workers of a fit are expected to get."""

    device: str = "cpu"
    exclusive_gpus: bool = False  # whether each has a GPU to itself


def count_gpus(context: SparkContext, wanted: TaskResources = AS_THE_SESSION) -> int:
    """The cluster's GPUs. If Spark does not schedule them, a task on each executor looks."""
    if amount := wanted.gpus_in(context):
        return math.ceil(status.task_slots(context, wanted) / max(math.floor(1 / amount), 1))
    executors = status.executors(context)
    task = partial(run_task, lambda *_: [survey(TaskContext.get())])
    found = context.parallelize([], max(executors, 1)).mapPartitionsWithIndex(task).collect()
    return gpus_among(found)


def gpus_among(found: Sequence[Gpus]) -> int:
    """How many different GPUs the tasks have `found`. It raises if a task has found none."""
    if not all(gpus.offered for gpus in found):
        raise no_cuda()
    return _distinct(found)


def expected_hardware(found: Sequence[Gpus], requested: str | None, amount: float) -> Hardware:
    """Choose the device, and warn of GPUs that would stay idle.

    `found` is what one task for each worker saw. `amount` is how many GPUs Spark gives to a task.
    """
    if requested == "cpu":
        return Hardware()
    count = gpus_among(found) if requested == "cuda" else _distinct(found)
    workers = len(found)
    if any(gpus.unusable for gpus in found):
        logger.warning(
            "The executors have GPUs, but their torch cannot use CUDA, so they train on the CPU; "
            'install a CUDA build of torch that fits their driver, or pass device="cpu".'
        )
    if not count:
        return Hardware()
    if requested is None and not amount:
        logger.warning(
            "The executors have %d GPU(s) that Spark gives to no task, so they train on the CPU; "
            'pass device="cuda" to use them, or device="cpu" to leave them idle.',
            count,
        )
        return Hardware()
    if count > workers:
        cure = "set spark.task.resource.gpu.amount to 1" if amount else "raise num_workers"
        logger.warning("%d of %d GPUs stay idle; %s.", count - workers, count, cure)
    return Hardware("cuda", exclusive_gpus=amount >= 1 or count >= workers)


def _distinct(found: Sequence[Gpus]) -> int:
    return len({uuid for gpus in found for uuid in gpus.offered})
