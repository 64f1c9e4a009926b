"""When to stop before the last epoch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparkopt.optim.checks import require_choice, require_integer, require_number


@dataclass(frozen=True)
class EarlyStopping:
    """Stop after `patience` epochs in which `monitor` has not improved by more than `min_delta`.

    `fit` then leaves the best epoch's weights in the model, whether or not it stopped early.

    Example:
        The loss was lowest in the second epoch, and two more have passed.

        >>> history = [{"epoch": e, "val_loss": x} for e, x in enumerate([0.9, 0.5, 0.6, 0.7], 1)]
        >>> stopping = EarlyStopping(patience=2)
        >>> stopping.best_epoch(history), stopping.is_due(history)
        (2, True)
    """

    patience: int
    monitor: str = "val_loss"
    mode: str = "min"
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        require_integer("patience", self.patience, 1)
        require_choice("mode", self.mode, ("min", "max"))
        require_number("min_delta", self.min_delta)

    def best_epoch(self, history: Sequence[Mapping[str, Any]]) -> int | None:
        sign = 1 if self.mode == "min" else -1
        best, best_epoch = math.inf, None
        for record in history:
            if self.monitor not in record:
                raise ValueError(f"early stopping monitors {self.monitor!r}, not in {list(record)}")
            if sign * record[self.monitor] < best - self.min_delta:
                best, best_epoch = sign * record[self.monitor], record["epoch"]
        return best_epoch

    def is_due(self, history: Sequence[Mapping[str, Any]]) -> bool:
        return len(history) - (self.best_epoch(history) or 0) >= self.patience
