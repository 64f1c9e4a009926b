"""The start of a fit by DataFrame operations, which must find out about the cluster by queries."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

from pyspark.sql import DataFrame, SparkSession

from sparkopt.comm import wire
from sparkopt.data.dataset import DataOptions, Dataset
from sparkopt.devices.gpus import Gpus
from sparkopt.engines.dataframe import tasks
from sparkopt.engines.dataframe.dataset import DealtDataset
from sparkopt.engines.dataframe.program import ShippedProgram
from sparkopt.engines.dataframe.router import Router
from sparkopt.engines.dataframe.scratch import Cache, Files, Scratch
from sparkopt.engines.engine import FitContext
from sparkopt.engines.timings import Timings
from sparkopt.spark import resources
from sparkopt.spark.records import contents, records_from
from sparkopt.spark.sessions import default_parallelism, one_partition_a_core
from sparkopt.training.startup.base import Startup


class DataFrameStartup(Startup):
    def open(self, stack: ExitStack, timings: Timings) -> FitContext:
        spark, work_dir = self._spark, self._given.work_dir
        with timings.of("startup"):
            scratch = Cache(spark) if work_dir is None else Files(spark, work_dir)
            stack.callback(self._free, scratch)
            self._ask_executors(partial(scratch.check, self.workers), "try the scratch space")
            self._router = Router(spark, scratch, self.workers)
        return super().open(stack, timings)

    def _frames_from_a_worker(
        self, task: Callable[[], Iterable[bytes]], stack: ExitStack
    ) -> Iterable[bytes]:
        one_task = self._spark.range(0, 1, numPartitions=1)
        return contents(records_from(one_task, lambda _: ((0, 0, frame) for frame in task())))

    def _count_slots(self) -> int:
        return self._ask_executors(partial(default_parallelism, self._spark), "count the cores")

    def _count_gpus(self) -> int:
        return count_gpus(self._spark)

    def _send_program(self, stack: ExitStack) -> ShippedProgram:
        return ShippedProgram(self._router, self._pickled_program())

    def _free(self, scratch: Scratch) -> None:
        is_answering = self._jobs.is_answering()
        with self._jobs.named("free the scratch space") if is_answering else nullcontext():
            scratch.close(is_answering)

    def _probing(
        self, program: ShippedProgram
    ) -> AbstractContextManager[Callable[[], resources.Hardware]]:
        options = self.options

        def probe() -> list[tuple[Gpus, bool]]:
            program.forget()  # in case this is a second try
            task = partial(tasks.probe, options.device != "cpu")
            return list(
                wire.messages(contents(self._router.send_to_workers([program.records], task)))
            )

        answers = self._ask_executors(probe, "check the executors")
        gpus, amount = [seen for seen, _ in answers], float(any(given for _, given in answers))
        found = resources.expected_hardware(gpus, options.device, amount)
        return nullcontext(lambda: found)

    def _dataset(self, df: DataFrame, name: str, options: DataOptions, stack: ExitStack) -> Dataset:
        return DealtDataset(df, name, options, self._router)


def count_gpus(spark: SparkSession) -> int:
    """Those that a task on each core can see."""
    answers = wire.messages(contents(records_from(one_partition_a_core(spark), tasks.find_gpus)))
    return resources.gpus_among([gpus for gpus, _ in answers])
