"""`Blobs` that are joined, cut and filtered inside the JVM, and the trial of whether they work.

By the public API each of these is one more trip through a Python worker, which costs as much as a
small training step. Spark would also read the bytecode of each Scala closure, and build a new Kryo
in each task of a shuffle. But forks of Spark, such as Databricks', may lack the private handles.
"""

import logging
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from operator import add, itemgetter
from typing import Any, Self
from weakref import WeakKeyDictionary

from pyspark import RDD, SparkContext, StorageLevel
from pyspark.sql import DataFrame, SparkSession

from sparkopt.errors import ClusterError
from sparkopt.spark.internals import ScalaRdds
from sparkopt.spark.public_rdds import PublicBlobs
from sparkopt.spark.rdds import Blobs, Combine, Task, key, piped, reduced
from sparkopt.spark.settings import allows_private_api
from sparkopt.spark.supervisor import Cleanup

logger = logging.getLogger("sparkopt")

_MOST_PASSES = 4  # over a cached partition, beyond which one shuffle is quicker

_chosen: WeakKeyDictionary[SparkContext, type[Blobs]] = WeakKeyDictionary()
_scala_of = lru_cache(maxsize=1)(ScalaRdds)


def blobs_for(spark: SparkSession) -> type[Blobs]:
    """The faster kind of RDD that works in this session. The first call runs a few tiny jobs."""
    context = spark.sparkContext
    if not allows_private_api(context):
        return PublicBlobs
    if context not in _chosen:
        try:
            _run_trial(JvmBlobs, spark)
            _chosen[context] = JvmBlobs
        except Exception as error:
            _run_trial(PublicBlobs, spark)  # if this fails too, the cluster is at fault
            _chosen[context] = PublicBlobs
            logger.info("Using only pyspark's public API, which is slower, since: %.300s", error)
    return _chosen[context]


class JvmBlobs(Blobs):
    """A Scala RDD of byte arrays, or of pairs of a key and a byte array."""

    def __init__(
        self, scala: ScalaRdds, values: Any = None, pairs: Any = None, group_size: int = 0
    ) -> None:
        self._scala, self._pairs, self._group_size = scala, pairs, group_size
        self._checkpointed: Any = None
        if values is not None:
            self._values = values

    @classmethod
    def of_column(cls, df: DataFrame) -> Self:
        scala = _scala_of(df.sparkSession.sparkContext)
        return cls(scala, scala.from_column(df))

    @classmethod
    def of_tasks(cls, context: SparkContext, tasks: Sequence[Task], owner: ExitStack) -> Self:
        scala, nothing = _scala_of(context), context.parallelize([b""], 1)
        outputs = [scala.from_python(piped(nothing, partial(_alternate, task))) for task in tasks]
        return cls(scala, pairs=scala.pairs(scala.union(outputs)))

    @property
    def partitions(self) -> int:
        return self._values.getNumPartitions()

    @property
    def rdd(self) -> RDD:
        return self._scala.to_python(self._values)

    def map(self, task: Task) -> Self:
        output = self._scala.from_python(piped(self.rdd, partial(_alternate, task)))
        return type(self)(self._scala, pairs=self._scala.pairs(output))

    def only(self, first: int, last: int | None = None) -> Self:
        # An RDD from before a checkpoint keeps its old partitions, and each refers to its parents.
        # Every task would carry that chain, until the scheduler's stack overflowed.
        pairs = self._pairs if self._checkpointed is None else self._scala.pairs(self._checkpointed)
        chosen = self._scala.filter_by_range(pairs, key(first), key((last or first) + 1) - 1)
        return type(self)(self._scala, pairs=chosen)

    def shuffle(self, partitions: int, owner: ExitStack, groups: int = 1) -> Self:
        shuffled = self._scala.shuffle(self._pairs, partitions * groups, owner)
        return type(self)(self._scala, pairs=shuffled, group_size=partitions)

    def group(self, number: int) -> Self:
        return self.select(range(number * self._group_size, (number + 1) * self._group_size))

    def shuffle_to_all(self, partitions: int, owner: ExitStack) -> Self:
        """Into one partition, which is written once and read by all."""
        one = self.shuffle(1, owner)
        return type(self)(self._scala, self._scala.union([one._values] * partitions), one._pairs)

    def reduce_by_key(
        self, task: Task, combine: Combine, partitions: int, owner: ExitStack
    ) -> Self:
        totals = piped(self.rdd, task).reduceByKey(combine, partitions, itemgetter(0))
        # Our shuffle takes the place of pyspark's, since it needs no Kryo.
        combined = self._scala.pairs_before_shuffle(totals)
        return type(self)(self._scala, pairs=combined).shuffle(partitions, owner)

    def merge(self, *others: Self) -> Self:
        if not others:
            return self
        union = self._scala.aligned_union([part._values for part in (self, *others)])
        return type(self)(self._scala, union)

    def select(self, partitions: range) -> Self:
        return type(self)(self._scala, self._scala.prune(self._values, partitions))

    def persist(self, level: StorageLevel, owner: ExitStack) -> Self:
        self._scala.persist(self._pairs, level, owner)
        return self

    def local_checkpoint(self) -> None:
        self._checkpointed = self._scala.local_checkpoint(self._pairs)

    def begin(self) -> Callable[[], object]:
        return self._scala.submit_map_stage(self._pairs)

    def count(self) -> int:
        return self._values.count()

    def collect(self, task: Task | None = None) -> list[Any]:
        return (self.rdd if task is None else piped(self.rdd, task)).collect()

    def _batches(self, records: int, size: int, owner: ExitStack) -> list[Self]:
        if records > _MOST_PASSES * size:
            return super()._batches(records, size, owner)
        keys = range(key(1), key(1) + records)  # py4j would take smaller numbers for Java's ints
        numbered = self._scala.numbered(self._values, keys)
        ranges = ((first, first + size - 1) for first in keys[::size])
        batches = (self._scala.filter_by_range(numbered, *bounds) for bounds in ranges)
        return [type(self)(self._scala, pairs=batch) for batch in batches]

    @cached_property
    def _values(self) -> Any:
        return self._scala.values(self._pairs)


def _alternate(task: Task, index: int, records: Iterable[bytes]) -> Iterator[bytes]:
    """The task's keys and records by turns, as `ScalaRdds.pairs` reads them."""
    for address, record in task(index, records):
        yield struct.pack("!q", address)
        yield record


def _run_trial(kind: type[Blobs], spark: SparkSession) -> None:
    """Use every method once, on two partitions, and check the result."""

    def write(index: int, _: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        yield key(1), b"shared"
        yield key(2), b"state"

    def send(_: int, records: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        return ((2 + partition, bytes(record)) for record in records for partition in (0, 1))

    def count(index: int, records: Iterable[bytes]) -> Iterator[tuple[tuple[int, bytes], int]]:
        return (((1 - index, record), 1) for record in records)

    with Cleanup() as owner:
        kept = kind.of_tasks(spark.sparkContext, [write] * 2, owner)
        kept.persist(StorageLevel.DISK_ONLY, owner).local_checkpoint()
        shared = kept.only(1).shuffle_to_all(2, owner)
        wait = shared.begin()  # the rest is planned meanwhile, as the executors may be busy
        row = spark.range(0, 1, numPartitions=1).selectExpr("binary('row')")
        rows = kind.of_column(row).map(send).shuffle(2, owner, groups=2).group(1)
        totals = shared.merge(kept.only(2), rows).reduce_by_key(count, add, 2, owner)
        wait()
        found = reduced(totals.select(range(1, 2)).stream(2, owner), add)
    if found != {(1, b"shared"): 2, (1, b"state"): 1, (1, b"row"): 1}:
        raise ClusterError(f'A trial of RDDs gave a wrong result; use engine="dataframe".\n{found}')
