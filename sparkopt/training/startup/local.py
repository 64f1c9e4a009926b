"""The start of a fit on the local engine, which needs Spark only to read the rows."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext

from pyspark.sql import DataFrame

from sparkopt.data.dataset import DataOptions, Dataset, hashed_columns
from sparkopt.data.order import ceil_div
from sparkopt.data.spool import from_blob, to_blob_rows
from sparkopt.engines.local.dataset import LocalDataset
from sparkopt.errors import DataError
from sparkopt.spark.resources import Hardware
from sparkopt.spark.sessions import fetch, is_connect
from sparkopt.training.startup.base import Startup
from sparkopt.training.startup.memory import machine_bytes

_RESULT_BYTES = 16 << 20  # the driver's JVM holds a result several times over


class LocalStartup(Startup):
    def _frames_from_a_worker(
        self, task: Callable[[], Iterable[bytes]], stack: ExitStack
    ) -> Iterable[bytes]:
        return task()

    def _count_slots(self) -> int:
        return 1

    def _count_gpus(self) -> int:
        return 1

    def _send_program(self, stack: ExitStack) -> bytes:
        return self._pickled_program()

    def _probing(self, program: bytes) -> AbstractContextManager[Callable[[], Hardware]]:
        return nullcontext(lambda: Hardware(self.options.device or "cpu"))

    def _dataset(self, df: DataFrame, name: str, options: DataOptions, stack: ExitStack) -> Dataset:
        blobs = hashed_columns(df, options).mapInArrow(to_blob_rows, "blob binary")
        (size,) = fetch(blobs.selectExpr("coalesce(sum(length(blob)), 0) AS size"))["size"]
        if size > (limit := machine_bytes() // 4):
            raise DataError(
                f'The {name} data takes {size >> 20} MiB, and engine="local" collects at most '
                f"{limit >> 20}, a quarter of this machine's memory; train on a sample, or use "
                "another engine."
            )
        parts = blobs.repartition(ceil_div(size, _RESULT_BYTES) or 1)
        # A classic DataFrame's own iterator leaves its rows in the driver's JVM.
        rows = (parts if is_connect(df.sparkSession) else parts.rdd).toLocalIterator()
        batches = (from_blob(row.blob) for row in rows)
        return LocalDataset(batches, name, options, self.workers, stack)
