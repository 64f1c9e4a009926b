"""The config's [schedule] table as a torch scheduler."""

from __future__ import annotations

import math
from functools import partial

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from sparkopt.job.config import ScheduleConfig


def make_scheduler(
    schedule: ScheduleConfig,
    interval: str,
    optimizer: Optimizer,
    steps_per_epoch: int,
    epochs: float,
) -> LambdaLR:
    """With its first two arguments bound, this is a `scheduler` function for `Trainer`."""
    ticks_per_epoch = steps_per_epoch if interval == "step" else 1
    warmup = schedule.warmup_steps or round(schedule.warmup_epochs * ticks_per_epoch)
    factor = partial(_rate_factor, schedule, warmup, round(epochs * ticks_per_epoch))
    # LambdaLR saves the attributes of any callable that is not a plain function.
    return LambdaLR(optimizer, lambda tick: factor(tick))


def _rate_factor(schedule: ScheduleConfig, warmup: int, total: int, tick: int) -> float:
    if tick < warmup:
        return (tick + 1) / warmup
    progress = min(1.0, (tick - warmup) / max(1, total - warmup))
    if schedule.name == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    if schedule.name == "poly":
        return (1 - progress) ** (schedule.power or 1.0)
    return 1.0
