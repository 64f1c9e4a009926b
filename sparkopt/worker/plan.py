"""What the driver tells workers: a plan for the whole attempt, and the particulars of each step."""

from dataclasses import dataclass

from sparkopt.data.order import BatchAddress
from sparkopt.worker.layout import Cut, Layout
from sparkopt.worker.optimizer_spec import GroupOptions, OptimizerSpec


@dataclass(frozen=True)
class Plan:
    """What stays the same from step to step, until the number of workers changes."""

    seed: int
    layout: Layout
    optimizer: OptimizerSpec
    cut: Cut
    clip_norm: float | None = None
    clip_value: float | None = None
    scales_loss: bool = False
    micro_batch_size: int | None = None
    device: str | None = None

    @property
    def workers(self) -> int:
        return len(self.cut)

    @property
    def sharded(self) -> bool:
        return self.cut[0] != self.cut[-1]


@dataclass(frozen=True)
class Step:
    """One global batch, and the optimizer's options as the schedulers have set them for it."""

    number: int  # from 1, over the whole run
    batch: BatchAddress
    options: GroupOptions
    ends_epoch: bool = False
