"""When a BMUF block ends, and how it moves the weights. `BMUF` and the engines share this."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

VARIANTS = ("classic", "nesterov", "fairseq")


@dataclass(frozen=True)
class BlockFilter:
    """The update of the global weights W at the end of a block.

    With η the momentum, ζ the rate and G = W − the workers' mean, first D ← η·D + ζ·G, and then:

    classic   W ← W − D
    nesterov  W ← W − ζ·G − η·D
    fairseq   W ← W − (1 + η)·D
    """

    momentum: float
    lr: float
    variant: str

    def apply(self, start: Tensor, mean: Tensor, velocity: Tensor) -> None:
        """Update `start` (W) and `velocity` (D) in place from the workers' mean weights.

        `mean` is overwritten.
        """
        block_gradient = torch.sub(start, mean, out=mean)
        velocity.mul_(self.momentum).add_(block_gradient, alpha=self.lr)
        if self.variant == "classic":
            start.sub_(velocity)
        elif self.variant == "nesterov":
            start.sub_(block_gradient, alpha=self.lr).sub_(velocity, alpha=self.momentum)
        else:
            start.sub_(velocity, alpha=1 + self.momentum)


@dataclass
class BlockClock:
    """Counts local steps. The warm-up is one block; later ones end every `sync_iter` steps."""

    sync_iter: int
    warmup_iterations: int = 0
    steps: int = 0
    origin: int = 0  # the step from which multiples of sync_iter are counted
    blocks: int = 0  # that have ended since the warm-up

    def steps_to_sync(self) -> int:
        """The number of steps until the block ends, which is at least 1."""
        if self.steps < self.warmup_iterations:
            return self.warmup_iterations - self.steps
        return self.sync_iter - (self.steps - self.origin) % self.sync_iter

    def advance(self, steps: int) -> None:
        self.steps += steps

    def restart(self) -> None:
        """Start a full block at the current step, after one was closed early."""
        self.origin = self.steps

    @property
    def warming_up(self) -> bool:
        """Whether a block that ends now is warm-up: rank 0's weights replace all, and D is 0."""
        return self.warmup_iterations > 0 and self.steps <= self.warmup_iterations

    @property
    def ends_warmup(self) -> bool:
        """Whether the warm-up ends now. Inner state that is not averaged then starts afresh."""
        return self.warming_up and self.steps == self.warmup_iterations


def auto_momentum(workers: int, clock: BlockClock, groups: Iterable[Mapping[str, Any]]) -> float:
    """The η of the block that has just ended, for an inner optimizer with these groups.

    A steady update is 1/(1 − η) times the workers' mean move, and three things bound that factor.
    """
    bounds = [
        workers,  # it makes up for the averaging, and no more
        clock.blocks / 2,  # the momentum remembers at most the later half of the run
    ]
    if clock.blocks and (inner := max(map(_momentum_of, groups))) > 0:
        # The inner momentum carries a move into later blocks, and that lag makes the filter swing.
        lag = inner * clock.blocks / (clock.steps - clock.warmup_iterations)
        bounds.append(1 + (1 - inner) / (2 * lag))
    return 1 - 1 / max(1, min(bounds))


def _momentum_of(group: Mapping[str, Any]) -> float:
    """torch's cyclic schedulers change the momentum at every step, up to `max_momentum`."""
    beta1 = group["betas"][0] if "betas" in group else 0
    return float(group.get("max_momentum") or beta1 or group.get("momentum") or 0)


def is_averaged(name: str, value: Any) -> bool:
    """Whether `average_state` covers this entry of an inner optimizer's state."""
    return isinstance(value, Tensor) and value.is_floating_point() and name != "step"
