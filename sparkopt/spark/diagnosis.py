"""Turning the failure of a Spark job or query into a SparkOptError that names its cause."""

import re

from sparkopt.errors import (
    ClusterError,
    DataError,
    SparkOptError,
    WorkerLostError,
    WorkerTimeoutError,
    missing_module,
    not_shared,
)
from sparkopt.spark.redaction import redact
from sparkopt.spark.tasks import TaskFault

_LOSS = re.compile(
    r"ExecutorLostFailure|FetchFailed|Checkpoint block|CHECKPOINT_RDD_BLOCK|TaskResultLost"
    r"|exited unexpectedly|Executor heartbeat timed out"
    r"|Could not recover from a failed barrier|BarrierJobSlotsNumberCheckFailed|SPARK-24819"
)
_HANG_UP = r"Connection reset|Broken pipe|EOFException"
# A data source can lose a connection too. Only the stack shows that it was to a Python worker.
_SPARK_HUNG_UP = re.compile(
    rf"(?:{_HANG_UP}).*\n(?:\s+at (?:java|sun|jdk)\..*\n)*"
    r"\s+at org\.apache\.(?:arrow|spark\.(?:api\.python|sql\.execution\.python))\."
)
_SCRATCH_IS_GONE = re.compile(
    r"(?:FILE_NOT_EXIST|PATH_NOT_FOUND|FileNotFoundException).*/sparkopt_[0-9a-f]{32}/"
)


def timed_out(
    who: str, timeout: float, where: str = "", reads_input: bool = False
) -> WorkerTimeoutError:
    culprit = "the DataFrame's source or its UDFs" if reads_input else "the model or the transform"
    return WorkerTimeoutError(
        f"{who} made no progress for {timeout:g} s; look for a hang in {culprit}, or raise "
        f"`timeout`.\n{where}".strip()
    )


def diagnose(error: Exception, reads_input: bool = False) -> SparkOptError:
    """Find the cause in Spark's stack trace. `reads_input`: the job ran the user's DataFrame."""
    text = redact(str(error))  # a data source may quote its URL
    if fault := TaskFault.find(text):
        return fault
    if module := re.search(r"ModuleNotFoundError: No module named '([^']+)'", text):
        return missing_module(module[1])
    if "StatusCode.UNAVAILABLE" in text:
        return ClusterError(
            "The Spark Connect server does not answer; if it ran out of memory, raise "
            f"spark.driver.memory. A new session can resume from `checkpoint_dir`.\n{text}"
        )
    if _SCRATCH_IS_GONE.search(text):
        return not_shared()
    lines = [line.strip(": ") for line in text.splitlines() if not re.match(r"\s|$", line)]
    lines = [line for line in lines if not line.startswith("An error occurred while calling")]
    raised = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    in_python = [line for line in raised if not line.startswith(("org.", "java.", "io.", "scala."))]
    cause = (in_python or raised or lines or [type(error).__name__])[0][:400]
    details = "\n".join(line for line in text.splitlines() if not line.startswith("\t"))
    if "spark.driver.maxResultSize" in text:
        return ClusterError(f"A result is too large; raise spark.driver.maxResultSize.\n{details}")
    if "java.lang.OutOfMemoryError" in text:
        return ClusterError(
            "A JVM ran out of memory; raise spark.executor.memory, or in local mode "
            f"spark.driver.memory.\n{details}"
        )
    hung_up = _SPARK_HUNG_UP.search(text) if reads_input else re.search(_HANG_UP, text)
    if not in_python and (hung_up or _LOSS.search(text)):
        return WorkerLostError(f"A worker or an executor was lost.\n{details}")
    if reads_input:
        return DataError(f"Spark could not compute the DataFrame: {cause}\n{details}")
    return ClusterError(f"A Spark job failed: {cause}\n{details}")


def host_in(failure: str) -> str:
    """That of the task which Spark's message says was lost."""
    found = re.search(r"\(TID \d+\) \((\S+) executor", failure)
    return found[1] if found else "a host that the executors' logs name"
