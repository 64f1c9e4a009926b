"""`Blobs` by pyspark's public API alone, which works on any fork of Spark.

pyspark batches records by their number, so each is cut into small pieces, and the JVM never holds
much at once. An element is `((partition, key), piece)`, and a short piece ends its record.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, Self

from pyspark import RDD, SparkContext, StorageLevel
from pyspark.sql import DataFrame

from sparkopt.spark.rdds import LABEL_STEP, Blobs, Combine, Task, key, piped

Element = tuple[tuple[int, int], bytes]

_PIECE_BYTES = 64 << 10
_MOST_GROUPS = 8  # that a task reads to find one
# Spark joins the partitions of a union only if they were placed by the very same function.
_PARTITION_OF = itemgetter(0)


@dataclass
class PublicBlobs(Blobs):
    elements: RDD
    source: RDD  # the last RDD before the Python functions that pyspark runs as one
    selected: range | None = None
    groups: "_Groups | None" = None

    @classmethod
    def of_column(cls, df: DataFrame) -> Self:
        rows = df.rdd
        return cls(rows.mapPartitions(lambda part: _split((0, row[0]) for row in part)), rows)

    @classmethod
    def of_tasks(cls, context: SparkContext, tasks: Sequence[Task], owner: ExitStack) -> Self:
        nothing: RDD = context.parallelize([], 1)
        written = (cls(nothing, nothing).map(task).elements for task in tasks)
        parts = [
            piped(part, partial(_routed, _route_to(index))) for index, part in enumerate(written)
        ]
        union = context.union(parts)
        placed = cls(union, union)._partitioned(union, len(tasks), owner)
        # A child takes any checkpoint, since the shuffled RDD needs its lineage to clean up.
        return replace(placed, elements=placed.elements.mapPartitions(iter, True))

    @property
    def partitions(self) -> int:
        return len(self._indices)

    @property
    def rdd(self) -> RDD:
        return self.elements.mapPartitions(_joined)

    @property
    def _underlying(self) -> RDD:
        return self.elements

    def map(self, task: Task) -> Self:
        return type(self)(self._piped(lambda *given: _split(task(*given))), self.source)

    def only(self, first: int, last: int | None = None) -> Self:
        keys = range(key(first), key((last or first) + 1))
        return self._filtered(keys.__contains__)

    def shuffle(self, partitions: int, owner: ExitStack, groups: int = 1) -> Self:
        shuffled = self._shuffled(lambda key: [key % LABEL_STEP % partitions], partitions, owner)
        return replace(shuffled, groups=_Groups(shuffled, range(groups), partitions, owner))

    def group(self, number: int) -> Self:
        assert self.groups is not None
        return self.groups.find(number)

    def shuffle_to_all(self, partitions: int, owner: ExitStack) -> Self:
        return self._shuffled(_route_to(*range(partitions)), partitions, owner)

    def reduce_by_key(
        self, task: Task, combine: Combine, partitions: int, owner: ExitStack
    ) -> Self:
        pairs = self._piped(task).mapPartitions(iter)  # or pyspark would see no need to shuffle
        totals = pairs.reduceByKey(combine, partitions, _PARTITION_OF)
        records = totals.mapPartitions(lambda part: _split([(0, pickle.dumps(list(part)))]), True)
        # A union of one, so that no later function is fused with these and skips the `source`.
        arrived = records.context.union([records])
        owner.callback(_remove_shuffle, arrived, self.source)
        return type(self)(arrived, arrived)

    def merge(self, *others: Self) -> Self:
        if not others:
            return self
        union = self.elements.context.union([part.elements for part in (self, *others)])
        return type(self)(union, union)

    def select(self, partitions: range) -> Self:
        return replace(self, selected=self._indices[partitions.start : partitions.stop])

    def persist(self, level: StorageLevel, owner: ExitStack) -> Self:
        self.source = self.elements.persist(level)
        owner.callback(self.elements.unpersist)
        return self

    def local_checkpoint(self) -> None:
        self.elements.localCheckpoint()

    def begin(self) -> Callable[[], object]:
        return self.select(range(1)).count

    def count(self) -> int:
        return sum(self.collect(lambda _, records: [sum(1 for _ in records)]))

    def collect(self, task: Task | None = None) -> list[Any]:
        results = self._piped(task or (lambda _, records: records))
        return results.context.runJob(results, iter, list(self._indices))

    @property
    def _indices(self) -> range:
        return range(self.elements.getNumPartitions()) if self.selected is None else self.selected

    def _piped(self, task: Task) -> RDD:
        """pyspark cannot leave partitions out of a stage, so those not selected give nothing."""
        indices = self._indices

        def run(index: int, elements: Iterable[Element]) -> Iterable[Any]:
            return task(indices.index(index), _joined(elements)) if index in indices else ()

        return piped(self.elements, run)

    def _filtered(self, has_key: Callable[[int], bool]) -> Self:
        return type(self)(self.elements.filter(lambda element: has_key(element[0][1])), self.source)

    def _shuffled(
        self, route: Callable[[int], Iterable[int]], partitions: int, owner: ExitStack
    ) -> Self:
        routed = self.elements.mapPartitionsWithIndex(partial(_routed, route))
        return self._partitioned(routed, partitions, owner)

    def _partitioned(self, routed: RDD, partitions: int, owner: ExitStack) -> Self:
        shuffled = routed.partitionBy(partitions, _PARTITION_OF)
        owner.callback(_remove_shuffle, shuffled, self.source)
        return type(self)(shuffled, shuffled)


@dataclass
class _Groups:
    """Groups whose records share partitions, so that a task filters out all but the one it needs.

    More than `_MOST_GROUPS` are first split by further shuffles, each made when it is needed.
    """

    blobs: Any
    numbers: range
    partitions: int
    owner: ExitStack
    branches: dict[range, "_Groups"] = field(default_factory=dict)

    def find(self, number: int) -> Any:
        size = -(-len(self.numbers) // _MOST_GROUPS)
        numbers = self.numbers[self.numbers.index(number) // size * size :][:size]
        keys = range(numbers.start * self.partitions, numbers.stop * self.partitions)
        branch = self.blobs._filtered(keys.__contains__)
        if size == 1:
            return branch
        if numbers not in self.branches:
            shuffled = branch.shuffle(self.partitions, self.owner)
            self.branches[numbers] = _Groups(shuffled, numbers, self.partitions, self.owner)
        return self.branches[numbers].find(number)


def _remove_shuffle(shuffled: RDD, source: RDD) -> None:
    """Spark removes all earlier shuffles up to a cached RDD, so `source` is cached meanwhile."""
    with ExitStack() as afterwards:
        if not source.is_cached:
            afterwards.callback(source.persist().unpersist)
        shuffled.cleanShuffleDependencies()


def _route_to(*partitions: int) -> Callable[[int], Iterable[int]]:
    return lambda _: partitions


def _split(records: Iterable[tuple[int, bytes]]) -> Iterator[Element]:
    for address, record in records:
        for start in range(0, len(record) + 1, _PIECE_BYTES):
            yield (0, address), record[start : start + _PIECE_BYTES]


def _joined(elements: Iterable[Element]) -> Iterator[bytes]:
    pieces = []
    for _, piece in elements:
        pieces.append(piece)
        if len(piece) < _PIECE_BYTES:
            yield b"".join(pieces)
            pieces.clear()


def _routed(
    route: Callable[[int], Iterable[int]], _: int, elements: Iterable[Element]
) -> Iterator[Element]:
    for (_, address), piece in elements:
        for partition in route(address):
            yield (partition, address), piece
