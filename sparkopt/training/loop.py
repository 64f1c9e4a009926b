"""The one training loop. It runs on the driver, and owns all that is the same on every engine.

Progress is counted in steps. The loop hands the engine a span of them, and then sees to whatever
has fallen due: a report, the end of an epoch, a snapshot.
"""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from torch import Tensor

from sparkopt.data.order import BatchAddress
from sparkopt.engines.engine import Engine, FitContext
from sparkopt.errors import (
    CheckpointError,
    DataError,
    NonFiniteError,
    SparkOptError,
    WorkerLostError,
)
from sparkopt.reporting.callback import Callback, RunInfo
from sparkopt.reporting.result import FitResult
from sparkopt.strategies.strategy import Round, Strategy
from sparkopt.training.notices import notices
from sparkopt.training.objects import UserObjects
from sparkopt.training.options import TrainerOptions
from sparkopt.training.pace import Pace
from sparkopt.training.position import Position
from sparkopt.training.reporter import Reporter
from sparkopt.training.schedules import Schedules
from sparkopt.training.snapshots import Snapshots
from sparkopt.worker import evaluation
from sparkopt.worker.optimizer_spec import group_options
from sparkopt.worker.plan import Step
from sparkopt.worker.state import State
from sparkopt.worker.timings import Timings

logger = logging.getLogger("sparkopt")

_ACTIVITIES = ("startup", "data", "compute", "exchange", "scheduling", "validation", "checkpoints")
_SPAN_SECONDS = 0.5  # of synchronous steps between two words from the driver
_HINT_AFTER_SECONDS = 5.0  # of scheduling


class Loop:
    """One fit, from its position at the start to its last epoch, through any lost workers."""

    def __init__(
        self,
        options: TrainerOptions,
        fit: FitContext,
        objects: UserObjects,
        schedules: Schedules,
        snapshots: Snapshots,
        timings: Timings,
        *,
        position: Position,
        epochs: int,
        workers: int,
        callbacks: Sequence[Callback],
    ) -> None:
        self._options, self._fit, self._objects = options, fit, objects
        self._schedules, self._snapshots, self._timings = schedules, snapshots, timings
        self.position, self._epochs, self._workers = position, epochs, workers
        self._order = fit.training.order
        self._batches_of = lru_cache(maxsize=1)(self._order.batches)
        self._reporter = Reporter(callbacks, self._describe())
        self._pace = Pace()
        self._recoveries = self._failed_in_validation = 0
        self._hinted = False
        self._unsaved: CheckpointError | None = None

    def run(self) -> FitResult:
        try:
            try:
                self._reporter.start()
                self._reporter.warn(notices(self._objects, self._strategy().plan))
                self._train_through_losses()
            except BaseException:
                with suppress(SparkOptError):
                    self._fall_back()
                raise
            result = self._conclude()
            self._reporter.end(result)
        except BaseException as error:
            self._reporter.error(error)
            raise
        if self._unsaved is not None:
            raise CheckpointError(
                "Training has finished, and the model holds its final weights, but the last "
                f"checkpoint was not written; save the model yourself. {self._unsaved}"
            ) from self._unsaved
        return result

    def _train_through_losses(self) -> None:
        state, failures, failed_at = self._snapshots.first_state, 0, -1
        if self._finished():
            return self._objects.adopt(state)
        while True:
            try:
                return self._attempt(state)
            except WorkerLostError as error:
                self.position, state = self._snapshots.go_back()
                failures = failures + 1 if self.position.steps == failed_at else 1
                failed_at = self.position.steps
                if failures > self._options.max_retries:
                    raise WorkerLostError(
                        f"Workers were lost {failures} times with no progress past step "
                        f"{failed_at}; look for a lack of memory in the executors' logs, or raise "
                        f"`max_retries`.\n{error}"
                    ) from None
            self._recoveries += 1
            logger.warning("A worker was lost; going on from step %d.", failed_at)
            with self._timings.of("startup"):
                self._workers = self._options.engine_class.workers_after_loss(
                    self._fit.jobs.context, self._fit.options, self._workers
                )

    def _attempt(self, state: State) -> None:
        strategy = self._strategy()
        with closing(self._options.engine_class(self._fit, strategy)) as engine:
            with self._timings.of("startup"):
                engine.start(strategy.place(state))
            while not self._finished():
                self._train_span(engine)
                if self.position.epoch_steps == self._order.steps:
                    self._end_epoch(engine)
                if self._snapshots.due and not self._finished():
                    with self._timings.of("checkpoints"):
                        self._take_snapshot(engine)
            with self._timings.of("checkpoints"):
                self._bring_back(engine)

    def _take_snapshot(self, engine: Engine) -> None:
        """One that cannot be written costs no training, and the next is tried when it is due."""
        began_at = time.monotonic()
        try:
            self._snapshots.take(self.position, engine.strategy.collect(engine), began_at)
        except CheckpointError as error:
            self._reporter.warn(
                [f"Training goes on, and will try again to take a snapshot. {error}"]
            )

    def _bring_back(self, engine: Engine) -> None:
        began_at, state = time.monotonic(), engine.strategy.collect(engine)
        if self._options.checkpoint_dir is not None:
            try:
                self._snapshots.take(self.position, state, began_at)
            except CheckpointError as error:
                self._unsaved = error
        self._objects.adopt(state)

    def _strategy(self) -> Strategy:
        return self._options.strategy(self._objects, self._workers)

    def _finished(self) -> bool:
        history, stopping = self.position.history, self._options.early_stopping
        return len(history) >= self._epochs or (stopping is not None and stopping.is_due(history))

    def _train_span(self, engine: Engine) -> None:
        """A block, or as many synchronous steps as fit between two reports, within one epoch."""
        position, began_at = self.position, time.monotonic()
        length = self._objects.steps_to_sync() or self._pace.steps_in(_SPAN_SECONDS)
        first = position.epoch_steps
        batches = self._batches_of(position.epochs)[first : first + length]
        steps = [self._next_step(batch) for batch in batches]
        reports, timings = engine.run(self._objects.rounds(engine.plan, steps))

        seconds = time.monotonic() - began_at
        timings.count("scheduling", max(seconds - timings.total, 0.0))
        self._timings.add(timings)
        self._pace.record(len(steps), seconds)
        position.loss += sum(report.loss for report in reports)
        position.count += sum(report.counted for report in reports)
        skipped = self._reporter.remarks(own for report in reports for own in report.remarks)
        position.rows += sum(batch.rows for batch in batches) - skipped
        position.seconds += seconds
        self._reporter.progress(position, self._pace.step_seconds)
        self._hint_once()

    def _next_step(self, batch: BatchAddress) -> Step:
        position, options = self.position, group_options(self._objects.optimizer)
        position.lr = options[0].get("lr", math.nan)
        position.steps += 1
        position.epoch_steps += 1
        self._schedules.after_step()
        return Step(position.steps, batch, options, position.epoch_steps == self._order.steps)

    def _end_epoch(self, engine: Engine) -> None:
        position, objects = self.position, self._objects
        objects.end_epoch()
        if not position.rows:
            raise DataError("Every training row was skipped; see the warning above for the first.")
        record: dict[str, Any] = {
            "epoch": len(position.history) + 1,
            "step": position.steps,
            "rows": position.rows,
            "loss": position.mean_loss,
            "lr": position.lr,
            "seconds": position.seconds,
        }
        weights = engine.strategy.evaluation_weights() if objects.evaluates_other_weights else None
        with self._timings.of("validation"):
            record |= self._validate(engine, weights)
            position.history.append(record)
            stopping = self._options.early_stopping
            if stopping is None:
                ends_with_them = weights is not None and self._finished()
                position.chosen = _tensors(engine, weights) if ends_with_them else None
            elif stopping.best_epoch(position.history) == record["epoch"]:
                position.chosen = _tensors(engine, weights)
        if self._reporter.shows_model:
            objects.load_tensors(_tensors(engine, weights))
        if objects.averager is not None:
            record["averaging"] = objects.averager.observe(record["val_loss"])
        self._schedules.after_epoch(record)
        self.position = position.for_next_epoch()
        self._reporter.epoch(record)

    def _validate(self, engine: Engine, weights: Round[Tensor] | None) -> dict[str, Any]:
        if self._fit.validation is None:
            return {}
        evaluations = engine.evaluate(weights)
        self._failed_in_validation = self._reporter.remarks(own.remark for own in evaluations)
        self._reporter.warn(evaluation.notices(evaluations))
        means = {f"val_{name}": value for name, value in evaluation.figures(evaluations).items()}
        if not math.isfinite(means["val_loss"]):
            raise NonFiniteError(
                f"After step {self.position.steps} the validation loss is {means['val_loss']}; "
                "lower the learning rate, or check the validation rows and their weights."
            )
        return means | {"val_rows": self._fit.validation.order.rows - self._failed_in_validation}

    def _fall_back(self) -> None:
        """Leave the user's objects at the last snapshot, consistent with each other."""
        self.position, state = self._snapshots.go_back()
        self._objects.adopt(state)

    def _conclude(self) -> FitResult:
        position, objects = self.position, self._objects
        objects.end_fit()
        if position.chosen:
            objects.load_tensors(position.chosen)
        stopping = self._options.early_stopping
        return FitResult(
            history=position.copy().history,
            timings={activity: self._timings.seconds[activity] for activity in _ACTIVITIES},
            skipped_rows=self._skipped_rows(),
            recoveries=self._recoveries,
            best_epoch=stopping.best_epoch(position.history) if stopping else None,
            workers=self._workers,
        )

    def _skipped_rows(self) -> int:
        """Those found invalid at the start, and those that raised in the last epoch."""
        training, validation = self._fit.training, self._fit.validation
        failed = (
            training.order.rows - self.position.history[-1]["rows"] + self._failed_in_validation
        )
        return training.skipped_rows + (validation.skipped_rows if validation else 0) + failed

    def _describe(self) -> RunInfo:
        parameters = vars(self._options) | {"num_workers": self._workers, "epochs": self._epochs}
        return RunInfo(
            model=self._objects.model,
            parameters=parameters | self._objects.hyperparameters(),
            input_shapes=self._fit.training.input_shapes,
            rows=self._order.rows,
            epochs=self._epochs,
            steps_per_epoch=self._order.steps,
            history=self.position.copy().history,
        )

    def _hint_once(self) -> None:
        scheduling = self._timings.seconds["scheduling"]
        dominates = scheduling > max(_HINT_AFTER_SECONDS, self._pace.seconds / 2)
        if dominates and self._options.engine == "rdd" and not self._hinted:
            self._hinted = True
            logger.warning(
                'Scheduling takes %.0f%% of each step; %s or engine="barrier" would be faster.',
                100 * scheduling / self._pace.seconds,
                self._objects.faster_on_rdd,
            )


def _tensors(engine: Engine, weights: Round[Tensor] | None) -> dict[str, Any]:
    """The model's tensors by name, with the weights that the round gives if there is one."""
    model = engine.model()
    if weights is not None:
        model = replace(model, weights=engine.run([weights])[0][0])
    return model.tensors(engine.plan.layout)
