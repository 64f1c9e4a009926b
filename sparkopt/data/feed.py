"""A worker's side of the order: from the pieces it was dealt to its share of each batch."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from sparkopt.data.order import BatchAddress, Order
from sparkopt.data.spool import Spool, concatenate, gather, rebatch, to_blob


def assemble(pieces: Iterable[pa.RecordBatch]) -> pa.RecordBatch | None:
    """A worker's share of a chunk, sorted by its last column: pieces arrive in no fixed order."""
    arrived = list(pieces)
    if not arrived:
        return None
    rows = concatenate(arrived)
    return gather(
        rows.select(range(rows.num_columns - 1)), np.argsort(rows.column("key").to_numpy())
    )


def spooled_chunk(spool: Spool, dataset: str, chunk: int) -> pa.RecordBatch | None:
    """A chunk whose pieces were spooled under (dataset, chunk). It is sorted only once."""
    if (dataset, chunk, "sorted") in spool:
        return spool.map((dataset, chunk, "sorted"))
    rows = assemble(spool.read((dataset, chunk)))
    if rows is not None:
        spool.add((dataset, chunk, "sorted"), to_blob(rows))
    return rows


def validation_batches(spool: Spool, chunks: int, size: int) -> Iterator[pa.RecordBatch]:
    """Always in the stored order."""
    stored = (spooled_chunk(spool, "validation", chunk) for chunk in range(chunks))
    return rebatch((chunk for chunk in stored if chunk is not None), size)


class Feed:
    """Serves batches, holding one chunk at a time."""

    def __init__(
        self, order: Order, worker: int, workers: int, load: Callable[[int], pa.RecordBatch | None]
    ) -> None:
        self._order, self._worker, self._workers, self._load = order, worker, workers, load
        self._held: tuple[int, int] | None = None

    def batch(self, address: BatchAddress) -> pa.RecordBatch | None:
        """This worker's rows of a global batch, or None if it has none."""
        if self._held != (address.epoch, address.chunk):
            self._held = (address.epoch, address.chunk)
            self._chunk = self._load(address.chunk)
            self._indices = self._order.shuffle(*self._held, self._worker, self._workers)
        indices = self._indices[address.offset]
        return gather(self._chunk, indices) if self._chunk is not None and len(indices) else None
