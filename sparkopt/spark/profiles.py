"""The cores and GPUs of the tasks that run the model, by Spark's stage-level scheduling."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from sparkopt.errors import ClusterError
from sparkopt.spark import settings
from sparkopt.spark.internals import java_causes

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext
    from pyspark.resource import ResourceProfile


class TaskResources(NamedTuple):
    """None stands for what the session gives to every task."""

    cpus: int | None = None
    gpus: float | None = None

    def __bool__(self) -> bool:
        return self != (None, None)

    def cpus_in(self, context: SparkContext) -> float:
        return self.cpus or settings.cpus_a_task(context.getConf())

    def gpus_in(self, context: SparkContext) -> float:
        return settings.gpus_a_task(context) if self.gpus is None else self.gpus

    def profile(self, context: SparkContext) -> ResourceProfile:
        return _profile(context, max(int(self.cpus_in(context)), 1), self.gpus_in(context))

    def given_to(self, rdd: RDD) -> RDD:
        return rdd.withResources(self.profile(rdd.context)) if self else rdd

    def check_support(self, context: SparkContext) -> None:
        try:
            self.given_to(context.emptyRDD())
        except Exception as error:  # py4j's
            cause = next((java.text for java in java_causes(error)), str(error))
            raise self.refusal("This cluster has no stage-level scheduling", cause) from None

    def too_many(self) -> ClusterError:
        asked = (f"{name}_per_worker={n}" for name, n in self._asdict().items() if n is not None)
        return ClusterError(
            f"No executor has room for {' with '.join(asked)}; ask for less, or raise "
            "spark.executor.cores or spark.executor.resource.gpu.amount."
        )

    def refusal(self, reason: str, cause: str = "") -> ClusterError:
        keys = "spark.task.cpus", "spark.task.resource.gpu.amount"
        asked = [each for each in zip(self._fields, keys, self, strict=True) if each[2] is not None]
        options = " and ".join(f"{name}_per_worker" for name, *_ in asked)
        cure = " and ".join(f"{key}={amount}" for _, key, amount in asked)
        return ClusterError(
            f"{reason}, so leave out {options}, and start the session with {cure}.\n{cause}".strip()
        )


AS_THE_SESSION = TaskResources()


@lru_cache(maxsize=8)  # Spark keeps every profile, and refuses two in one stage
def _profile(_: SparkContext, cpus: int, gpus: float) -> ResourceProfile:
    from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

    requests = TaskResourceRequests().cpus(cpus)
    return (
        ResourceProfileBuilder().require(requests.resource("gpu", gpus) if gpus else requests).build
    )
