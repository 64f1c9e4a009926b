"""The hooks through which a run is watched. They all run on the driver."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from sparkopt.reporting.result import FitResult


@dataclass(frozen=True)
class RunInfo:
    model: nn.Module  # the caller's; it has the trained weights from `on_fit_end` on
    parameters: dict[str, Any]  # the trainer's and the optimizer's settings, as plain values
    input_shapes: dict[str | None, tuple[tuple[int, ...], str]]  # per keyword: row shape, dtype
    rows: int
    epochs: int
    steps_per_epoch: int
    history: list[dict[str, Any]]  # the epochs that a resumed run already has


@dataclass(frozen=True)
class Progress:
    epoch: int  # from 1
    step: int  # steps done in this fit, those before a resume included
    total_steps: int
    loss: float  # the mean so far in this epoch
    lr: float
    rows_per_second: float
    seconds_left: float


class Callback:
    """Override any of these. An exception in one ends the run."""

    def on_fit_start(self, run: RunInfo) -> None:
        """The data is checked, and training is about to start."""

    def on_progress(self, progress: Progress) -> None:
        """Some steps are done: a block, or about half a second's worth."""

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        """`record` is the epoch's entry in the history. An epoch that is redone comes once."""

    def on_fit_end(self, result: FitResult) -> None:
        """The model holds its final weights."""

    def on_fit_error(self, error: BaseException) -> None:
        """The run ends with this exception, some time after `on_fit_start`."""
