"""What a cluster offers, and whether that is enough, asked before any training starts."""

import logging
import math
import pickle
import time
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from pyspark import SparkContext, TaskContext
from pyspark.sql import DataFrame

from sparkopt.cluster.broadcasts import Published
from sparkopt.errors import ClusterError, WorkerError, missing_module

logger = logging.getLogger("sparkopt")

DYNAMIC_ALLOCATION = "spark.dynamicAllocation.enabled"
_REGISTRATION_SECONDS = 20  # how long after its start an application may still be gaining executors


def context_of(df: DataFrame) -> SparkContext:
    if type(df).__module__.startswith("pyspark.sql.connect"):
        raise ClusterError(
            "Training needs RDDs, which a Spark Connect session lacks; unset spark.remote and use "
            "classic Spark (on Databricks, dedicated access mode)."
        )
    if not isinstance(df, DataFrame):
        raise ValueError(f"expected a Spark DataFrame, not {type(df).__name__}")
    return df.sparkSession.sparkContext


def is_enabled(context: SparkContext, key: str) -> bool:
    return str(context.getConf().get(key, "false")).strip().lower() == "true"


def is_local(context: SparkContext) -> bool:
    return str(context.master).partition("[")[0] == "local"


def assigns_gpus(context: SparkContext) -> bool:
    return bool(context.getConf().get("spark.task.resource.gpu.amount"))


def task_slots(context: SparkContext) -> int:
    """How many tasks the live executors can run at once, busy or not."""
    scala_context: Any = context._jsc.sc()
    profile = scala_context.resourceProfileManager().defaultResourceProfile()
    return scala_context.maxNumConcurrentTasks(profile)


def await_slots(context: SparkContext, wanted: int, seconds: float | None = None) -> int:
    """The slots once there are `wanted`, or after `seconds`; by default, once start-up is over."""
    if seconds is None:
        seconds = context.startTime / 1000 + _REGISTRATION_SECONDS - time.time()
    deadline = time.monotonic() + (0 if is_local(context) else seconds)
    while (slots := task_slots(context)) < wanted and time.monotonic() < deadline:
        time.sleep(0.2)
    return slots


def most_slots(context: SparkContext) -> int:
    """The most task slots that this application has had at once."""
    scala_context: Any = context._jsc.sc()
    executors = scala_context.statusStore().executorList(False)  # the dead ones too
    changes = []
    for executor in map(executors.apply, range(executors.size())):
        changes.append((executor.addTime().getTime(), executor.maxTasks()))
        if executor.removeTime().isDefined():
            changes.append((executor.removeTime().get().getTime(), -executor.maxTasks()))
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def await_executors(context: SparkContext, seconds: float) -> None:
    """YARN and Kubernetes may take minutes to start the executors that were asked for."""
    master, scala_context = str(context.master), context._jsc.sc()
    if not master.startswith(("yarn", "k8s")) or is_enabled(context, DYNAMIC_ALLOCATION):
        return
    wanted = int(context.getConf().get("spark.executor.instances", "2"))
    deadline = context.startTime / 1000 + seconds
    while scala_context.getExecutorIds().size() < wanted and time.time() < deadline:
        time.sleep(0.5)


def result_limit(context: SparkContext) -> float:
    """The most bytes that one job may return to the driver."""
    conf: Any = context.getConf()
    return conf._jconf.getSizeAsBytes("spark.driver.maxResultSize", "1g") or math.inf


def check_result_size(context: SparkContext, size: int) -> None:
    if (limit := result_limit(context)) < size:
        raise ClusterError(
            f"This model returns {size / 2**20:.1f} MiB to the driver in one job, and "
            f"spark.driver.maxResultSize allows {limit / 2**20:.1f}; raise it to "
            f'{(size >> 20) + 2}m or more, or use engine="barrier".'
        )


def probe_executors(context: SparkContext, program: Published, tasks: int) -> None:
    """Have the executors load the pickled program, which also warms their Python workers."""

    broadcasts = program.broadcasts

    # Nested, so that it travels by value and can report that sparkopt itself is missing.
    def load(records: Iterable[Any]) -> Iterator[tuple[str, str]]:
        list(records)
        try:
            from sparkopt.cluster.broadcasts import frames_in
            from sparkopt.cluster.tasks import run_task
            from sparkopt.worker.device import assigned_gpu, cuda_is_usable

            pickle.loads(b"".join(frames_in(broadcasts)))
        except ModuleNotFoundError as error:
            yield "missing", error.name or str(error)
        except Exception as error:
            yield "failed", f"{type(error).__name__}: {error}"
        else:
            if assigned_gpu(TaskContext.get()) is not None and not cuda_is_usable():
                yield "no cuda", ""
            yield from run_task(lambda *_: (), 0, ())

    findings = dict(context.parallelize([], tasks).mapPartitions(load).collect())
    if "missing" in findings:
        raise missing_module(findings["missing"])
    if "failed" in findings:
        raise WorkerError(
            f"{findings['failed']}\nThe executors could not load the model; give them the same "
            "packages as the driver."
        )
    if "no cuda" in findings:
        logger.warning("Spark assigns GPUs, but torch on the executors has no CUDA; using the CPU.")
