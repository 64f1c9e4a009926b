"""When to take a snapshot, whether a stored one belongs to this run, and going back to one."""

import logging
import math
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from sparkopt.algorithms.objects import UserObjects
from sparkopt.checkpoint.format import Checkpoint
from sparkopt.checkpoint.store import Checkpoints
from sparkopt.data.dealing import SAVE_FIRST
from sparkopt.engines.engine import FitContext
from sparkopt.errors import CheckpointError, DataError
from sparkopt.model.building import first_difference
from sparkopt.model.state_dicts import describe_state_dict
from sparkopt.params.optimizer_spec import group_options
from sparkopt.params.state import State, read_all
from sparkopt.spark.redaction import redact
from sparkopt.training.length import Length
from sparkopt.training.options import TrainerOptions
from sparkopt.training.position import Position
from sparkopt.training.schedules import Schedules
from sparkopt.training.spilled import SpilledState

logger = logging.getLogger("sparkopt")

_SHORTEST_INTERVAL = 10.0
_INTERVAL_PER_COST = 30  # a snapshot then takes about 3% of the run


class Snapshots:
    """The points that one fit can go back to: its start, and the checkpoints written since."""

    def __init__(
        self,
        store: Checkpoints,
        options: TrainerOptions,
        objects: UserObjects,
        schedules: Schedules,
    ) -> None:
        """Finds the newest checkpoint, and refuses it if it is of another run."""
        # Callbacks log these options as parameters.
        texts: Any = {k: redact(v) for k, v in vars(options).items() if isinstance(v, str)}
        options = replace(options, **texts)
        self._store, self.options = store, options  # with a resumed run's own clipping
        self._objects, self._schedules = objects, schedules
        stopping = options.early_stopping
        self._identity: dict[str, Any] = objects.identity() | {
            "seed": options.seed,
            "batch_size": options.batch_size,
            "model from a function": True if objects.built else None,
            "number of schedulers": len(schedules),
            # Only the best weights by this measure were kept.
            "early stopping": stopping and (stopping.monitor, stopping.mode, stopping.min_delta),
        }
        with objects.in_training_modes():
            self._found = store.newest(spare=objects.frozen())
        self._first_hyperparameters = objects.wrapper_options() | _clipping(options)
        if self._found is not None:
            run, state, frozen = self._found
            if (trained := run["position"].get("trained")) == self._identity["trained parameters"]:
                run["identity"]["trained parameters"] = trained  # as a callback left them
            self._check_identity(run["identity"], state.tensors)
            self._check_built(run, state.tensors)
            # Now, because they reach the workers inside the pickled model.
            with objects.in_training_modes():
                for name, value in (frozen or {}).items():
                    objects.named.set(name, value)
            self.options = replace(options, **run.get("clipping", {}))
        self._for_readers = _for_readers(objects) if options.checkpoint_dir else {}
        store.claim()

    def begin(self, position: Position, fit: FitContext, length: Length) -> Position:
        """Resume from the newest checkpoint if there is one, and remember the start."""
        objects, found = self._objects, self._found
        assert fit.training is not None
        data = (fit.training.fingerprint.rows, fit.training.fingerprint.checksum)
        if found is not None and (saved := found.run["position"]["data"]) != data:
            raise DataError(
                f"The training data ({data[0]} rows) is not what {self._store.folder} was trained "
                f"on ({saved[0]} rows, by count and checksum); {SAVE_FIRST}, or use another "
                "checkpoint_dir."
            )
        if position.data != data:
            epochs = position.earlier_epochs + bool(position.epoch_steps)  # one cut short is over
            position = replace(position.for_next_epoch(), earlier_epochs=epochs, data=data)
        objects.begin_fit()
        if found is not None:
            if not position.steps:
                self._warn_of_overrides(found.run)
            position = self._load(found)
            self._first_hyperparameters |= found.run.get("first_hyperparameters", {})
            logger.warning("Resuming from step %d of %s.", position.steps, self._store.folder)
        steps = fit.order.steps
        self._schedules.prepare(steps, position, length.steps_left(position, steps))
        self._first_run = self._run(position)
        self._first_state = SpilledState(found.state if found else objects.state())
        self._found = None
        self._began_at = self._taken_at = time.monotonic()
        self._cost, self._losses = 0.0, 0
        return position

    def begin_again(self, objects: UserObjects, position: Position, state: State) -> None:
        """Never go back beyond this state, in which a callback has changed something."""
        self._objects = objects
        self._first_run, self._first_state = self._run(position), SpilledState(state)
        self._store.disown()

    def first_state(self) -> State:
        return self._first_state.state()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._taken_at >= self._interval()

    def hasten(self, losses: int) -> None:
        """Take snapshots as often as is best for a run that has lost so many workers by now."""
        self._losses = losses

    def take(
        self, position: Position, state: State, began_at: float, last: Position | None = None
    ) -> None:
        """Only a checkpoint that may outlive the user's model needs its frozen parameters.

        The `last` position of a fit may have chosen other weights, which no later fit goes on with.
        """
        run = self._run(position) | self._for_readers
        run["evaluates_other_weights"] = self._objects.evaluates_other_weights
        if last is not None and last.chosen is not position.chosen:
            run["final"] = last.chosen
        try:
            with self._objects.in_training_modes():
                frozen = {} if self.options.checkpoint_dir is None else self._objects.frozen()
                unmoved = {name: p for name, p in frozen.items() if name not in state.tensors}
                self._store.write(position.steps, Checkpoint(run, state, unmoved))
        finally:
            self._taken_at = time.monotonic()
            self._cost = self._taken_at - began_at

    def go_back(self) -> tuple[Position, State]:
        """Put the driver's side back to this fit's last snapshot, and give the engine's side."""
        newest = self._store.newest_own() or Checkpoint(self._first_run, self.first_state())
        return self._load(newest), newest.state

    def check_result(self) -> None:
        """That of a model from `build` must be where `load_weights` will look for it."""
        if self._objects.built and self._store.has_moved:
            raise CheckpointError(
                "Training has finished, but another run shared its checkpoint_dir, so its result "
                f"is in {self._store.folder}; name that as checkpoint_dir, and run the fit again."
            )

    def _interval(self) -> float:
        if self.options.checkpoint_interval is not None:
            return self.options.checkpoint_interval
        usual = max(_SHORTEST_INTERVAL, _INTERVAL_PER_COST * self._cost)
        if not self._losses:
            return usual
        # Young's rule (1974) balances the cost of snapshots against the work that is lost.
        between_losses = (time.monotonic() - self._began_at) / self._losses
        return min(usual, math.sqrt(2 * self._cost * between_losses))

    def _run(self, position: Position) -> dict[str, Any]:
        return {
            "identity": self._identity,
            "position": position.to_tree(),
            "schedules": self._schedules.state_dict(),
            "counters": self._objects.counters(),
            "clipping": _clipping(self.options),
            "first_hyperparameters": self._first_hyperparameters,
        }

    def _load(self, checkpoint: Checkpoint) -> Position:
        """Also leaves in its state only the shards that this fit's workers are to read."""
        run, state, _ = checkpoint
        state.stored.pop("final", None)
        if not (self.options.shard_model and self._objects.built):
            state.read_stored()
            if chosen := read_all(state.stored.pop("chosen", {})):
                run["position"]["chosen"] |= chosen
        elif self.options.early_stopping is None:
            state.stored.pop("chosen", None)
        self._schedules.load_state_dict(run["schedules"])
        self._objects.load_counters(run["counters"])
        return Position.from_tree(run["position"])

    def _warn_of_overrides(self, run: dict[str, Any]) -> None:
        """Against the values at the run's start, which its schedulers have since moved."""
        groups = zip(
            group_options(self._objects.optimizer), run["schedules"]["first_options"], strict=True
        )
        others = self._first_hyperparameters, run.get("first_hyperparameters", {})
        for whose, pairs in {"the optimizer's": groups, "the one given": [others]}.items():
            changed = {
                key: theirs[key]
                for ours, theirs in pairs
                for key in ours
                if key in theirs and ours[key] != theirs[key] and key != "kfac_lr"
            }
            if changed:
                logger.warning(
                    "The checkpoint's %s replaces %s, so the run goes on with %s; to change that, "
                    "use another checkpoint_dir.",
                    " and ".join(changed),
                    whose,
                    ", ".join(f"{key}={value!r}" for key, value in changed.items()),
                )

    def _check_built(self, run: dict[str, Any], stored: Collection[str]) -> None:
        if (built := self._objects.built) is not None:
            known = {*stored, *self._objects.layout.shapes}
            ours = {name: crc for name, crc in built.checksums.items() if name not in known}
            if name := first_difference(ours, {name: run["built"].get(name) for name in ours}):
                raise CheckpointError(
                    f"The model that was built differs in {name!r} from the one that the run in "
                    f"{self._store.folder} began with, and a checkpoint does not hold what "
                    "training leaves alone; build it as before, or use another checkpoint_dir."
                )

    def _check_identity(self, saved: dict[str, Any], tensors: dict[str, Any]) -> None:
        stored, ours = dict(saved["shapes"]), self._identity["shapes"]
        for name in ours.keys() & tensors.keys():
            # A buffer that training made or reshaped fits both a fresh model and a trained one.
            if ours[name] == list(getattr(tensors[name], "shape", ())):
                stored[name] = ours[name]
        differences = [
            f"its {name!r} is {stored.get(name, 'absent')}, the model's {ours.get(name, 'absent')}"
            for name in stored | ours
            if stored.get(name) != ours.get(name)
        ] or [
            f"its {key} is {saved.get(key)!r:.200}, not {value!r:.200}"
            for key, value in self._identity.items()
            if key != "shapes" and saved.get(key) != value
        ]
        if differences:
            raise CheckpointError(
                f"The checkpoint in {self._store.folder} is of another run: "
                f"{'; '.join(differences[:3])}. Undo the change, or use another checkpoint_dir."
            )


def _for_readers(objects: UserObjects) -> dict[str, Any]:
    """What `load_weights` needs to know of the model."""
    if objects.built:
        return {"state_dict": objects.built.state_dict, "built": objects.built.checksums}
    with objects.in_training_modes():
        return {"state_dict": describe_state_dict(objects.model)}


def _clipping(options: TrainerOptions) -> dict[str, float | None]:
    return {"clip_grad_norm": options.clip_grad_norm, "clip_grad_value": options.clip_grad_value}
