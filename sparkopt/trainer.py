"""`Trainer`: its arguments, and what a fit checks and sets up before the loop runs."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeGuard, cast

from pyspark.sql import DataFrame
from torch import nn
from torch.optim import Optimizer

from sparkopt.algorithms.choice import user_objects
from sparkopt.algorithms.ema import Ema
from sparkopt.algorithms.objects import UserObjects
from sparkopt.checkpoint.store import Checkpoints
from sparkopt.data.selection import Columns, Features, Selection
from sparkopt.devices.flags import current_flags
from sparkopt.engines.timings import Timings
from sparkopt.errors import NeedsBarrier
from sparkopt.model.losses import Measure
from sparkopt.model.metric_objects import is_metric_object
from sparkopt.model.pickling import pack_for_workers
from sparkopt.model.program import Program
from sparkopt.optim import KFAC
from sparkopt.optim.checks import require_choice
from sparkopt.optim.several import as_one
from sparkopt.reporting.callback import Callback
from sparkopt.reporting.progress import ProgressReport
from sparkopt.reporting.result import FitResult
from sparkopt.training.building import Builder, describe
from sparkopt.training.length import Length
from sparkopt.training.loop import Loop
from sparkopt.training.options import TrainerOptions
from sparkopt.training.position import Position
from sparkopt.training.refusals import check_program, check_sharding
from sparkopt.training.schedules import Schedules
from sparkopt.training.snapshots import Snapshots
from sparkopt.training.startup import startup_for
from sparkopt.training.startup.base import Startup
from sparkopt.training.stopping import EarlyStopping
from sparkopt.training.validation import evaluate, weights_to_evaluate


class Trainer:
    """Trains `model` in place on a Spark DataFrame. docs/trainer.md explains each argument.

    Args:
        model: A module, or a function of no arguments that builds one on each worker. Its result
            then stays in `checkpoint_dir`, from where `load_weights` and `predict` take it.
        loss: `loss(output, target)` gives a scalar, a value per row, or `(sum, count)`.
            None means that the model returns its own loss, as a scalar or as `.loss`.
        optimizer: Any torch optimizer that needs no closure, or a list of them over different
            parameters, alone or inside `BMUF`. It may be a function of the model, as may the
            `preconditioner`. For a model that the workers build, both must be.
        features: A column, a list of columns joined into one tensor, or a dict of either, which
            the model gets as keyword arguments.
        label: A column or a list of them, or None if the rows have no label.
        weight: A column that weighs each row in the loss and the metrics.
        batch_size: Rows in a step, over all workers.
        num_workers: None means the cluster's task slots, at most `batch_size`.
        min_workers: How few the barrier engine may go on with when lost slots do not return.
        engine: "rdd" runs on any classic Spark; "barrier" holds its slots and is far faster for
            short steps; "dataframe" also runs over Spark Connect. "auto" takes the fastest that the
            session allows. None means "rdd", or "dataframe" over Connect or with a `work_dir`,
            or "barrier" for a program that needs it, with `SyncBatchNorm` or `all_gather`.
            "local" collects the rows and runs the workers in this process, for a debugger.
        work_dir: A folder in which the dataframe engine keeps rows and state, and caches nothing.
        scheduler: A scheduler, a function `(optimizer, steps_per_epoch, epochs)` that makes one,
            or a list of these.
        transform: Applied to each batch of inputs, with `training=` if it has that parameter.
        pad: For each column of arrays that differ in length, the value to fill them up with.
        collate_fn: Turns a list of rows, each a dict of the `features` and `label` columns, into
            `(inputs, target)` or into the model's keyword arguments with the target as "labels".
        metrics: By name, functions like `loss` or objects with `update` and `compute`. They are
            computed on the validation rows.
        on_invalid: "error" or "skip", for rows with nulls, NaN, infinities or ragged arrays,
            and for rows on which `transform` or `collate_fn` raises.
        precision: None, "bf16" or "fp16".
        micro_batch_size: The most rows that a worker puts through the model at once.
        split_by_length: On a CPU, run a padded batch in a few passes over rows of similar length,
            if a check shows that this leaves the gradient as it is.
        early_stopping: A patience in validations, or an `EarlyStopping`.
        ema_decay: Keep a moving average of the weights, validate it, and leave it in the model.
        compile: Run the model through `torch.compile` on each worker.
        checkpoint_interval: Seconds between snapshots. None keeps their cost under 5% of the run.
        max_retries: Recoveries in a row without reaching a new snapshot.
        timeout: Seconds without progress after which a worker or the input counts as hung. None
            means 1800, but sets no limit on an input whose progress cannot be seen.
        slot_timeout: Seconds to wait for executors that are starting or were lost.
        allow_unencrypted: Run the barrier engine although Spark's encryption is on.
        shard_optimizer: On the barrier engine; None shards unless the model is too small to gain.
        shard_model: Each worker holds only its share of the weights and gradients too, and
            gathers one block at a time. It needs the barrier engine.
        cpus_per_worker: The cores of a task that trains, whatever the session gives to others.
        gpus_per_worker: Likewise its GPU, or a fraction of one.
        device: "cpu" or "cuda". None means the GPU that Spark assigned to the task, if any.
            With "cuda", `num_workers` is by default the number of GPUs.
        backend: On the barrier engine, "gloo" or "nccl". None takes NCCL if each worker has a GPU
            of its own, and otherwise shared memory within a host and gloo between hosts.
        compression: Of what the workers exchange: "bf16", or under BMUF "int8".

    Example:
        Two workers find the line y = 3x + 1.

        >>> df = spark.range(64).selectExpr("id / 32 - 1 as x", "3 * (id / 32 - 1) + 1 as y")
        >>> model = nn.Linear(1, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        >>> trainer = Trainer(model, F.mse_loss, optimizer, features="x", label="y",
        ...                   batch_size=16, num_workers=2, engine="barrier", progress=False)
        >>> result = trainer.fit(df, epochs=10)
        >>> round(model.weight.item(), 2), round(model.bias.item(), 2), len(result.history)
        (3.0, 1.0, 10)
    """

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module],
        loss: Measure | None,
        optimizer: Optimizer | Sequence[Optimizer] | Callable[[nn.Module], Any],
        *,
        features: Features = "features",
        label: Columns | None = "label",
        weight: str | None = None,
        batch_size: int = 256,
        num_workers: int | None = None,
        min_workers: int | None = None,
        engine: str | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        scheduler: Any = None,
        scheduler_interval: str = "step",
        preconditioner: KFAC | Callable[[nn.Module], KFAC] | None = None,
        transform: Callable[..., Any] | None = None,
        pad: Mapping[str, float] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        on_invalid: str = "error",
        clip_grad_norm: float | None = None,
        clip_grad_value: float | None = None,
        precision: str | None = None,
        micro_batch_size: int | None = None,
        split_by_length: bool = True,
        early_stopping: int | EarlyStopping | None = None,
        ema_decay: float | None = None,
        compile: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_interval: float | None = None,
        keep_checkpoints: int = 3,
        max_retries: int = 3,
        timeout: float | None = None,
        slot_timeout: float = 120,
        allow_unencrypted: bool = False,
        shard_optimizer: bool | None = None,
        shard_model: bool = False,
        cpus_per_worker: int | None = None,
        gpus_per_worker: float | None = None,
        device: str | None = None,
        backend: str | None = None,
        compression: str | None = None,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
        seed: int = 0,
    ) -> None:
        if early_stopping is not None and not isinstance(early_stopping, EarlyStopping):
            early_stopping = EarlyStopping(early_stopping)
        given = locals()
        self._options = TrainerOptions(**{f.name: given[f.name] for f in fields(TrainerOptions)})
        require_choice("scheduler_interval", scheduler_interval, ("step", "epoch"))
        is_torchs = getattr(loss, "__module__", "").startswith("torch.nn.")
        is_keyword = isinstance(features, Mapping) and "labels" in features
        if is_torchs and not (label is not None or collate_fn or transform or is_keyword):
            raise ValueError("label must name a column; an autoencoder names its features again")
        self._ema = None if self._options.ema_decay is None else Ema(self._options.ema_decay)
        self._program = Program.of(
            model,
            loss,
            dict(metrics or {}),
            transform,
            precision,
            collate_fn,
            skips_invalid=on_invalid == "skip",
            needs_target=label is not None,
            may_pad=bool(pad) or collate_fn is not None or transform is not None,
        )
        if (build := self._program.build) is not None:
            _check_functions(optimizer, preconditioner, scheduler, checkpoint_dir)
        elif isinstance(model, nn.Module):
            optimizer = optimizer(model) if _is_function(optimizer) else optimizer
            preconditioner = preconditioner(model) if callable(preconditioner) else preconditioner
        self.model = model
        self.optimizer, self.preconditioner = cast(Any, optimizer), cast(Any, preconditioner)
        if build is None:
            self._options.check_for(self._objects())
        self._selection = Selection.of(features, label, weight, pad, collate_fn is not None)
        self._program.check()
        if weight is not None and any(map(is_metric_object, self._program.metrics.values())):
            raise ValueError("a metric object cannot weigh rows: with `weight`, pass a function")
        self._schedule: Callable[..., Schedules] = partial(Schedules, scheduler, scheduler_interval)
        if build is None:
            self._schedules = self._schedule(as_one(self.optimizer), self.preconditioner)
        self._callbacks = list(callbacks)
        if not all(isinstance(callback, Callback) for callback in self._callbacks):
            raise ValueError("callbacks must be instances of sparkopt.Callback")
        if progress:
            self._callbacks.insert(0, ProgressReport())
        self._position = Position()

    def fit(
        self,
        df: DataFrame,
        validation: DataFrame | None = None,
        epochs: int | None = None,
        *,
        max_steps: int | None = None,
        validate_every: int | None = None,
    ) -> FitResult:
        """Train for `epochs` or `max_steps` more, whichever ends first; by default, for one epoch.

        With `checkpoint_dir` they count the whole run, and not only this call. The `validation`
        rows are evaluated after each epoch, or else after every `validate_every` steps, and at the
        end. After an error the model and the optimizer hold the last snapshot.
        """
        length = Length.of(epochs, max_steps, validate_every)
        frames = {"training": df} | ({} if validation is None else {"validation": validation})
        startup = startup_for(self._options, self._program, self._selection, frames)

        with startup.scope() as stack:
            with (timings := Timings()).of("startup"):
                objects = startup.objects = self._objects_for(startup, stack, check_program)
                self._require_validation(objects, length, validation)
                store = self._checkpoints(df, stack)
                snapshots = Snapshots(store, startup.options, objects, self._schedules)
            fit = startup.open(stack, timings)
            position = snapshots.begin(self._position.for_next_fit(), fit, length)
            self._require_validation(objects, length, validation)  # for a scheduler just made
            loop = Loop(
                snapshots.options,
                fit,
                objects,
                self._schedules,
                snapshots,
                timings,
                position=position,
                length=length,
                startup=startup,
                read_objects=self._objects,
                callbacks=self._callbacks,
                selection=self._selection,
            )
            try:
                return loop.run()
            finally:
                self._position = loop.position
                self._schedules.leave_alone(loop.objects.own_options)

    def evaluate(self, df: DataFrame) -> dict[str, Any]:
        """Return the model's `loss`, `rows`, `accuracy` if it classifies, and each metric on `df`.

        It is a validation of the weights that the model holds now, and changes nothing.

        Example:
            >>> df = spark.range(4).selectExpr("array(id / 1) AS features", "id + 2.0 AS label")
            >>> model = nn.Linear(1, 1)
            >>> _ = nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            >>> Trainer(model, F.mse_loss, optimizer).evaluate(df)
            {'loss': 4.0, 'rows': 4}
        """
        startup = startup_for(self._options, self._program, self._selection, {"validation": df})
        with startup.scope() as stack:
            objects = startup.objects = self._objects_for(startup, stack, check_sharding)
            state = weights_to_evaluate(self._options, objects, df.sparkSession)
            fit = startup.open(stack, Timings())
            try:
                return evaluate(startup.options, fit, objects, startup.workers, state)
            except NeedsBarrier as need:
                startup.require_barrier(need)
            on_barrier = replace(startup.options, engine="barrier")
            return evaluate(on_barrier, fit, objects, startup.workers, state)

    def _objects_for(
        self, startup: Startup, stack: ExitStack, check: Callable[[UserObjects, bool], None]
    ) -> UserObjects:
        """Those from `build` are new each time, and a fit gets their state from its checkpoint."""
        if self._program.build is None:
            check(objects := self._objects(), self._options.shard_model)
            return objects
        makers = self.optimizer, self.preconditioner
        builder = pack_for_workers(Builder(self._program, *makers, self._options, current_flags()))
        if isinstance(found := startup.on_a_worker(partial(describe, builder), stack), ValueError):
            raise found
        objects, optimizer, preconditioner = found.objects(self._program)
        self._schedules, self._position = self._schedule(optimizer, preconditioner), Position()
        return objects

    def _objects(self) -> UserObjects:
        """Made again for each fit, since the user may freeze layers or add groups in between."""
        return user_objects(self._program, as_one(self.optimizer), self.preconditioner, self._ema)

    def _require_validation(
        self, objects: UserObjects, length: Length, validation: DataFrame | None
    ) -> None:
        stopping = self._options.early_stopping
        needs = {
            "validate_every": length.validate_every is not None,
            "NTASGD's trigger": objects.averager is not None,
            "ReduceLROnPlateau": self._schedules.needs_validation,
            "early stopping": stopping is not None and stopping.monitor.startswith("val_"),
        }
        for who, needed in needs.items():
            if needed and validation is None:
                raise ValueError(f"{who} needs validation data: pass fit(df, validation=...)")

    def _checkpoints(self, df: DataFrame, stack: ExitStack) -> Checkpoints:
        if self._options.checkpoint_dir is not None:
            return Checkpoints(
                self._options.checkpoint_dir, self._options.keep_checkpoints, df.sparkSession
            )
        return Checkpoints(stack.enter_context(tempfile.TemporaryDirectory(prefix="sparkopt-")), 1)


def _is_function(optimizer: Any) -> TypeGuard[Callable[[nn.Module], Any]]:
    return callable(optimizer) and not isinstance(optimizer, type)


def _check_functions(optimizer: Any, preconditioner: Any, scheduler: Any, folder: Any) -> None:
    """What goes with a model that the workers build."""
    schedulers = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    needs = {
        "the optimizer must be a function of the model": not _is_function(optimizer),
        "the preconditioner must be a function of the model": isinstance(preconditioner, KFAC),
        "a scheduler must be a function (optimizer, steps_per_epoch, epochs)": any(
            hasattr(item, "step") for item in schedulers
        ),
        "its result needs a checkpoint_dir to stay in": folder is None,
    }
    if need := next(filter(needs.get, needs), None):
        raise ValueError(f"the model is a function that the workers call, so {need}")
