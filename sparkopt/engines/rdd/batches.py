"""The training rows as the rdd engine's tasks get them: one batch, or the chunks of several.

A group is sorted into chunks when it is first needed, and a chunk is cut into batches once in each
epoch. Both are shuffles, so whichever executor runs a task can fetch just its rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby

import pyarrow as pa

from sparkopt.data.chunk_groups import ChunkGroups
from sparkopt.data.feed import Feed
from sparkopt.data.order import BatchAddress, Order
from sparkopt.data.shuffled import ShuffledDataset
from sparkopt.data.spool import from_blob, to_blob, unlabelled
from sparkopt.engines.rdd.records import Records
from sparkopt.model.batches import RowsOf
from sparkopt.spark.rdds import Blobs
from sparkopt.spark.supervisor import Cleanup

_NO_ROWS = b"none"


class Batches:
    """The driver's side, which gives the RDDs that `reader` reads."""

    def __init__(self, dataset: ShuffledDataset, workers: int, owner: ExitStack) -> None:
        self._groups, self._workers, self._owner = dataset.chunk_groups(workers), workers, owner
        self.dealt = dataset.dealt(workers, by_group=True)
        self._sorted: dict[int, Blobs] = {}
        self._cut: dict[tuple[int, int], Blobs] = {}  # of the latest epoch and chunk
        self._cut_owner = owner.enter_context(Cleanup())

    def of(self, batches: Sequence[BatchAddress], jobs: ExitStack) -> list[Blobs]:
        """What is no longer needed goes when `jobs` closes."""
        if len(batches) != 1:
            return [self._chunk(number) for number, _ in groupby(batch.chunk for batch in batches)]
        epoch, chunk, offset, _ = batches[0]
        if (epoch, chunk) not in self._cut:
            jobs.push(self._cut_owner.pop_all())
            order, workers = self._groups.order, self._workers
            cut = self._chunk(chunk).map(partial(_cut, order, workers, epoch, chunk))
            steps = order.chunk_steps(chunk)
            self._cut = {(epoch, chunk): cut.shuffle(workers, self._cut_owner, steps)}
        return [self._cut[epoch, chunk].group(offset)]

    def _chunk(self, number: int) -> Blobs:
        group = self._groups.holding(number)
        numbers = self._groups.chunks(group)
        if group not in self._sorted:
            chunks = self.dealt.group(group).map(partial(_sort, self._groups, group))
            self._sorted[group] = chunks.shuffle(self._workers, self._owner, len(numbers))
        return self._sorted[group].group(numbers.index(number))


def reader(
    order: Order, batches: Sequence[BatchAddress], rank: int, workers: int, records: Iterator[bytes]
) -> RowsOf:
    """A task's side."""
    if len(batches) == 1:
        rows = _rows(next(records))
        return lambda _: rows
    return Feed(order, rank, workers, lambda _: _rows(next(records))).batch


def _sort(
    groups: ChunkGroups, group: int, rank: int, pieces: Records
) -> Iterator[tuple[int, bytes]]:
    shares = dict(groups.sort(from_blob(unlabelled(piece)[1]) for piece in pieces))
    for index, chunk in enumerate(groups.chunks(group)):
        yield index * groups.workers + rank, _record(shares.pop(chunk, None))


def _cut(
    order: Order, workers: int, epoch: int, chunk: int, rank: int, records: Records
) -> Iterator[tuple[int, bytes]]:
    (share,) = map(_rows, records)
    feed = Feed(order, rank, workers, lambda _: share)
    for offset in range(order.chunk_steps(chunk)):
        batch = BatchAddress(epoch, chunk, offset, order.batch_rows(chunk, offset))
        yield offset * workers + rank, _record(feed.batch(batch))


def _record(rows: pa.RecordBatch | None) -> bytes:
    return _NO_ROWS if rows is None else to_blob(rows)


def _rows(record: bytes) -> pa.RecordBatch | None:
    return None if record == _NO_ROWS else from_blob(record)
