"""Cutting a worker's rows into the micro-batches of its passes."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from sparkopt.data.feed import gather
from sparkopt.data.order import BatchAddress
from sparkopt.data.tensors import Batch, to_batch, with_labels_as_target
from sparkopt.model.preparation import Prepared
from sparkopt.model.program import Program
from sparkopt.model.totals import SideEffects
from sparkopt.params.plan import Plan, Step

RowsOf = Callable[[BatchAddress], pa.RecordBatch | None]
"""Gives one worker's rows of a global batch, or None if it has none."""


class Passes(NamedTuple):
    """One worker's part of a step."""

    packed: pa.RecordBatch | None
    rows: int
    batch_rows: int  # of the batch that they are a part of: the global one, or else their own
    batches: Iterable[tuple[Batch, bool]]  # each with whether it is the last; made when asked for
    may_be_uneven: bool  # whether other workers may take more passes, or fewer
    are_single: bool  # whether no worker takes more than one micro-batch


class MicroBatches:
    """Cuts a worker's rows into passes. Rows that are skipped are counted as side effects."""

    def __init__(
        self, program: Program, plan: Plan, device: torch.device, side_effects: SideEffects
    ) -> None:
        self.program, self.plan, self._device = program, plan, device
        self._preparation, self._side_effects = program.preparation, side_effects
        self._is_custom = program.preparation.is_custom
        self._label_dtype = torch.promote_types(
            program.preparation.dtypes.labels, plan.layout.dtype
        )

    def of_step(self, step: Step, rank: int, rows_of: RowsOf) -> Passes:
        plan, packed = self.plan, rows_of(step.batch)
        size = plan.micro_batch_size or step.batch.rows
        shares = step.batch.rows // plan.workers, -(-step.batch.rows // plan.workers)
        fewest, most = (-(-share // size) for share in shares)
        uneven = fewest != most or (self._is_custom and self._preparation.skips_invalid)
        if packed is None:
            return Passes(None, 0, step.batch.rows, (), uneven, most == 1)
        parts, rows = self._cut(packed), step.batch.rows if plan.synchronous else len(packed)
        prepared = zip(parts, self._prepare_step(parts, step, rank, rows_of), strict=True)
        lanes = range(rank, step.batch.rows, plan.workers)
        batches = (
            (batch, part is parts[-1])
            for index, (part, result) in enumerate(prepared)
            if (batch := self._kept(result, lanes[index * size :][: len(part)], rows))
        )
        return Passes(packed, len(packed), rows, batches, uneven, most == 1)

    def of_validation(
        self, batches: Iterable[pa.RecordBatch], rank: int, rows: int
    ) -> Iterator[Batch]:
        """The lanes go on from one batch of so many `rows` to the next."""
        for number, packed in enumerate(batches):
            lanes = range(number * rows + rank, (number + 1) * rows, self.plan.workers)
            for part in self._cut(packed):
                prepared = self.prepare(part, training=False)
                if batch := self._kept(prepared, lanes[: len(part)], rows):
                    yield batch
                lanes = lanes[len(part) :]

    def repeated(self, packed: pa.RecordBatch, training: bool, copies: int) -> Batch:
        """Copies of the first row that is not skipped, with the same random draws each time."""
        for row in range(len(packed)):
            seed_generators(self.plan.seed, 0, 0, self._device)
            if batch := self.prepare(gather(packed, np.full(copies, row)), training).batch:
                return batch
        raise LookupError("every row is skipped")

    def prepare(self, part: pa.RecordBatch, training: bool) -> Prepared:
        if self._is_custom:
            with self.program.autocast(self._device):
                return self._preparation.prepare(part, self._device, training, self._label_dtype)
        batch = to_batch(part, self._preparation.dtypes.inputs, self._device, self._label_dtype)
        return Prepared(with_labels_as_target(batch, self._label_dtype))

    def close(self) -> None:
        """Nothing is held here, unlike in a subclass."""

    def _prepare_step(
        self, parts: list[pa.RecordBatch], step: Step, rank: int, rows_of: RowsOf
    ) -> Iterator[Prepared]:
        """The user's functions get a seed for each part, so that they can be run ahead of time."""
        for index, part in enumerate(parts):
            if index == 0 or self._is_custom:
                seed_generators(self.plan.seed, step.number, rank, self._device, index)
            yield self.prepare(part, training=True)

    def _cut(self, packed: pa.RecordBatch) -> list[pa.RecordBatch]:
        if (size := self.plan.micro_batch_size) is None:
            return [packed]
        return [packed.slice(start, size) for start in range(0, len(packed), size)]

    def _kept(self, prepared: Prepared, lanes: range, batch_rows: int) -> Batch | None:
        kept: Sequence[int] = lanes
        if prepared.kept is not None:
            self._side_effects.skipped_rows += len(lanes) - len(prepared.kept)
            self._side_effects.why_skipped = prepared.reason
            kept = [lanes[row] for row in prepared.kept]
        fraction = len(lanes) / batch_rows
        return prepared.batch and prepared.batch._replace(fraction=fraction, lanes=kept)


def seed_generators(seed: int, step: int, rank: int, device: torch.device, part: int = 0) -> None:
    """Make the draws of torch, numpy and Python depend only on these, so that a run can resume."""
    words = f"{seed} {step} {rank} {part}" if part else f"{seed} {step} {rank}"
    mixed = int.from_bytes(hashlib.blake2s(words.encode(), digest_size=4).digest())
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)
    np.random.seed(mixed)
    random.seed(mixed)
