"""Which rows make each batch: arithmetic on ranks, the same on every machine.

The rows are ranked by a seeded hash and cut into `batch_size` contiguous lanes, the longer lanes
first. A step takes one row from every lane, and worker w of N serves the lanes equal to w mod N.
Equal rows have adjacent ranks, so they spread over steps and workers. Steps are stored in chunks;
an epoch permutes the chunks, then each lane within a chunk.
"""

from dataclasses import dataclass
from typing import NamedTuple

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
        steps = _ceil_div(rows, batch_size)
        fitting = _CHUNK_BYTES * steps // max(total_bytes, 1)
        chunk_steps = min(max(fitting, _FEWEST_CHUNK_STEPS), _MOST_CHUNK_STEPS)
        return cls(rows, batch_size, seed, _ceil_div(steps, chunk_steps))

    @property
    def steps(self) -> int:
        return _ceil_div(self.rows, self.batch_size)

    @property
    def long_lanes(self) -> int:
        """The lanes that reach the last step, and so the rows of the last batch."""
        return self.rows - (self.steps - 1) * self.batch_size

    def lanes(self, worker: int, workers: int) -> int:
        """How many a worker serves, which is its share of a full batch."""
        return len(range(worker, self.batch_size, workers))

    def place(self, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lane, the chunk and the sort key within the chunk of each rank."""
        past_long = ranks - self.long_lanes * self.steps
        long_lane, long_step = np.divmod(ranks, self.steps)
        short_lane, short_step = np.divmod(past_long, max(self.steps - 1, 1))
        lane = np.where(past_long < 0, long_lane, self.long_lanes + short_lane)
        step = np.where(past_long < 0, long_step, short_step)
        return lane, step * self.chunks // self.steps, step * self.batch_size + lane

    def batches(self, epoch: int) -> list[BatchAddress]:
        """The batches of an epoch in the order of training, a short one last."""
        batches = [
            BatchAddress(epoch, chunk, offset, self._batch_rows(chunk, offset))
            for chunk in np.argsort(self._random(epoch, 0, self.chunks), kind="stable").tolist()
            for offset in range(self._chunk_steps(chunk))
        ]
        return sorted(batches, key=lambda address: address.rows < self.batch_size)

    def shuffle(self, epoch: int, chunk: int, worker: int, workers: int) -> list[np.ndarray]:
        """For each offset, a worker's rows as indices into its sorted share of the chunk."""
        steps = self._chunk_steps(chunk)
        keys = self._random(epoch, chunk + 1, (steps, self.batch_size))
        keys[-1, self._batch_rows(chunk, steps - 1) :] = np.inf  # short lanes have no row there
        stored_steps = np.argsort(keys[:, worker::workers], axis=0, kind="stable")
        lanes = stored_steps.shape[1]
        indices = stored_steps * lanes + np.arange(lanes)
        return [
            indices[offset, : len(range(worker, self._batch_rows(chunk, offset), workers))]
            for offset in range(steps)
        ]

    def _first_step(self, chunk: int) -> int:
        return _ceil_div(chunk * self.steps, self.chunks)

    def _chunk_steps(self, chunk: int) -> int:
        return self._first_step(chunk + 1) - self._first_step(chunk)

    def _batch_rows(self, chunk: int, offset: int) -> int:
        last = self._first_step(chunk) + offset == self.steps - 1
        return self.long_lanes if last else self.batch_size

    def _random(self, epoch: int, stream: int, shape: int | tuple[int, int]) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch, stream]).random(shape)


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
