"""How long a fit is, and at which of its steps it validates."""

import math
from dataclasses import dataclass

from sparkopt.optim.checks import require_integer
from sparkopt.training.position import Position


@dataclass(frozen=True)
class Length:
    """The fit ends at whichever of `epochs` and `max_steps` comes first."""

    epochs: int | None
    max_steps: int | None = None
    validate_every: int | None = None  # None means at the end of each epoch

    @classmethod
    def of(cls, epochs: int | None, max_steps: int | None, validate_every: int | None) -> "Length":
        given = {
            "epochs": 1 if epochs is None and max_steps is None else epochs,
            "max_steps": max_steps,
            "validate_every": validate_every,
        }
        for name, count in given.items():
            if count is not None:
                require_integer(name, count, 1)
        return cls(*(None if count is None else int(count) for count in given.values()))

    def steps_left(self, position: Position, steps_per_epoch: int) -> int:
        epochs = (self.epochs or math.inf) - len(position.history)
        by_epochs = epochs * steps_per_epoch - position.epoch_steps
        return int(max(min(by_epochs, (self.max_steps or math.inf) - position.fit_steps), 0))

    def steps_to_validation(self, position: Position) -> float:
        every = self.validate_every
        return math.inf if every is None else every - position.steps % every

    def validates(self, steps: range, ends_epoch: bool) -> bool:
        """Whether a validation has fallen due in the span of steps with these numbers."""
        every = self.validate_every
        return ends_epoch if every is None else any(step % every == 0 for step in steps)
