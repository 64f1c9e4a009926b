"""What the driver tells workers: a plan for the whole attempt, and the particulars of each step."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from sparkopt.comm.collectives import Cut, between, evenly
from sparkopt.comm.compression import Codec
from sparkopt.data.order import BatchAddress
from sparkopt.devices.flags import Flags
from sparkopt.params.layout import Layout, ParameterPart
from sparkopt.params.optimizer_spec import GroupOptions, OptimizerSpec

Segments = tuple[Tensor, ...]
"""One worker's values: its slice of each dense bucket, then its rows of each table."""


class LossNeeds(IntEnum):
    """What the loss of some rows must know of the other rows of their batch."""

    NOTHING = 0  # since it adds up over rows
    TOTALS = 1  # of its sums and means, as a masked mean does
    OUTPUTS = 2  # and their targets, as in-batch negatives do


class Trimming(NamedTuple):
    """How a program's padded batches are cut into passes by length, as a check has found."""

    fills: dict[str, float | None]  # the padding of each tensor, or None if it is not trimmed
    shortest: int = 1  # the fewest positions that a pass may have
    pass_cost: int = 0  # the positions that a further pass must save


WHOLE = Trimming({})  # the finding that batches are not to be cut, where None is no finding yet


@dataclass(frozen=True)
class Plan:
    """What stays the same from step to step, until the number of workers changes."""

    seed: int
    layout: Layout
    optimizer: OptimizerSpec
    cuts: tuple[Cut, ...]  # of each bucket of the dense parameters; a single one holds them all
    cuts_tables: bool = False
    clip_norm: float | None = None
    clip_value: float | None = None
    scales_loss: bool = False
    micro_batch_size: int | None = None
    device: str | None = None
    compiles: bool = False
    ema_decay: float | None = None
    synchronous: bool = True  # whether the workers' shares of a step make one batch
    connected: bool = False  # whether they can exchange tensors in the middle of a pass
    codec: Codec | None = None  # of the dense vectors that they exchange
    flags: Flags = field(default_factory=dict)  # the driver's
    loss_needs: LossNeeds = LossNeeds.NOTHING  # as far as the steps so far have shown
    trimming: Trimming | None = WHOLE  # None until a worker has checked
    shards_model: bool = False  # then each parameter is a bucket, and a worker has only its rows
    checksums: dict[str, str] | None = None  # of the tensors that `build` must make, if it is used
    is_large: bool = False  # whether a process should keep no other replica, nor this one after it

    @cached_property
    def workers(self) -> int:
        return len(self.cuts[0])

    @cached_property
    def sharded(self) -> bool:
        return self.slices(0) != self.slices(self.workers - 1)

    @cached_property
    def cuts_dense(self) -> bool:
        return self.dense_slices(0) != self.dense_slices(self.workers - 1)

    @cached_property
    def gathers_for_loss(self) -> bool:
        return bool(self.loss_needs) and self.synchronous and self.workers > 1

    @cached_property
    def splits_batches(self) -> bool:
        """Whether a pass may have only a part of the rows that the loss is over."""
        return (self.synchronous and self.workers > 1) or self.micro_batch_size is not None

    @cached_property
    def rounds_updates(self) -> bool:
        """Whether shards send their updates in the codec. Narrow weights are as short already."""
        is_wide = self.layout.dtype.itemsize >= 4 and not self.layout.narrow
        return self.codec is not None and self.cuts_dense and is_wide

    @cached_property
    def shard_reductions(self) -> int:
        """How many times `Shard.overflows` and `Shard.update` yield, with no preconditioner."""
        return self.scales_loss + (self.clip_norm is not None) + self.optimizer.layerwise

    @cached_property
    def buckets(self) -> list[slice]:
        return [slice(cut[0].start, cut[-1].stop) for cut in self.cuts]

    @cached_property
    def row_cuts(self) -> dict[str, Cut]:
        """For each table, the rows that each worker updates."""
        rows = {name: self.layout.shapes[name][0] for name in self.layout.tables}
        if self.cuts_tables:
            return {name: evenly(count, self.workers) for name, count in rows.items()}
        return {name: (slice(0, count),) * self.workers for name, count in rows.items()}

    @cached_property
    def codec_cut(self) -> Cut:
        """Equal parts of the whole flat vector, each of which can be encoded alone."""
        size, group = self.layout.size, self.codec.group if self.codec else 1
        groups = evenly(-(-size // group), self.workers)
        return between([0, *(min(part.stop * group, size) for part in groups)])

    def dense_slices(self, rank: int) -> list[slice]:
        return [cut[rank] for cut in self.cuts]

    def slices(self, rank: int) -> list[slice]:
        """Where a worker's segments lie in the flat vector."""
        tables = (self.layout.of_rows(name, cut[rank]) for name, cut in self.row_cuts.items())
        return [*self.dense_slices(rank), *tables]

    def segments(self, flat: Tensor, rank: int) -> Segments:
        return tuple(flat[where] for where in self.slices(rank))

    def split(self, vector: Tensor, rank: int) -> Segments:
        """A worker's segments, out of a vector that holds only those."""
        return vector.split([where.stop - where.start for where in self.slices(rank)])

    def parts(self, rank: int) -> list[ParameterPart]:
        return [part for where in self.slices(rank) for part in self.layout.parts(where)]


@dataclass(frozen=True)
class Step:
    """One global batch, and the optimizer's options as the schedulers have set them for it."""

    number: int  # from 1, over the whole run
    batch: BatchAddress
    options: GroupOptions
    ends_epoch: bool = False
    following: BatchAddress | None = None  # the next step's batch, if it is of the same epoch
