"""RDDs whose records are plain bytes: what the rdd and barrier engines ask of Spark.

`public_rdds` implements them by pyspark's public API, and `jvm_rdds` does the same work faster
through private handles. `jvm_rdds.blobs_for` chooses between the two.
"""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from pyspark import RDD, SparkContext, StorageLevel
from pyspark.sql import DataFrame

from sparkopt.spark.profiles import TaskResources
from sparkopt.spark.tasks import run_task

Task = Callable[[int, Iterable[bytes]], Iterable[Any]]
"""A function of a partition's index and its records."""

Combine = Callable[[Any, Any], Any]

LABEL_STEP = 1 << 32


def key(label: int, partition: int = 0) -> int:
    """A record's key. `Blobs.only` filters by its `label`, from 1; a shuffle reads `partition`."""
    return label * LABEL_STEP | partition


class Blobs(ABC):
    """An RDD of byte strings, or records. Those from `map` have keys, which say where they go.

    A method with an `owner` leaves files or blocks on the cluster until that ExitStack closes.
    """

    @classmethod
    @abstractmethod
    def of_column(cls, df: DataFrame) -> Self:
        """The values of a DataFrame's only column, which is binary."""

    @classmethod
    @abstractmethod
    def of_tasks(cls, context: SparkContext, tasks: Sequence[Task], owner: ExitStack) -> Self:
        """One partition from each function, so that a task fetches only that one's broadcasts."""

    @property
    @abstractmethod
    def partitions(self) -> int: ...

    @property
    @abstractmethod
    def rdd(self) -> RDD:
        """The records, without their keys."""

    @abstractmethod
    def map(self, task: Task) -> Self:
        """Run `task`, which yields (key, bytes), on each partition."""

    def with_resources(self, wanted: TaskResources) -> Self:
        """For the tasks of the stage that reads it."""
        if wanted:
            wanted.given_to(self._underlying)
        return self

    @property
    def _underlying(self) -> RDD:
        return self.rdd

    @abstractmethod
    def only(self, first: int, last: int | None = None) -> Self:
        """The records of a `map` that have this label, or one in this range."""

    @abstractmethod
    def shuffle(self, partitions: int, owner: ExitStack, groups: int = 1) -> Self:
        """Send the records of a `map` to their partitions. A sender's stay together and in order.

        With several groups, a key is `group * partitions + partition`, and `group` reads one.
        """

    @abstractmethod
    def group(self, number: int) -> Self:
        """The partitions of one group of a `shuffle`."""

    @abstractmethod
    def shuffle_to_all(self, partitions: int, owner: ExitStack) -> Self:
        """Send the records of a `map`, whose keys name no partition, to every partition."""

    @abstractmethod
    def reduce_by_key(
        self, task: Task, combine: Combine, partitions: int, owner: ExitStack
    ) -> Self:
        """`task` yields (key, value), and a key is a tuple that starts with its partition.

        The task that gets the records reads them with `reduced`.
        """

    @abstractmethod
    def merge(self, *others: Self) -> Self:
        """Concatenate partition i of each. All must come from shuffles into as many partitions."""

    @abstractmethod
    def select(self, partitions: range) -> Self:
        """Only these partitions, to run a task on or to read, but not to merge."""

    @abstractmethod
    def persist(self, level: StorageLevel, owner: ExitStack) -> Self:
        """Cache the records of a `map`."""

    @abstractmethod
    def local_checkpoint(self) -> None:
        """Cut the lineage at the next job. If the cache is then lost, Spark cannot rebuild it."""

    @abstractmethod
    def begin(self) -> Callable[[], object]:
        """Give a function that waits until this shuffle is written. The work may start at once."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def collect(self, task: Task | None = None) -> list[Any]:
        """The records, or what `task` yields for them."""

    def stream(self, most: int, owner: ExitStack) -> Iterator[bytes]:
        """Cached records in order, with at most `most` in the result of one job."""
        records, partitions = self.count(), range(self.partitions)
        if records <= most:
            yield from _drain(self.collect())
        elif len(partitions) > 1:
            middle = len(partitions) // 2
            for half in (partitions[:middle], partitions[middle:]):
                yield from self.select(half).stream(most, owner)
        else:
            for batch in self._batches(records, most, owner):
                yield from _drain(batch.collect())

    def _batches(self, records: int, size: int, owner: ExitStack) -> list[Self]:
        """The only partition, which has so many `records`, in batches of `size`."""
        count = -(-records // size)
        batches = self.map(partial(_key_by_batch, size)).shuffle(count, owner)
        return [batches.select(range(index, index + 1)) for index in range(count)]


def piped(rdd: RDD, task: Callable[[int, Any], Iterable[Any]]) -> RDD:
    """`mapPartitionsWithIndex`, with the task under `run_task`."""
    return rdd.mapPartitionsWithIndex(partial(run_task, task), preservesPartitioning=True)


def reduced(records: Iterable[bytes], combine: Combine) -> dict[Any, Any]:
    """The last step of `reduceByKey`, for a task that has other work as well."""
    totals: dict[Any, Any] = {}
    for pairs in map(pickle.loads, records):
        for name, value in pairs:
            totals[name] = combine(totals[name], value) if name in totals else value
    return totals


def _key_by_batch(size: int, _: int, records: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    return ((number // size, record) for number, record in enumerate(records))


def _drain(records: list[bytes]) -> Iterator[bytes]:
    """Iterate by emptying the list, so that each record is freed once it is used."""
    records.reverse()
    while records:
        yield records.pop()
