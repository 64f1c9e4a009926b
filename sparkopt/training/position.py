"""Where a run stands."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor


@dataclass
class Position:
    """The steps and epochs done, and the running totals of the epoch under way."""

    steps: int = 0  # over all fits of a trainer
    earlier_epochs: int = 0  # of earlier fits; the shuffling and the schedules go on from them
    history: list[dict[str, Any]] = field(default_factory=list)
    data: tuple[int, int] | None = None  # the training rows' count and checksum
    # The epoch under way.
    epoch_steps: int = 0
    loss: float = 0.0
    count: float = 0.0
    rows: int = 0
    seconds: float = 0.0
    lr: float = 0.0
    # The weights to leave in the model, if not the last ones: the best, or the average.
    chosen: dict[str, Tensor] | None = None

    @property
    def epochs(self) -> int:
        return self.earlier_epochs + len(self.history)

    @property
    def mean_loss(self) -> float:
        return self.loss / self.count if self.count else float("nan")

    def copy(self) -> "Position":
        return replace(self, history=[dict(record) for record in self.history])

    def for_next_epoch(self) -> "Position":
        return Position(
            self.steps, self.earlier_epochs, self.history, self.data, chosen=self.chosen
        )

    def for_next_fit(self) -> "Position":
        """An epoch that an error cut short is kept, to be finished first."""
        return replace(self, earlier_epochs=self.epochs, history=[], chosen=None)
