"""Rank a bucket's rows, and cut them into a piece for each worker's share of each group.

`split` cuts a bucket into parts of adjacent hashes, and `place` ranks the parts in order. Each
holds about a bundle, and what lies between them is sorted by Spark, or by `deal` on local disk.

After `deal`, a share of a group has at most one small piece from each bucket, so the mean piece is
about `GROUP_BYTES / FAN_OUT` or more, however many rows and workers there are.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from sparkopt.data.chunk_groups import ChunkGroups
from sparkopt.data.columns import Shapes, group_indices
from sparkopt.data.feed import gather
from sparkopt.data.order import ceil_div
from sparkopt.data.scan import Fingerprint
from sparkopt.data.spool import (
    Spool,
    bundles,
    concatenate,
    from_blob,
    labelled,
    to_blob,
    unlabelled,
)
from sparkopt.errors import DataError

FAN_OUT = 256  # the most buckets
BUNDLE_BYTES = 32 << 20  # of rows that a task holds at a time

SAVE_FIRST = "save the DataFrame (for example as Parquet) and train on the saved copy"


def keyed(batch: pa.RecordBatch, keys: np.ndarray) -> pa.RecordBatch:
    """The batch with its last column, "key", set to `keys`."""
    fields = [field for field in batch.schema if field.name != "key"]
    key = pa.array(keys)
    schema = pa.schema([*fields, pa.field("key", key.type)])
    return pa.RecordBatch.from_arrays([*batch.columns[: len(fields)], key], schema=schema)


def by_hash(rows: pa.RecordBatch, count: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Cut rows that are keyed by their hashes among `count` equal ranges of hashes."""
    return _cut(rows, (_keys(rows) >> np.uint64(32)).astype(np.int64) * count >> 32)


@dataclass(frozen=True)
class Dealer:
    groups: ChunkGroups
    shapes: Shapes  # of the valid rows
    buckets: list[Fingerprint]
    total_bytes: int
    by_group: bool  # whether each share of a group is a partition, and not all of a worker's one

    def deal(self, bucket: int, arrivals: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """The partition and the labelled rows of each piece."""
        with closing(Spool()) as parts, closing(Spool()) as small:
            for label, blob in self.split(bucket, arrivals):
                parts.add(label, blob)
            in_order = ((label, blob) for label in sorted(parts) for blob in parts.blobs(label))
            for share, piece in self.place(bucket, in_order):
                if piece.nbytes >= BUNDLE_BYTES // FAN_OUT:
                    yield self._addressed(share, piece)
                else:
                    small.add(share, to_blob(piece))
            for share in sorted(small):
                for piece in bundles(small.read(share), BUNDLE_BYTES):
                    yield self._addressed(share, piece)

    def split(self, bucket: int, arrivals: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Part i, of about a bundle, has its hashes under the label 2i and its rows under 2i+1."""
        each = max(ceil_div(self.total_bytes, len(self.buckets) * BUNDLE_BYTES), 1)
        by_shapes = map(unlabelled, arrivals)
        valid = (from_blob(blob) for shapes, blob in by_shapes if shapes == self.shapes)
        found = Fingerprint()
        for bundle in bundles(valid, BUNDLE_BYTES):
            found = found.plus(Fingerprint.of(_keys(bundle)))
            for part, rows in by_hash(bundle, each * len(self.buckets)):
                # Counted, since a part with many equal rows can be of any size.
                hashes, counts = np.unique(_keys(rows), return_counts=True)
                yield 2 * part, to_blob(pa.record_batch([hashes, counts], ["key", "count"]))
                yield 2 * part + 1, to_blob(rows)
        if found != self.buckets[bucket]:
            name = self.groups.name
            raise DataError(f"The {name} data changed when Spark computed it again; {SAVE_FIRST}.")

    def place(
        self, bucket: int, parts: Iterable[tuple[int, bytes]]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each piece, after the share that it is of. `parts` is what `split` gave, by label."""
        groups, first_rank = self.groups, sum(other.rows for other in self.buckets[:bucket])
        for label, records in groupby(parts, itemgetter(0)):
            batches = (from_blob(blob) for _, blob in records)
            if label % 2 == 0:
                ranks = _Ranks(concatenate(list(batches)), first_rank)
                first_rank = ranks.end
                continue
            for rows in bundles(batches, BUNDLE_BYTES):
                keys = groups.order.keys(ranks.take(_keys(rows)))
                lanes, chunks = groups.order.locate(keys)
                shares = groups.holding(chunks) * groups.workers + lanes % groups.workers
                yield from _cut(keyed(rows, keys), shares)

    def _addressed(self, share: int, piece: pa.RecordBatch) -> tuple[int, bytes]:
        group, worker = divmod(share, self.groups.workers)
        record = labelled((self.groups.name, group), to_blob(piece))
        return share if self.by_group else worker, record


class _Ranks:
    """Those of a part's rows, in the order of their hashes. Equal hashes are equal rows."""

    def __init__(self, counted: pa.RecordBatch, first: int) -> None:
        order = np.argsort(_keys(counted), kind="stable")  # which is quick to merge sorted runs
        self._hashes, counts = _keys(counted)[order], counted.column("count").to_numpy()[order]
        self._unused, self.end = first + np.cumsum(counts) - counts, first + int(counts.sum())

    def take(self, hashes: np.ndarray) -> np.ndarray:
        """A rank for each, which no other row gets."""
        order, ranks = np.argsort(hashes), np.empty(len(hashes), np.int64)
        ordered = hashes[order]
        starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])  # np.unique sorts again
        counts = np.diff(starts, append=len(hashes))
        found = self._hashes.searchsorted(ordered[starts])
        ranks[order] = np.repeat(self._unused[found] - starts, counts) + np.arange(len(hashes))
        self._unused[found] += counts
        return ranks


def _keys(rows: pa.RecordBatch) -> np.ndarray:
    return rows.column("key").to_numpy()


def _cut(rows: pa.RecordBatch, groups: np.ndarray) -> Iterator[tuple[int, pa.RecordBatch]]:
    for group, members in group_indices(groups):
        yield group, rows if len(members) == len(rows) else gather(rows, members)
