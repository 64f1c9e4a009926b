"""The hooks through which a run is watched. They all run on the driver."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from sparkopt.reporting.result import FitResult

if TYPE_CHECKING:
    from sparkopt.data.selection import Selection
    from sparkopt.model.program import Program


@dataclass(frozen=True)
class RunInfo:
    """What `Callback.on_fit_start` is told about a run.

    Attributes:
        model: The caller's model. `Callback` says in which hooks it is current. It is None if the
            workers build the model.
        parameters: The options of the trainer and the optimizer, as plain values.
        input_shapes: The shape and the dtype of one row, for each keyword that the model takes.
            The key of a single input is None.
        rows: The number of training rows.
        epochs: The number of epochs that the fit takes, counting one that `max_steps` cuts short.
        steps_per_epoch: The number of steps in an epoch.
        history: The epochs that a resumed run already has.
        validations: The validations that it already has.
        step: The number of the last step taken, by earlier fits or before the run was resumed.
        total_steps: The steps that the whole fit takes, unless it is stopped.

    Example:
        >>> from sparkopt import Callback, Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> class Announce(Callback):
        ...     def on_fit_start(self, run: RunInfo):
        ...         print(f"{run.rows} rows in {run.steps_per_epoch} steps")
        >>> trainer = Trainer(model, F.mse_loss, sgd, batch_size=5, callbacks=[Announce()])
        >>> result = trainer.fit(df)
        8 rows in 2 steps
    """

    model: nn.Module | None
    parameters: dict[str, Any]
    input_shapes: dict[str | None, tuple[tuple[int, ...], str]]
    rows: int
    epochs: int
    steps_per_epoch: int
    history: list[dict[str, Any]]
    validations: list[dict[str, Any]] = field(default_factory=list)
    step: int = 0
    total_steps: int = 0
    # How rows become the model's inputs, for the package's own callbacks.
    program: "Program | None" = field(default=None, repr=False)
    selection: "Selection | None" = field(default=None, repr=False)
    stopped: bool = field(default=False, init=False)

    def stop(self) -> None:
        """End the run at the next step or block boundary, as if that had been its last step."""
        object.__setattr__(self, "stopped", True)


@dataclass(frozen=True)
class Progress:
    """What `Callback.on_progress` is told about how far a run has come.

    Attributes:
        epoch: The current epoch, counted from 1.
        step: The steps done in this fit, including those before it was resumed.
        total_steps: The steps that the whole fit takes.
        loss: The mean loss so far in this epoch.
        lr: The learning rate of the first parameter group.
        rows_per_second: The speed of training, over all workers.
        seconds_left: An estimate of the time until the last step.

    Example:
        >>> from sparkopt import Callback, Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> class Report(Callback):
        ...     def on_progress(self, progress: Progress):
        ...         print(f"step {progress.step} of {progress.total_steps}")
        >>> trainer = Trainer(model, F.mse_loss, sgd, callbacks=[Report()])
        >>> result = trainer.fit(df)
        step 1 of 1
    """

    epoch: int
    step: int
    total_steps: int
    loss: float
    lr: float
    rows_per_second: float
    seconds_left: float


class Callback:
    """Watches a run from the driver. Override any of the methods; an exception in one ends the run.

    The model is current in `on_fit_start`, `on_validation` and `on_epoch_end`, and what they change
    in it holds from the next step: values, `requires_grad`, a submodule's mode, plain attributes.
    The workers then start again. They cannot add or replace parameters, nor change averaged
    weights. A checkpoint has no modes or attributes, so a resumed run sets them in `on_fit_start`.

    Example:
        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> class Report(Callback):
        ...     def on_epoch_end(self, record):
        ...         print(f"epoch {record['epoch']} saw {record['rows']} rows")
        >>> trainer = Trainer(model, F.mse_loss, sgd, callbacks=[Report()])
        >>> result = trainer.fit(df, epochs=2)
        epoch 1 saw 8 rows
        epoch 2 saw 8 rows
    """

    def on_fit_start(self, run: RunInfo) -> None:
        """The data is checked, and training is about to start.

        In a resumed run the model holds the checkpoint's weights, and `run.step` is not zero.
        """

    def on_progress(self, progress: Progress) -> None:
        """Some steps are done: a block, or about a second's worth.

        The weights are on the workers, so neither read nor change the model here or in `on_steps`.
        """

    def on_steps(self, records: list[dict[str, Any]]) -> None:
        """The new entries of `FitResult.steps`. A step that a recovery repeats is reported once."""

    def on_validation(self, record: dict[str, Any]) -> None:
        """`record` is an entry of `FitResult.validations`. The model holds its weights."""

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        """`record` is the epoch's entry in the history. A repeated epoch is reported once.

        The model holds the current weights, or their average if that is what is validated.
        """

    def on_fit_end(self, result: FitResult) -> None:
        """The model holds its final weights."""

    def on_fit_error(self, error: BaseException) -> None:
        """The run ends with this exception, some time after `on_fit_start`."""
