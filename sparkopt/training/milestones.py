"""What happens between spans of steps: a validation, the end of an epoch, the end of the fit."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from sparkopt.algorithms.base import Round
from sparkopt.algorithms.objects import UserObjects
from sparkopt.engines.engine import Engine
from sparkopt.engines.timings import Timings
from sparkopt.errors import DataError, NonFiniteError
from sparkopt.training.edits import Edit, Watch
from sparkopt.training.position import Position, Record
from sparkopt.training.reporter import Reporter, Warnings
from sparkopt.training.schedules import Schedules
from sparkopt.training.stopping import EarlyStopping
from sparkopt.training.validation import validate


@dataclass(frozen=True)
class Milestones:
    """Records the figures in the position, keeps the best weights, and tells whom it concerns."""

    objects: UserObjects
    schedules: Schedules
    stopping: EarlyStopping | None
    reporter: Reporter
    warnings: Warnings
    timings: Timings
    has_validation: bool

    def reach(
        self, engine: Engine, position: Position, validates: bool, ends_epoch: bool
    ) -> Edit | None:
        """One on the way, whose figures steer the training that follows."""
        if ends_epoch and not position.rows:
            raise DataError("Every training row was skipped; see the warning above for the first.")
        validation, epoch = self._measure(engine, position, validates, ends_epoch)
        if validation is not None and self.objects.averager is not None:
            self.objects.averager.observe(validation["val_loss"])
        self.schedules.after_milestone(validation, ends_epoch)
        return self._report(engine, position, validation, epoch)

    def is_complete(self, position: Position) -> bool:
        """Whether `finish` would find nothing to do."""
        unvalidated = self.has_validation and position.validation is None
        return not (position.epoch_steps or unvalidated or self._lacks_chosen(position))

    def finish(self, engine: Engine, position: Position) -> tuple[Position, Edit | None]:
        """The position to report: validated, and with a record of an epoch that was cut short.

        That is a copy, so these figures do not steer a run that is later extended.
        """
        if self._lacks_chosen(position):
            with self.timings.of("validation"):
                position.chosen = engine.tensors(self._weights(engine))
        last = position.copy()
        due = last.validation is None, last.epoch_steps > 0
        records = self._measure(engine, last, *due, kind="final")
        return last, self._report(engine, last, *records)

    def _measure(
        self,
        engine: Engine,
        position: Position,
        validates: bool,
        ends_epoch: bool,
        kind: str = "chosen",
    ) -> tuple[Record | None, Record | None]:
        validates, weights = validates and self.has_validation, self._weights(engine)
        with self.timings.of("validation"):
            if validates:
                position.validations.append(self._validation(engine, weights, position.steps))
            if ends_epoch:
                position.history.append(position.epoch_record())
            if position.history and position.history[-1]["step"] == position.steps:
                position.history[-1] |= position.validation or {}
            is_news = validates or ends_epoch
            if is_news and self.stopping and self.stopping.best_step(position) == position.steps:
                position.chosen = engine.tensors(weights, kind)
        return (
            position.validations[-1] if validates else None,
            position.history[-1] if ends_epoch else None,
        )

    def _validation(self, engine: Engine, weights: Round[Tensor] | None, step: int) -> Record:
        figures = validate(engine, weights, self.warnings)
        if not math.isfinite(figures["loss"]):
            raise NonFiniteError(
                f"After step {step} the validation loss is {figures['loss']}; "
                "lower the learning rate, or check the validation rows and their weights."
            )
        return {"step": step} | {f"val_{name}": value for name, value in figures.items()}

    def _report(
        self, engine: Engine, position: Position, validation: Record | None, epoch: Record | None
    ) -> Edit | None:
        """Gives what the callbacks changed."""
        watch, hooks = None, {"on_validation": validation, "on_epoch_end": epoch}
        if any(self.reporter.shows_model(hook) for hook, record in hooks.items() if record):
            watch = self._show_model(engine)
        if epoch is not None and self.objects.averager is not None:
            epoch["averaging"] = self.objects.averager.triggered
        with watch.optimizer_state if watch else nullcontext():
            if validation is not None:
                self.reporter.validation(validation)
            if epoch is not None:
                self.reporter.epoch(epoch)
        return watch.edit(position, keeps_best=self.stopping is not None) if watch else None

    def _show_model(self, engine: Engine) -> Watch:
        weights = self._weights(engine)
        self.objects.load_tensors(tensors := engine.tensors(weights))
        collect = partial(engine.algorithm.collect, engine, lambda state: state)
        return Watch(self.objects, tensors.keys(), weights is not None, collect)

    def _weights(self, engine: Engine) -> Round[Tensor] | None:
        return self.objects.evaluation_weights(engine.algorithm)

    def _lacks_chosen(self, position: Position) -> bool:
        ends_with_others = self.stopping is None and self.objects.evaluates_other_weights
        return ends_with_others and position.chosen is None
