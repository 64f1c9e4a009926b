"""Where a run stands."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

Record = dict[str, Any]


@dataclass
class Position:
    """The steps and epochs done, and the running totals of the epoch under way."""

    steps: int = 0  # over all fits of a trainer
    earlier_epochs: int = 0  # of earlier fits; the shuffling and the schedules go on from them
    history: list[Record] = field(default_factory=list)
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
    earlier_steps: int = 0  # of earlier fits
    validations: list[Record] = field(default_factory=list)
    step_log: list[list[float]] = field(default_factory=list)  # the loss, the rate and the norm
    # After a callback's change: the trained parameters, and the others' optimizer state.
    trained: list[str] | None = None
    frozen_state: dict[str, Any] = field(default_factory=dict)
    trimming: dict[str, Any] | None = None  # the fields of a `Trimming`, once it has been checked

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "Position":
        return replace(cls(**tree), step_log=tree["step_log"].tolist()).copy()

    def to_tree(self) -> dict[str, Any]:
        return vars(self.copy()) | {"step_log": torch.tensor(self.step_log, dtype=torch.float64)}

    @property
    def epochs(self) -> int:
        return self.earlier_epochs + len(self.history)

    @property
    def fit_steps(self) -> int:
        return self.steps - self.earlier_steps

    @property
    def mean_loss(self) -> float:
        return self.loss / self.count if self.count else math.nan

    @property
    def validation(self) -> Record | None:
        """That of the weights as they are now."""
        return next((last for last in self.validations[-1:] if last["step"] == self.steps), None)

    def log_step(self, loss: float, counted: float, lr: float, grad_norm: float) -> None:
        """`loss` is a sum over what was `counted`."""
        self.loss, self.count, self.lr = self.loss + loss, self.count + counted, lr
        self.step_log.append([loss / counted if counted else math.nan, lr, grad_norm])

    def epoch_record(self) -> Record:
        return {
            "epoch": len(self.history) + 1,
            "step": self.steps,
            "rows": self.rows,
            "loss": self.mean_loss,
            "lr": self.lr,
            "seconds": self.seconds,
        }

    def step_records(self, after: int = 0) -> list[Record]:
        """One for each logged step whose number is above `after`."""
        log = self.step_log[max(len(self.step_log) - (self.steps - after), 0) :]
        return [
            {"step": step, "loss": loss, "lr": lr}
            | ({} if math.isnan(norm) else {"grad_norm": norm})
            for step, (loss, lr, norm) in enumerate(log, self.steps - len(log) + 1)
        ]

    def copy(self) -> "Position":
        history, validations = [*map(dict, self.history)], [*map(dict, self.validations)]
        return replace(self, history=history, validations=validations, step_log=[*self.step_log])

    def for_next_epoch(self) -> "Position":
        return replace(self, epoch_steps=0, loss=0.0, count=0.0, rows=0, seconds=0.0, lr=0.0)

    def for_next_fit(self) -> "Position":
        """An epoch that was cut short is kept, to be finished first."""
        earlier = replace(self, earlier_epochs=self.epochs, earlier_steps=self.steps)
        earlier.trained, earlier.frozen_state, earlier.trimming = None, {}, None
        return replace(earlier, history=[], validations=[], step_log=[], chosen=None)
