"""Which rows make each batch: arithmetic on ranks, the same on every machine.

The rows are ranked by a seeded hash and cut into `batch_size` contiguous lanes, the longer lanes
first. A step takes one row from every lane, and worker w of N serves the lanes equal to w mod N.
Equal rows have adjacent ranks, so they spread over steps and workers. Steps are stored in chunks;
an epoch permutes the chunks, then each lane within a chunk.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# These are part of the checkpoint format: they decide what a position in the data means.
_CHUNK_BYTES = 16 << 20
_FEWEST_CHUNK_STEPS = 8
_MOST_CHUNK_STEPS = 256


class BatchAddress(NamedTuple):
    """Where one global batch is stored, and how many rows it has."""

    epoch: int
    chunk: int
    offset: int
    rows: int


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    seed: int
    chunks: int

    @classmethod
    def of(cls, rows: int, total_bytes: int, batch_size: int, seed: int) -> "Order":
        steps = ceil_div(rows, batch_size)
        fitting = _CHUNK_BYTES * steps // max(total_bytes, 1)
        chunk_steps = min(max(fitting, _FEWEST_CHUNK_STEPS), _MOST_CHUNK_STEPS)
        return cls(rows, batch_size, seed, ceil_div(steps, chunk_steps))

    @property
    def steps(self) -> int:
        return ceil_div(self.rows, self.batch_size)

    @property
    def long_lanes(self) -> int:
        """The lanes that reach the last step, and so the rows of the last batch."""
        return self.rows - (self.steps - 1) * self.batch_size

    def lanes(self, worker: int, workers: int) -> int:
        """How many a worker serves, which is its share of a full batch."""
        return len(range(worker, self.batch_size, workers))

    def keys(self, ranks: np.ndarray) -> np.ndarray:
        """The place of each rank in the stored order: its step × batch_size + its lane."""
        past_long = ranks - self.long_lanes * self.steps
        long_lane, long_step = np.divmod(ranks, self.steps)
        short_lane, short_step = np.divmod(past_long, max(self.steps - 1, 1))
        lane = np.where(past_long < 0, long_lane, self.long_lanes + short_lane)
        return np.where(past_long < 0, long_step, short_step) * self.batch_size + lane

    def locate(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lane and the chunk of each key."""
        step, lane = np.divmod(keys, self.batch_size)
        return lane, step * self.chunks // self.steps

    def batches(self, epoch: int) -> "Epoch":
        return Epoch(self, epoch, np.argsort(self._random(epoch, 0, self.chunks), kind="stable"))

    def shuffle(self, epoch: int, chunk: int, worker: int, workers: int) -> list[np.ndarray]:
        """For each offset, a worker's rows as indices into its sorted share of the chunk."""
        steps = self.chunk_steps(chunk)
        keys = self._random(epoch, chunk + 1, (steps, self.batch_size))
        keys[-1, self.batch_rows(chunk, steps - 1) :] = np.inf  # short lanes have no row there
        stored_steps = np.argsort(keys[:, worker::workers], axis=0, kind="stable")
        lanes = stored_steps.shape[1]
        indices = stored_steps * lanes + np.arange(lanes)
        return [
            indices[offset, : len(range(worker, self.batch_rows(chunk, offset), workers))]
            for offset in range(steps)
        ]

    def first_step(self, chunk: Any) -> Any:
        """Of a chunk, or of each in an array."""
        return ceil_div(chunk * self.steps, self.chunks)

    def chunk_steps(self, chunk: Any) -> Any:
        return self.first_step(chunk + 1) - self.first_step(chunk)

    def batch_rows(self, chunk: int, offset: int) -> int:
        last = self.first_step(chunk) + offset == self.steps - 1
        return self.long_lanes if last else self.batch_size

    def _random(self, epoch: int, stream: int, shape: int | tuple[int, int]) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch, stream]).random(shape)


class Epoch:
    """The batches of an epoch in the order of training, a short one last. None is listed."""

    def __init__(self, order: Order, number: int, chunks: np.ndarray) -> None:
        self._order, self._number, self._chunks = order, number, chunks
        ends_short = (chunks == order.chunks - 1) & (order.long_lanes < order.batch_size)
        self._starts = np.append(0, np.cumsum(order.chunk_steps(chunks) - ends_short))

    def __iter__(self) -> Iterator[BatchAddress]:
        return map(self.batch, range(self._order.steps))

    def batch(self, step: int) -> BatchAddress:
        order, visit = self._order, int(self._starts.searchsorted(step, side="right")) - 1
        if visit < order.chunks:
            chunk, offset = int(self._chunks[visit]), step - int(self._starts[visit])
        else:
            chunk, offset = order.chunks - 1, order.chunk_steps(order.chunks - 1) - 1
        return BatchAddress(self._number, chunk, offset, order.batch_rows(chunk, offset))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
