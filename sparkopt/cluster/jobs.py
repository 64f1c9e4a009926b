"""The jobs of one fit on classic Spark, where the driver can see what their tasks do."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkContext
from pyspark.errors import PySparkException

from sparkopt.cluster import interrupts
from sparkopt.cluster.cleanup import Cleanup
from sparkopt.cluster.diagnosis import diagnose, timed_out
from sparkopt.cluster.supervisor import Supervisor, T
from sparkopt.errors import (
    ClusterError,
    SparkOptError,
)

_LOOK_SECONDS = 10.0  # between two looks at a job that takes long
_RETRY_SECONDS = 0.1  # between two tries to cancel
_DESCRIPTION = "spark.job.description"


class Jobs(Supervisor):
    """Tags jobs rather than grouping them, so that a notebook's Cancel button keeps working."""

    def __init__(self, context: SparkContext, patience: float = 1800) -> None:
        """A job may wait `patience` seconds for a slot on a cluster that runs no task at all."""
        super().__init__()
        self.context, self._patience = context, patience
        # CrossValidator's threads share one set of properties, and would get each other's tags.
        scala_context: Any = context._jsc.sc()
        scala_context.setLocalProperties(scala_context.getLocalProperties().clone())

    @contextmanager
    def named(
        self, description: str, *, timeout: float | None = None, reads_input: bool = False
    ) -> Iterator[None]:
        with interrupts.held(self.cancel), self._running(description, timeout, reads_input):
            yield

    @contextmanager
    def scope(self) -> Iterator[ExitStack]:
        # Outside the `Cleanup`, which would take its error for a failure to clean up.
        with _dead_jvm_named(self.context), super().scope() as stack:
            yield stack

    @contextmanager
    def _running(
        self, description: str, timeout: float | None, reads_input: bool
    ) -> Iterator[None]:
        previous: Any = self.context.getLocalProperty(_DESCRIPTION)
        self.context.setLocalProperty(_DESCRIPTION, f"sparkopt: {description}")
        self.context.addJobTag(self.tag)
        finished, expired = threading.Event(), list[SparkOptError]()
        watch = partial(self._watch, description, timeout, finished, expired)
        threading.Thread(target=watch, daemon=True).start()
        with Cleanup() as afterwards:
            afterwards.callback(self.context.setLocalProperty, _DESCRIPTION, previous)
            afterwards.callback(self.context.removeJobTag, self.tag)
            afterwards.callback(finished.set)
            try:
                yield
            except (Py4JJavaError, PySparkException) as error:
                raise expired[0] if expired else diagnose(error, reads_input) from None
            except BaseException:
                # Before anything else: Spark's scheduler dies if a live job loses a shuffle.
                afterwards.callback(self.cancel)
                raise

    def in_background(self, work: Callable[[], None]) -> threading.Thread:
        """Run jobs on a thread that inherits this one's job group and scheduler pool."""
        scala_context: Any = self.context._jsc.sc()
        properties = scala_context.getLocalProperties().clone()

        def run() -> None:
            scala_context.setLocalProperties(properties)
            work()

        thread = threading.Thread(target=run, name=self.tag, daemon=True)
        thread.start()
        return thread

    @contextmanager
    def meanwhile(self, check: Callable[["Jobs"], T]) -> Iterator[Callable[[], T]]:
        """Run `check` beside the block, whose jobs its failure ends. Its result is for afterwards.

        Its error takes the place of the block's, as it would if it had run first.
        """
        own, outcome, ended = Jobs(self.context, self._patience), Future[T](), threading.Event()

        def run() -> None:
            try:
                outcome.set_result(check(own))
            except BaseException as error:
                outcome.set_exception(error)
                with suppress(Py4JError, ConnectionError):
                    while not ended.wait(_RETRY_SECONDS):  # the next job may not have begun yet
                        self.cancel()

        thread = self.in_background(run)
        try:
            with interrupts.held(own.cancel):
                while not (outcome.done() or own._activity()[0]):  # so that it gets its slots first
                    thread.join(0.01)
            try:
                yield outcome.result
            except Exception:
                outcome.result()
                raise
            outcome.result()
        finally:
            ended.set()
            with suppress(Py4JError, ConnectionError):
                while not outcome.done():  # after Ctrl-C
                    own.cancel()
                    thread.join(_RETRY_SECONDS)
            thread.join()

    def cancel(self) -> None:
        """Cancel our jobs, and give their tasks a few seconds to die."""
        self.context.cancelJobsWithTag(self.tag)
        deadline = time.monotonic() + 10
        while any(self._activity()) and time.monotonic() < deadline:
            time.sleep(0.02)

    def runs_last_stage(self) -> bool:
        """Whether our latest job has got past its shuffles, and has been given its slots."""
        return self._activity(stages=slice(-1, None))[1] > 0

    def _activity(self, stages: slice = slice(None)) -> tuple[bool, int]:
        """Whether our latest job is running, and how many tasks of these stages are alive."""
        scala_context: Any = self.context._jsc.sc()
        latest = max(scala_context.statusTracker().getJobIdsForTag(self.tag), default=None)
        tracker = self.context.statusTracker()
        job = None if latest is None else tracker.getJobInfo(latest)
        if job is None:
            return False, 0
        found = map(tracker.getStageInfo, sorted(job.stageIds)[stages])
        return job.status == "RUNNING", sum(stage.numActiveTasks for stage in found if stage)

    def _watch(
        self, job: str, timeout: float | None, finished: threading.Event, why: list[SparkOptError]
    ) -> None:
        """Cancel a job whose tasks hang or never start. Waiting for a busy slot is neither."""
        due_at, needed_at = time.monotonic() + (timeout or math.inf), time.monotonic()
        while not (why or finished.wait(min(timeout or math.inf, self._patience, _LOOK_SECONDS))):
            with suppress(Py4JError, ConnectionError, AttributeError):  # the session has ended
                (running, tasks), now = self._activity(), time.monotonic()
                if tasks or not running or self._cluster_is_busy():
                    needed_at = now
                if timeout is not None and now >= due_at:
                    why += [timed_out(f"The job for {job}", timeout)] if tasks else []
                    due_at = now + timeout
                if now - needed_at > self._patience:
                    why.append(_never_started(job, self._patience))
                if why:
                    self.cancel()

    def _cluster_is_busy(self) -> bool:
        tracker = self.context.statusTracker()
        stages = map(tracker.getStageInfo, tracker.getActiveStageIds())
        return any(stage.numActiveTasks for stage in stages if stage)


@contextmanager
def _dead_jvm_named(context: SparkContext) -> Iterator[None]:
    try:
        yield
    except (Py4JError, ConnectionError) as error:
        if _has_jvm(context):
            raise
        raise ClusterError(
            "Spark's JVM on the driver has died, most often for lack of memory; raise "
            "spark.driver.memory, and start a new session."
        ) from error


def _has_jvm(context: SparkContext) -> bool:
    with suppress(Py4JError, ConnectionError):
        return context.defaultParallelism > 0
    return False


def _never_started(job: str, seconds: float) -> ClusterError:
    return ClusterError(
        f"Spark has run no task for {seconds:g} s while the job {job!r} was waiting; check that "
        "executors have started and have the cores and GPUs that a task asks for."
    )
