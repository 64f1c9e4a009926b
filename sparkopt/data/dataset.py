"""Evaluate a DataFrame once, check it, and deal its rows to workers in `Order`.

The first pass packs the rows and shuffles them into buckets of adjacent hashes. The driver sees
only each bucket's count, which turns a row's place in its bucket into its rank. The second pass
cuts each bucket into pieces addressed to a worker and a chunk.
"""

import logging
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pyarrow as pa
from pyspark import RDD
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkopt.cluster import rdds
from sparkopt.data.columns import Shapes, group_indices, input_shapes, inspect, pack
from sparkopt.data.order import Order
from sparkopt.data.scan import Fingerprint, Scan
from sparkopt.data.schema import locate
from sparkopt.data.selection import Selection
from sparkopt.data.spool import Spool, concatenate, from_blob, gather, to_blob
from sparkopt.errors import DataError

logger = logging.getLogger("sparkopt")

_MOST_BUCKETS = 2048
_DEAL_BYTES = 16 << 20  # rows held in memory at a time while dealing a bucket

SAVE_FIRST = "save the DataFrame (for example as Parquet) and train on the saved copy"


@dataclass(frozen=True)
class DataOptions:
    """Which columns to read, and how to check and order the rows."""

    selection: Selection
    floats: str
    batch_size: int
    seed: int
    skip_invalid: bool
    has_transform: bool
    exact_integers: int  # the largest up to which the model's floats hold every integer


def by_worker(
    dataset: str, _: int, pieces: Iterable[tuple[int, int, bytes]]
) -> Iterator[tuple[int, bytes]]:
    """Address `Dataset.pieces` to their workers, labelled with their key in a `Spool`."""
    for worker, chunk, blob in pieces:
        yield worker, rdds.labelled((dataset, chunk), blob)


class Dataset:
    """The valid rows of a DataFrame, held in Spark's shuffle files until `owner` closes."""

    def __init__(self, df: DataFrame, name: str, options: DataOptions, owner: ExitStack) -> None:
        self.name = name
        batches = _hashed_batches(df, options)
        context = batches.context
        count = min(max(batches.getNumPartitions(), context.defaultParallelism), _MOST_BUCKETS)
        # One more partition than buckets carries the scan, so that it is read without the rows.
        self._shuffled = rdds.deliver(batches, partial(_bucket, options, count), count + 1)
        rdds.own_shuffle(self._shuffled, owner)
        scans = rdds.select(self._shuffled, [count])
        scan = pickle.loads(rdds.apply(scans, _merge_scans).collect()[0])
        self._shapes, faults = scan.verdict(name, options.selection.columns, options.skip_invalid)
        self._buckets = [scan.buckets.get((self._shapes, i), Fingerprint()) for i in range(count)]
        self.fingerprint = reduce(Fingerprint.plus, self._buckets)
        self.skipped_rows = scan.rows - self.fingerprint.rows
        self.total_bytes = scan.total_bytes[self._shapes]
        self.order = Order.of(
            self.fingerprint.rows,
            self.total_bytes,
            options.batch_size,
            options.seed % 2**64,
        )
        self.input_shapes = scan.input_shapes[self._shapes]
        if self.skipped_rows:
            logger.warning("Skipped %d rows of the %s data: %s.", self.skipped_rows, name, faults)
        for column, largest in scan.largest_integers.items():
            if largest > options.exact_integers and name == "training":
                logger.warning(
                    "Column %r is joined into a tensor of floats, which round its integers above "
                    "%d (it has %d). If they are ids, give the model each as an argument of its "
                    "own, with the dict form: features={%r: %r, ...}.",
                    *(column, options.exact_integers, largest, column, column),
                )

    def pieces(self, workers: int) -> RDD:
        """An RDD of (worker, chunk, blob), for an engine to deliver."""
        dealer = _Dealer(self.name, self.order, self._shapes, self._buckets, workers)
        return rdds.pipe(rdds.select(self._shuffled, range(len(self._buckets))), dealer.deal)


def _hashed_batches(df: DataFrame, options: DataOptions) -> RDD:
    """The selected columns and their hash, as Arrow batches."""
    indices = locate(options.selection, df.schema, options.has_transform)
    # Plain names, since Spark reads a dot as a path into a struct.
    names = [f"c{index}" for index in range(len(df.columns))]
    used = [names[index] for index in indices]
    # Spark refuses to hash a map, which only `collate_fn` can be given.
    has_map = {names[i] for i in indices if '"type":"map"' in df.schema[i].dataType.json()}
    hashed = [
        F.to_json(F.struct(F.col(name).alias("c"))) if name in has_map else name for name in used
    ]
    selected = df.toDF(*names).select(
        *(F.col(name).alias(f"u{position}") for position, name in enumerate(used)),
        F.xxhash64(F.lit(options.seed).cast("long"), *hashed).alias("hash"),
    )
    return rdds.arrow_batches(selected)


def _bucket(
    options: DataOptions, count: int, _: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[tuple[int, bytes]]:
    scan = Scan()
    for batch in filter(len, batches):
        columns = dict(zip(options.selection.columns, batch.columns[:-1], strict=True))
        found = inspect(columns, options.selection, options.floats)
        scan.rows += len(batch)
        scan.largest_integers |= Counter(found.largest_integers)
        scan.faults.update({fault: int(mask.sum()) for fault, mask in found.faults.items()})
        for shapes, rows in found.valid_rows_by_shape():
            scan.total_bytes[shapes] += int(found.row_bytes[rows].sum())
            hashes = batch.columns[-1].to_numpy().view(np.uint64)[rows]
            packed = _keyed(pack(columns, rows, shapes, options.selection, options.floats), hashes)
            scan.input_shapes[shapes] = input_shapes(packed.schema, options.floats)
            buckets = (hashes >> np.uint64(32)).astype(np.int64) * count >> 32
            for bucket, members in group_indices(buckets):
                scan.record(shapes, bucket, Fingerprint.of(hashes[members]))
                yield bucket, rdds.labelled(shapes, to_blob(gather(packed, members)))
    yield count, pickle.dumps(scan)


def _merge_scans(_: int, scans: Iterable[bytes]) -> Iterator[bytes]:
    yield pickle.dumps(reduce(Scan.merge, map(pickle.loads, scans), Scan()))


def _keyed(batch: pa.RecordBatch, keys: np.ndarray) -> pa.RecordBatch:
    """The batch with its last column, "key", set to `keys`."""
    fields = [field for field in batch.schema if field.name != "key"]
    key = pa.array(keys)
    schema = pa.schema([*fields, pa.field("key", key.type)])
    return pa.RecordBatch.from_arrays([*batch.columns[: len(fields)], key], schema=schema)


@dataclass(frozen=True)
class _Dealer:
    name: str
    order: Order
    shapes: Shapes
    buckets: list[Fingerprint]
    workers: int

    def deal(self, bucket: int, arrivals: Iterable[bytes]) -> Iterator[tuple[int, int, bytes]]:
        with closing(Spool()) as spool:
            hashes = [np.empty(0, np.uint64)]
            for shapes, blob in map(rdds.unlabelled, arrivals):
                if shapes == self.shapes:
                    spool.add(bucket, blob)
                    hashes.append(from_blob(blob).column("key").to_numpy().copy())
            ranks = self._rank(bucket, np.concatenate(hashes))
            for rows in _bundles(spool.read(bucket)):
                lanes, chunks, keys = self.order.place(ranks[: len(rows)])
                rows, ranks = _keyed(rows, keys), ranks[len(rows) :]
                for address, members in group_indices(chunks * self.workers + lanes % self.workers):
                    chunk, worker = divmod(address, self.workers)
                    yield worker, chunk, to_blob(gather(rows, members))

    def _rank(self, bucket: int, hashes: np.ndarray) -> np.ndarray:
        if Fingerprint.of(hashes) != self.buckets[bucket]:
            raise DataError(
                f"The {self.name} data changed when Spark computed it again; {SAVE_FIRST}."
            )
        ranks = np.empty(len(hashes), np.int64)
        ranks[np.argsort(hashes)] = np.arange(len(hashes))  # equal hashes are equal rows
        ranks += sum(earlier.rows for earlier in self.buckets[:bucket])
        return ranks


def _bundles(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches, so that the pieces cut from them are not tiny."""
    pending: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        pending.append(batch)
        size += batch.nbytes
        if size >= _DEAL_BYTES:
            yield concatenate(pending)
            pending, size = [], 0
    if pending:
        yield concatenate(pending)
