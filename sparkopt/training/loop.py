"""The one training loop. It runs on the driver, and owns all that is the same on every engine."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from sparkopt.cluster import resources
from sparkopt.data.order import Slot
from sparkopt.engines.barrier import BarrierEngine
from sparkopt.engines.engine import Engine, Setting
from sparkopt.engines.rdd import RddEngine
from sparkopt.errors import ClusterError, NonFiniteError, SparkOptError, WorkerLostError
from sparkopt.reporting.callback import Callback, Progress, RunInfo
from sparkopt.reporting.result import FitResult
from sparkopt.training.objects import Participants
from sparkopt.training.options import Settings
from sparkopt.training.position import Position
from sparkopt.training.schedules import Schedules
from sparkopt.training.snapshots import Snapshots
from sparkopt.worker.block import Block
from sparkopt.worker.blueprint import group_options
from sparkopt.worker.plan import Step
from sparkopt.worker.state import State
from sparkopt.worker.summary import Tally

logger = logging.getLogger("sparkopt")

_ENGINES = {"rdd": RddEngine, "barrier": BarrierEngine}
_ACTIVITIES = ("startup", "data", "compute", "exchange", "scheduling", "validation", "checkpoints")
_SPAN_SECONDS = 0.5  # of synchronous steps between two words from the driver
_HINT_AFTER_SECONDS = 5.0  # of scheduling


class Loop:
    def __init__(
        self,
        settings: Settings,
        setting: Setting,
        participants: Participants,
        schedules: Schedules,
        snapshots: Snapshots,
        clock: Tally,
    ) -> None:
        self._settings, self._setting, self._participants = settings, setting, participants
        self._schedules, self._snapshots, self._clock = schedules, snapshots, clock
        self._order = setting.training.order
        self._recoveries = 0
        self._hinted = False
        self._pace = Pace()

    def run(
        self, position: Position, epochs: int, workers: int, callbacks: Sequence[Callback]
    ) -> FitResult:
        self.position, self._epochs, self._workers = position, epochs, workers
        self._callbacks: list[Callback] = []
        self._reported_epochs = len(position.history)
        try:
            try:
                info = self._describe()
                for callback in callbacks:
                    callback.on_fit_start(info)
                    self._callbacks.append(callback)
                self._train_through_losses()
            except BaseException:
                with suppress(SparkOptError):
                    self._fall_back()
                raise
            result = self._conclude()
            for callback in self._callbacks:
                callback.on_fit_end(result)
        except BaseException as error:
            for callback in self._callbacks:
                callback.on_fit_error(error)
            raise
        return result

    def _train_through_losses(self) -> None:
        state, failures, failed_at = self._snapshots.first_state, 0, -1
        if self._finished():
            self._participants.adopt(state)
            return None
        while True:
            try:
                return self._attempt(state)
            except WorkerLostError as error:
                self.position, state = self._snapshots.go_back()
                failures = failures + 1 if self.position.steps == failed_at else 1
                failed_at = self.position.steps
                if failures > self._settings.max_retries:
                    raise WorkerLostError(
                        f"Workers were lost {failures} times with no progress past step "
                        f"{failed_at}; look for a lack of memory in the executors' logs, or raise "
                        f"`max_retries`.\n{error}"
                    ) from None
            self._recoveries += 1
            logger.warning("A worker was lost; going on from step %d.", failed_at)
            with self._clock.timing("startup"):
                self._workers = self._surviving_workers()

    def _surviving_workers(self) -> int:
        settings, context = self._settings, self._setting.jobs.context
        if settings.engine == "rdd":
            return self._workers  # its partitions take turns on whatever slots remain
        slots = resources.await_slots(context, self._workers, settings.slot_timeout)
        if slots < min(settings.min_workers or self._workers, self._workers):
            raise ClusterError(
                f"Only {slots} of {self._workers} task slots came back in "
                f"{settings.slot_timeout:g} s; lower `min_workers`, raise `slot_timeout`, or use "
                'engine="rdd".'
            )
        if slots < self._workers:
            logger.warning("Going on with %d of %d workers.", slots, self._workers)
        return min(slots, self._workers)

    def _attempt(self, state: State) -> None:
        plan = self._settings.plan(self._participants, self._workers)
        with closing(_ENGINES[self._settings.engine](self._setting, plan)) as engine:
            with self._clock.timing("startup"):
                engine.start(state)
            while not self._finished():
                self._train_epoch(engine)
            with self._clock.timing("checkpoints"):
                began_at, state = time.monotonic(), engine.state()
                if self._settings.checkpoint_dir is not None:
                    self._snapshots.take(self.position, state, began_at)
                self._participants.adopt(state)

    def _finished(self) -> bool:
        history, stopping = self.position.history, self._settings.early_stopping
        return len(history) >= self._epochs or (stopping is not None and stopping.is_due(history))

    def _train_epoch(self, engine: Engine) -> None:
        slots = self._order.slots(self.position.epochs)
        while True:
            self._train_span(engine, slots)
            epoch_ends = self.position.epoch_steps == len(slots)
            if epoch_ends:
                self._end_epoch(engine)
            if self._snapshots.due and not self._finished():
                with self._clock.timing("checkpoints"):
                    began_at = time.monotonic()
                    self._snapshots.take(self.position, engine.state(), began_at)
            if epoch_ends:
                return

    def _train_span(self, engine: Engine, epoch: Sequence[Slot]) -> None:
        """A block, or as many synchronous steps as fit between two reports."""
        position, bmuf, began_at = self.position, self._participants.bmuf, time.monotonic()
        length = bmuf.clock.steps_to_sync() if bmuf else self._pace.steps_in(_SPAN_SECONDS)
        slots = epoch[position.epoch_steps : position.epoch_steps + length]
        steps = [self._next_step(slot) for slot in slots]
        if bmuf is None:
            tally = engine.train(steps, slots)
        else:
            bmuf.clock.advance(len(steps))
            restarts = bmuf.clock.ends_warmup and not bmuf.average_state
            next_state = self._participants.by_name(bmuf.initial_state) if restarts else None
            tally = engine.train_block(Block(steps, bmuf.clock.warming_up, next_state), slots)

        seconds = time.monotonic() - began_at
        tally.seconds["scheduling"] = max(seconds - sum(tally.seconds.values()), 0.0)
        self._clock.add(tally)
        self._pace.record(len(steps), seconds)
        position.loss += tally.loss
        position.count += tally.count
        position.rows += sum(slot.rows for slot in slots)
        position.seconds += seconds
        self._report_progress()
        self._hint_once()

    def _next_step(self, slot: Slot) -> Step:
        position, kfac, curvature = self.position, self._participants.kfac, None
        options = group_options(self._participants.optimizer)
        position.lr = options[0].get("lr", math.nan)
        if kfac is not None and self._participants.layers:
            kfac.param_groups[0]["lr"] = position.lr
            curvature = kfac.options(position.epochs)
            kfac.steps += 1
        position.steps += 1
        position.epoch_steps += 1
        self._schedules.after_step()
        return Step(position.steps, slot.rows, options, curvature)

    def _end_epoch(self, engine: Engine) -> None:
        position, participants = self.position, self._participants
        if participants.bmuf is not None:
            participants.bmuf.clock.restart()
        record: dict[str, Any] = {
            "epoch": len(position.history) + 1,
            "step": position.steps,
            "rows": position.rows,
            "loss": position.mean_loss,
            "lr": position.lr,
            "seconds": position.seconds,
        }
        averaged = participants.averaging
        with self._clock.timing("validation"):
            record |= self._validate(engine, averaged)
            position.history.append(record)
            stopping = self._settings.early_stopping
            if stopping is None:
                position.chosen = (
                    engine.tensors(averaged) if averaged and self._finished() else None
                )
            elif stopping.best_epoch(position.history) == record["epoch"]:
                position.chosen = engine.tensors(averaged)
        if participants.averager is not None:
            record["averaging"] = participants.averager.observe(record["val_loss"])
        self._schedules.after_epoch(record)
        self.position = position.for_next_epoch()
        if record["epoch"] > self._reported_epochs:
            self._reported_epochs = record["epoch"]
            for callback in self._callbacks:
                callback.on_epoch_end(dict(record))

    def _validate(self, engine: Engine, averaged: bool) -> dict[str, Any]:
        if self._setting.validation is None:
            return {}
        totals = engine.evaluate(averaged)
        means = {
            f"val_{name}": float(total / count) if count else math.nan
            for name, (total, count) in sorted(totals.items(), key=lambda item: item[0] != "loss")
        }
        if not math.isfinite(means["val_loss"]):
            raise NonFiniteError(
                f"After step {self.position.steps} the validation loss is {means['val_loss']}; "
                "lower the learning rate, or check the validation rows and their weights."
            )
        return means | {"val_rows": self._setting.validation.order.rows}

    def _fall_back(self) -> None:
        """Leave the user's objects at the last snapshot, consistent with each other."""
        self.position, state = self._snapshots.go_back()
        self._participants.adopt(state)

    def _conclude(self) -> FitResult:
        position, participants, setting = self.position, self._participants, self._setting
        if participants.averager is not None:
            participants.averager.average()
        participants.load_tensors(position.chosen or {})
        stopping = self._settings.early_stopping
        return FitResult(
            history=position.copy().history,
            timings={activity: self._clock.seconds[activity] for activity in _ACTIVITIES},
            skipped_rows=sum(d.skipped_rows for d in (setting.training, setting.validation) if d),
            recoveries=self._recoveries,
            best_epoch=stopping.best_epoch(position.history) if stopping else None,
            workers=self._workers,
        )

    def _describe(self) -> RunInfo:
        parameters = vars(self._settings) | {"num_workers": self._workers, "epochs": self._epochs}
        return RunInfo(
            self._participants.model,
            parameters | self._participants.hyperparameters(),
            self._setting.training.input_shapes,
            self._order.rows,
            self._epochs,
            self._order.steps,
            self.position.copy().history,
        )

    def _report_progress(self) -> None:
        position, steps = self.position, self._order.steps
        done, total = len(position.history) * steps + position.epoch_steps, self._epochs * steps
        progress = Progress(
            len(position.history) + 1,
            done,
            total,
            position.mean_loss,
            position.lr,
            self._order.rows / steps / self._pace.step_seconds,
            (total - done) * self._pace.step_seconds,
        )
        for callback in self._callbacks:
            callback.on_progress(progress)

    def _hint_once(self) -> None:
        scheduling = self._clock.seconds["scheduling"]
        dominates = scheduling > max(_HINT_AFTER_SECONDS, self._pace.seconds / 2)
        if dominates and self._settings.engine == "rdd" and not self._hinted:
            self._hinted = True
            logger.warning(
                'Scheduling takes %.0f%% of each step; %s or engine="barrier" would be faster.',
                100 * scheduling / self._pace.seconds,
                "a larger sync_iter" if self._participants.bmuf else "BMUF",
            )


class Pace:
    """How long steps have been taking."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.step_seconds = math.inf
        self._longest_span = 0

    def record(self, steps: int, seconds: float) -> None:
        self.seconds += seconds
        self._longest_span = max(self._longest_span, steps)
        recent = seconds / steps
        # Smoothed, yet quick to forget the slow first step.
        self.step_seconds = (min(self.step_seconds, 2 * recent) + recent) / 2

    def steps_in(self, seconds: float) -> int:
        """At least one, and at most twice as many as have been seen to fit."""
        return max(min(int(seconds / self.step_seconds), 2 * self._longest_span), 1)
