"""What the driver of a classic session can see of its executors and jobs.

The JVM has exact answers, behind private handles. Where one of those fails, pyspark's public API
gives an estimate.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar

from sparkopt.spark import internals, settings
from sparkopt.spark.profiles import AS_THE_SESSION, TaskResources

if TYPE_CHECKING:
    from pyspark import SparkContext, SparkStageInfo

T = TypeVar("T")


def task_slots(context: SparkContext, wanted: TaskResources = AS_THE_SESSION) -> int:
    """How many tasks the live executors can run at once, busy or not."""
    profile = wanted.profile(context) if wanted else None
    if (slots := _ask_jvm(internals.max_concurrent_tasks, context, profile)) is not None:
        return slots
    return settings.tasks_on(_cores(context), context.getConf(), wanted.cpus)


def counts_slots(context: SparkContext) -> bool:
    """Whether `task_slots` is exact."""
    is_asked = _ask_jvm(internals.max_concurrent_tasks, context) is not None
    return is_asked or settings.is_local(context)


def most_slots(context: SparkContext, wanted: TaskResources = AS_THE_SESSION) -> int:
    """The most task slots that this application has had at once."""
    changes = sorted(_ask_jvm(internals.slot_changes, context) or ())
    most = max(accumulate(change for _, change in changes), default=0) or task_slots(context)
    if wanted and (now := task_slots(context)):
        return most * task_slots(context, wanted) // now
    return most


def executors(context: SparkContext) -> int:
    if settings.is_local(context):
        return 1
    count = _ask_jvm(internals.executor_count, context)
    cores_each = int(context.getConf().get("spark.executor.cores", "1"))
    return _cores(context) // cores_each if count is None else count


def driver_heap(context: SparkContext) -> int:
    """In bytes. The JVM is asked, since spark.driver.memory may have been set too late."""
    asked = settings.heap(context.getConf(), "driver")
    found = _ask_jvm(internals.driver_heap, context) or asked
    return asked if 0.85 * asked < found < asked else found  # some collectors leave out a reserve


def executor_heap(context: SparkContext) -> int:
    is_driver = settings.is_local(context)
    return driver_heap(context) if is_driver else settings.heap(context.getConf(), "executor")


def least_heap(context: SparkContext) -> int:
    return min(driver_heap(context), executor_heap(context))


def job_ids(context: SparkContext, tag: str, group: str | None, earlier: set[int]) -> set[int]:
    """The jobs with this tag. The estimate is those of `group`, without the `earlier` ones."""
    tagged = _ask_jvm(internals.job_ids_for_tag, context, tag)
    if tagged is None:
        return set(context.statusTracker().getJobIdsForGroup(group)) - earlier
    return tagged


def counters(context: SparkContext, stage: SparkStageInfo) -> int | None:
    """A number that grows while the stage's tasks read or write, if it can be read."""
    if settings.is_local(context):  # where Spark's counters stay at zero until a task ends
        return None
    return _ask_jvm(internals.stage_counters, context, stage.stageId)


def running_tasks(context: SparkContext, stage: SparkStageInfo) -> str:
    """Such as "task 0 on host-1 of stage 3", or "2 tasks of stage 3" if the hosts are unknown."""
    tasks = _ask_jvm(internals.running_tasks, context, stage.stageId, stage.currentAttemptId)
    listed = ", ".join(f"task {index} on {host}" for index, host in tasks or ())
    return f"{listed or f'{stage.numActiveTasks} tasks'} of stage {stage.stageId}"


def _ask_jvm(question: Callable[..., T], context: SparkContext, *arguments: Any) -> T | None:
    """None if private handles are turned off, or this one fails."""
    if settings.allows_private_api(context):
        with suppress(Exception):
            return question(context, *arguments)
    return None


def _cores(context: SparkContext) -> int:
    """An estimate on a cluster: at least 2, or spark.default.parallelism if that is set."""
    threads = re.match(r"local(?:$|\[(\d+))", str(context.master))
    return int(threads[1] or 1) if threads else context.defaultParallelism
