"""The one training loop. It runs on the driver, and owns all that is the same on every engine.

Progress is counted in steps. The loop hands the engine a span of them, and then sees to whatever
has fallen due: a report, a validation, the end of an epoch, a snapshot.
"""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from sparkopt.algorithms.base import Algorithm
from sparkopt.algorithms.objects import UserObjects
from sparkopt.data.order import Epoch
from sparkopt.data.selection import Selection
from sparkopt.engines.engine import Engine, FitContext
from sparkopt.engines.timings import Timings
from sparkopt.errors import (
    CheckpointError,
    NeedsBarrier,
    WorkerLostError,
    WorkerTimeoutError,
)
from sparkopt.params.optimizer_spec import group_options
from sparkopt.params.plan import LossNeeds, Step, Trimming
from sparkopt.params.state import State
from sparkopt.reporting.callback import Callback, RunInfo
from sparkopt.reporting.result import FitResult
from sparkopt.spark.supervisor import Cleanup
from sparkopt.training.edits import Edit, Watch, note_freezing, resume_freezing
from sparkopt.training.length import Length
from sparkopt.training.milestones import Milestones
from sparkopt.training.notices import notices
from sparkopt.training.options import TrainerOptions
from sparkopt.training.pace import Pace
from sparkopt.training.position import Position
from sparkopt.training.reporter import Reporter, Warnings
from sparkopt.training.schedules import Schedules
from sparkopt.training.snapshots import Snapshots
from sparkopt.training.startup.base import Startup

logger = logging.getLogger("sparkopt")

_ACTIVITIES = ("startup", "data", "compute", "exchange", "scheduling", "validation", "checkpoints")
_SPAN_SECONDS = 1.0  # of synchronous steps between two words from the driver
_HINT_AFTER_SECONDS = 5.0  # of scheduling


class _NewAttempt(Exception):
    """The plan or the program has changed, so another engine starts from the last snapshot."""


class Loop:
    """One fit, from its position at the start to its last step, through any lost workers."""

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
        length: Length,
        startup: Startup,
        read_objects: Callable[[], UserObjects],
        callbacks: Sequence[Callback],
        selection: Selection,
    ) -> None:
        self._options, self._fit, self.objects = options, fit, objects
        self._schedules, self._snapshots, self._timings = schedules, snapshots, timings
        self.position, self._length, self._workers = position, length, startup.workers
        self._startup, self._read_objects = startup, read_objects
        assert fit.training is not None
        self._training, self._order = fit.training, fit.order
        self._batches_of = lru_cache(maxsize=1)(self._order.batches)
        self._run = self._describe(selection)
        self._reporter, self._warnings = Reporter(callbacks, self._run), Warnings()
        self._milestones = Milestones(
            objects,
            schedules,
            options.early_stopping,
            self._reporter,
            self._warnings,
            timings,
            has_validation=fit.validation is not None,
        )
        self._pace = Pace()
        self._recoveries, self._loss_needs = 0, LossNeeds.NOTHING
        self._stop_at = math.inf  # a step, so that a recovery gets as far again
        self._edit: Edit | None = None  # until the workers' state of its step has been fetched
        self._sent_program = Cleanup()  # that of the last edit
        self._hinted = False
        self._unsaved: CheckpointError | None = None

    def run(self) -> FitResult:
        try:
            with self._sent_program, tempfile.TemporaryDirectory(prefix="sparkopt-") as folder:
                self._folder = Path(folder)
                try:
                    self._start()
                    last = self._train_through_losses()
                except BaseException:
                    self._fall_back()
                    raise
            result = self._conclude(last)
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

    def _start(self) -> None:
        """Show the callbacks the model from which the first step starts."""
        if resume_freezing(self.objects, self.position):
            self.objects = self._read_objects()
            self._begin_again(self._snapshots.first_state())
        objects, position = self.objects, self.position
        if self._reporter.shows_model("on_fit_start"):
            tensors = self._snapshots.first_state().tensors
            objects.load_tensors(tensors)
            watch = Watch(objects, tensors.keys(), False, self._snapshots.first_state)
            del tensors
            with watch.optimizer_state:
                self._reporter.start()
            if edit := watch.edit(position, keeps_best=self._options.early_stopping is not None):
                self._apply(edit, self._snapshots.first_state())
                self._send_again()
        else:
            self._reporter.start()
        self._warnings.warn(objects.built.notices if objects.built else notices(objects.model))

    def _train_through_losses(self) -> Position:
        """Gives the position to report."""
        failures, failed_at, load_state = 0, -1, self._snapshots.first_state
        if not self._steps_left() and self._milestones.is_complete(self.position):
            self._adopt(load_state())
            return self.position
        while True:
            try:
                return self._attempt(load_state)
            except _NewAttempt:
                load_state = self._go_back()
            except NeedsBarrier as need:
                self._startup.require_barrier(need)
                self._options = replace(self._options, engine="barrier")
                self._run.parameters.update(self._placement())
                load_state = self._go_back()
            except (WorkerLostError, WorkerTimeoutError) as error:
                load_state = self._go_back()
                failures = failures + 1 if self.position.steps == failed_at else 1
                failed_at = self.position.steps
                self._recover(error, failures)

    def _go_back(self) -> Callable[[], State]:
        """To the last snapshot. Its state is given once, and is freed when it has been placed."""
        self._notice_stop()
        self.position, state = self._snapshots.go_back()
        return [state].pop

    def _recover(self, error: WorkerLostError | WorkerTimeoutError, failures: int) -> None:
        step, has_hung = self.position.steps, isinstance(error, WorkerTimeoutError)
        if failures > self._options.max_retries:
            raise (error if has_hung else _lost_too_often(failures, step, error)) from None
        logger.warning("A worker was lost; going on from step %d.%s", step, f" {error}" * has_hung)
        self._recoveries += 1
        self._snapshots.hasten(self._recoveries)
        with self._timings.of("startup"):
            engine = self._options.engine_class
            self._workers = engine.workers_after_loss(self._fit, self._workers, error)

    def _attempt(self, load_state: Callable[[], State]) -> Position:
        algorithm = self._algorithm()
        with Cleanup() as stack:
            engine = stack.enter_context(closing(self._options.engine_class(self._fit, algorithm)))
            with self._timings.of("startup"):
                engine.start(algorithm.place(load_state()))
            while self._steps_left():
                self._after_span(engine, self._train_span(engine))
                # After the last step, `_bring_back` can do this without another attempt.
                is_over = not self._steps_left() and self._milestones.is_complete(self.position)
                if (edit := self._edit) and edit.step == self.position.steps and not is_over:
                    with self._timings.of("checkpoints"):
                        self._apply(edit, engine.algorithm.collect(engine, lambda state: state))
                    if edit.changes_program:
                        self._send_again()
                        raise _NewAttempt
                if self._snapshots.due and self._steps_left():
                    with self._timings.of("checkpoints"):
                        self._take_snapshot(engine)
            self.objects.close_block()
            last, edit = self._milestones.finish(engine, self.position)
            self._edit = edit or self._edit
            with self._timings.of("checkpoints"):
                self._bring_back(engine, last)
        return last

    def _apply(self, edit: Edit, state: State) -> State:
        """Make the workers' state, with what the callbacks changed, the one to go on from."""
        self.objects, state = edit.apply(state, self.objects, self._read_objects, self._folder)
        self._edit = None
        if edit.changes_program:
            self.position.trimming = None
        note_freezing(self.objects, self.position)
        self._begin_again(state)
        return state

    def _send_again(self) -> None:
        self._sent_program.close()
        with self._timings.of("startup"):
            self._fit = self._startup.send_again(self._fit, self._sent_program)
        self._warnings.warn(notices(self.objects.model))

    def _begin_again(self, state: State) -> None:
        self._milestones = replace(self._milestones, objects=self.objects)
        self._snapshots.begin_again(self.objects, self.position, state)

    def _take_snapshot(self, engine: Engine) -> None:
        """One that cannot be written costs no training, and the next is tried when it is due."""
        began_at = time.monotonic()
        try:
            with self._state_of(engine) as state:
                self._snapshots.take(self.position, state, began_at)
        except CheckpointError as error:
            self._warnings.warn(
                [f"Training goes on, and will try again to take a snapshot. {error}"]
            )

    def _bring_back(self, engine: Engine, last: Position) -> None:
        began_at = time.monotonic()
        with self._state_of(engine) as state:
            if self._edit is not None:
                state = self._apply(self._edit, state)
            if self._options.checkpoint_dir is not None and self.position.steps > self._run.step:
                try:
                    self._snapshots.take(self.position, state, began_at, last)
                except CheckpointError as error:
                    if self.objects.built:
                        raise _result_lost(error) from error
                    self._unsaved = error
                self._snapshots.check_result()
            self._adopt(state)

    def _adopt(self, state: State) -> None:
        if not self.objects.built:
            self.objects.adopt(state)

    @contextmanager
    def _state_of(self, engine: Engine) -> Iterator[State]:
        with self.objects.in_training_modes():
            yield engine.algorithm.collect(engine, self.objects.offload)

    def _algorithm(self) -> Algorithm:
        plan = self._options.plan(self.objects, self._workers)
        if plan.trimming is None and self.position.trimming is not None:
            plan = replace(plan, trimming=Trimming(**self.position.trimming))
        return self.objects.algorithm(replace(plan, loss_needs=self._loss_needs))

    def _notice_stop(self) -> None:
        if self._run.stopped and math.isinf(self._stop_at):
            self._stop_at = self.position.steps

    def _steps_left(self) -> int:
        position, stopping = self.position, self._options.early_stopping
        self._notice_stop()
        if stopping is not None and stopping.is_due(stopping.watched(position)):
            return 0
        planned = self._length.steps_left(position, self._order.steps)
        return int(min(planned, self._stop_at - position.steps))

    def _train_span(self, engine: Engine) -> range:
        """A block, or as many synchronous steps as fit between two reports, within one epoch."""
        position, began_at = self.position, time.monotonic()
        length = self.objects.steps_to_sync() or min(
            self._pace.steps_in(_SPAN_SECONDS), self._length.steps_to_validation(position)
        )
        length = int(min(length, self._steps_left(), self._order.steps - position.epoch_steps))
        batches = self._batches_of(position.epochs)
        steps = [self._next_step(batches) for _ in range(length)]
        reports, timings = engine.run(self.objects.rounds(engine.plan, steps))
        side_effects = [effects for report in reports for effects in report.side_effects]
        if needs := max((effects.loss_needs for effects in side_effects), default=0):
            self._loss_needs = LossNeeds(needs)
            raise _NewAttempt
        if trimming := next((e.trimming for e in side_effects if e.trimming), None):
            position.trimming = trimming._asdict()

        seconds = time.monotonic() - began_at
        timings.count("scheduling", max(seconds - timings.total, 0.0))
        self._timings.add(timings)
        self._pace.record(len(steps), seconds)
        figures = (step for report in reports for step in report.steps)
        for step, (loss, counted, grad_norm) in zip(steps, figures, strict=True):
            rate = step.options[0].get("lr", math.nan)
            position.log_step(loss, counted, rate, float(grad_norm))
        skipped = self._warnings.log(side_effects)
        position.rows += sum(step.batch.rows for step in steps) - skipped
        position.seconds += seconds
        if self._options.early_stopping is None:
            position.chosen = None  # those with which an earlier fit ended
        self._reporter.progress(position, self._pace.step_seconds)
        self._hint_once()
        return range(steps[0].number, steps[-1].number + 1)

    def _next_step(self, batches: Epoch) -> Step:
        position, options = self.position, group_options(self.objects.optimizer)
        next_two = range(position.epoch_steps, self._order.steps)[:2]
        batch, *following = map(batches.batch, next_two)
        position.steps += 1
        position.epoch_steps += 1
        self._schedules.after_step()
        return Step(position.steps, batch, options, not following, *following)

    def _after_span(self, engine: Engine, steps: range) -> None:
        ends_epoch = self.position.epoch_steps == self._order.steps
        validates = self._length.validates(steps, ends_epoch)
        if ends_epoch:
            self.objects.close_block()
        if validates or ends_epoch:
            edit = self._milestones.reach(engine, self.position, validates, ends_epoch)
            self._edit = edit or self._edit  # a step that a recovery repeats calls no callback
        if ends_epoch:
            self.position = self.position.for_next_epoch()

    def _fall_back(self) -> None:
        """Leave the user's objects at the last snapshot, consistent with each other."""
        if self.objects.built:
            return
        try:
            self.position, state = self._snapshots.go_back()
            self.objects.adopt(state)
        except Exception as error:  # which must not hide the one that ended the fit
            logger.warning(
                "The last snapshot cannot be loaded, so the model, the optimizer and the scheduler "
                "may be of different steps; resume from checkpoint_dir once it can be read. %s",
                error,
            )

    def _conclude(self, last: Position) -> FitResult:
        if not self.objects.built:
            self.objects.end_fit()
        if last.chosen:
            self.objects.load_tensors(last.chosen)
        stopping, last = self._options.early_stopping, last.copy()
        best_step = stopping.best_step(last) if stopping else None
        since_best = (epoch for epoch in last.history if best_step and epoch["step"] >= best_step)
        return FitResult(
            history=last.history,
            timings={activity: self._timings.seconds[activity] for activity in _ACTIVITIES},
            skipped_rows=self._skipped_rows(last),
            recoveries=self._recoveries,
            best_epoch=next((record["epoch"] for record in since_best), None),
            workers=self._workers,
            steps=last.step_records(),
            validations=last.validations,
            best_step=best_step,
        )

    def _skipped_rows(self, last: Position) -> int:
        """Those found invalid at the start, and those that raised in the last epoch."""
        skipped, validation = self._training.skipped_rows, self._fit.validation
        if last.history:
            offered = last.epoch_steps * self._order.batch_size or self._order.rows
            skipped += offered - last.history[-1]["rows"]
        if validation is not None:
            failed = validation.order.rows - last.validations[-1]["val_rows"]
            skipped += validation.skipped_rows + failed
        return skipped

    def _describe(self, selection: Selection) -> RunInfo:
        position, length, steps = self.position.copy(), self._length, self._order.steps
        left = length.steps_left(position, steps)
        epochs = len(position.history) + math.ceil((position.epoch_steps + left) / steps)
        epochs = min(epochs, length.epochs or epochs)
        parameters = vars(self._options) | vars(length)
        parameters |= {"num_workers": self._workers, "epochs": epochs} | self._placement()
        return RunInfo(
            model=None if self.objects.built else self.objects.model,
            parameters=parameters | self.objects.hyperparameters(),
            input_shapes=self._training.input_shapes,
            rows=self._order.rows,
            epochs=epochs,
            steps_per_epoch=steps,
            history=position.history,
            validations=position.validations,
            step=position.steps,
            total_steps=position.fit_steps + left,
            program=self.objects.program,
            selection=selection,
        )

    def _placement(self) -> dict[str, str | None]:
        fit, options = self._fit, self._options
        backend = options.engine_class.backend(fit.options, fit.hardware, self._workers)
        return {"engine": options.engine, "device": fit.hardware.device, "backend": backend}

    def _hint_once(self) -> None:
        scheduling = self._timings.seconds["scheduling"]
        dominates = scheduling > max(_HINT_AFTER_SECONDS, self._pace.seconds / 2)
        if dominates and self._options.engine in ("rdd", "dataframe") and not self._hinted:
            self._hinted = True
            logger.warning(
                "Scheduling takes %.0f%% of each step; %s%s would be faster.",
                100 * scheduling / self._pace.seconds,
                self.objects.with_fewer_rounds,
                ' or engine="barrier"' * (self._options.engine == "rdd"),
            )


def _lost_too_often(times: int, step: int, last: Exception) -> WorkerLostError:
    return WorkerLostError(
        f"Workers were lost {times} times with no progress past step {step}; look for a lack of "
        f"memory in the executors' logs, or raise `max_retries`.\n{last}"
    )


def _result_lost(error: CheckpointError) -> CheckpointError:
    return CheckpointError(
        "Training has finished, but the last checkpoint, which is its result, was not written; "
        f"mend that and run the fit again, which goes on from the checkpoint before. {error}"
    )
