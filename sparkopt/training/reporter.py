"""Telling the callbacks, and the log, how a fit is going."""

import logging
from collections.abc import Iterable, Sequence

from sparkopt.model.totals import SideEffects
from sparkopt.reporting.callback import Callback, Progress, RunInfo
from sparkopt.reporting.result import FitResult
from sparkopt.training.position import Position, Record

logger = logging.getLogger("sparkopt")


class Warnings:
    """Logs each notice once, however many workers and steps repeat it."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._said:
                self._said.add(notice)
                logger.warning("%s", notice)

    def log(self, side_effects: Iterable[SideEffects]) -> int:
        """Log the workers' notices, and give the number of rows that they skipped."""
        skipped = 0
        for effects in side_effects:
            self.warn(effects.notices)
            skipped += effects.skipped_rows
            if effects.skipped_rows and "skipping" not in self._said:
                self._said.add("skipping")
                logger.warning("Skipping the rows that raise, such as %s.", effects.why_skipped)
        return skipped


class Reporter:
    """Calls each callback in turn. Only one whose `on_fit_start` has returned hears any more.

    A step, a validation or an epoch that a recovery goes through again is reported only once.
    """

    def __init__(self, callbacks: Sequence[Callback], run: RunInfo) -> None:
        self._callbacks, self._run = callbacks, run
        self._started: list[Callback] = []
        self._reported_epochs = len(run.history)
        self._reported_step = run.step
        self._validated_step = run.validations[-1]["step"] if run.validations else -1

    def shows_model(self, hook: str) -> bool:
        """Whether code of the user's runs in this hook, and so may look at the model."""
        modules = (getattr(getattr(c, hook), "__module__", "") or "" for c in self._callbacks)
        is_there = self._run.model is not None
        return is_there and any(not module.startswith("sparkopt.") for module in modules)

    def start(self) -> None:
        for callback in self._callbacks:
            callback.on_fit_start(self._run)
            self._started.append(callback)

    def progress(self, position: Position, step_seconds: float) -> None:
        run, records = self._run, position.step_records(after=self._reported_step)
        self._reported_step = max(self._reported_step, position.steps)
        progress = Progress(
            epoch=len(position.history) + 1,
            step=position.fit_steps,
            total_steps=run.total_steps,
            loss=position.mean_loss,
            lr=position.lr,
            rows_per_second=run.rows / run.steps_per_epoch / step_seconds,
            seconds_left=(run.total_steps - position.fit_steps) * step_seconds,
        )
        for callback in self._started:
            if records:
                callback.on_steps(list(map(dict, records)))
            callback.on_progress(progress)

    def validation(self, record: Record) -> None:
        if record["step"] > self._validated_step:
            self._validated_step = record["step"]
            for callback in self._started:
                callback.on_validation(dict(record))

    def epoch(self, record: Record) -> None:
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
