"""Telling the callbacks, and the log, how a fit is going."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from sparkopt.reporting.callback import Callback, Progress, RunInfo
from sparkopt.reporting.result import FitResult
from sparkopt.training.position import Position
from sparkopt.worker.summary import Remark

logger = logging.getLogger("sparkopt")


class Reporter:
    """Calls each callback in turn. Only one whose `on_fit_start` has returned hears any more."""

    def __init__(self, callbacks: Sequence[Callback], run: RunInfo) -> None:
        self._callbacks, self._run = callbacks, run
        self._started: list[Callback] = []
        self._reported_epochs = len(run.history)
        self._said: set[str] = set()

    @property
    def shows_model(self) -> bool:
        """Whether code of the user's runs at an epoch's end, and so may look at the model."""
        modules = (getattr(c.on_epoch_end, "__module__", "") or "" for c in self._callbacks)
        return any(not module.startswith("sparkopt.") for module in modules)

    def warn(self, notices: Iterable[str]) -> None:
        """Each notice is logged once in a fit, however many workers and steps repeat it."""
        for notice in notices:
            if notice not in self._said:
                self._said.add(notice)
                logger.warning("%s", notice)

    def remarks(self, remarks: Iterable[Remark]) -> int:
        """Log what the workers had to say, and give the number of rows that they skipped."""
        skipped = 0
        for remark in remarks:
            self.warn(remark.notices)
            skipped += remark.skipped_rows
            if remark.skipped_rows and "skipping" not in self._said:
                self._said.add("skipping")
                logger.warning("Skipping the rows that raise, such as %s.", remark.why_skipped)
        return skipped

    def start(self) -> None:
        for callback in self._callbacks:
            callback.on_fit_start(self._run)
            self._started.append(callback)

    def progress(self, position: Position, step_seconds: float) -> None:
        run, epochs = self._run, len(position.history)
        done = epochs * run.steps_per_epoch + position.epoch_steps
        total = run.epochs * run.steps_per_epoch
        progress = Progress(
            epoch=epochs + 1,
            step=done,
            total_steps=total,
            loss=position.mean_loss,
            lr=position.lr,
            rows_per_second=run.rows / run.steps_per_epoch / step_seconds,
            seconds_left=(total - done) * step_seconds,
        )
        for callback in self._started:
            callback.on_progress(progress)

    def epoch(self, record: dict[str, Any]) -> None:
        """An epoch that a recovery trains again is reported only once."""
        if record["epoch"] > self._reported_epochs:
            self._reported_epochs = record["epoch"]
            for callback in self._started:
                callback.on_epoch_end(dict(record))

    def end(self, result: FitResult) -> None:
        for callback in self._started:
            callback.on_fit_end(result)

    def error(self, error: BaseException) -> None:
        for callback in self._started:
            callback.on_fit_error(error)
