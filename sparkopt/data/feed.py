"""A worker's side of the order: from its share of a chunk to its share of each batch."""

from collections.abc import Callable

import pyarrow as pa

from sparkopt.data.order import BatchAddress, Order
from sparkopt.data.spool import gather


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
