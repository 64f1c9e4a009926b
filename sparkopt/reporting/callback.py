"""The hooks through which a run is watched. They all run on the driver."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from sparkopt.reporting.result import FitResult


@dataclass(frozen=True)
class RunInfo:
    """What `Callback.on_fit_start` is told about a run.

    Attributes:
        model: The caller's model. It holds the trained weights from `on_fit_end` on.
        parameters: The options of the trainer and the optimizer, as plain values.
        input_shapes: The shape and the dtype of one row, for each keyword that the model takes.
            The key of a single input is None.
        rows: The number of training rows.
        epochs: The number of epochs that `fit` was asked for.
        steps_per_epoch: The number of steps in an epoch.
        history: The epochs that a resumed run already has.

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

    model: nn.Module
    parameters: dict[str, Any]
    input_shapes: dict[str | None, tuple[tuple[int, ...], str]]
    rows: int
    epochs: int
    steps_per_epoch: int
    history: list[dict[str, Any]]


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
        """The data is checked, and training is about to start."""

    def on_progress(self, progress: Progress) -> None:
        """Some steps are done: a block, or about half a second's worth."""

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        """`record` is the epoch's entry in the history. An epoch that is redone comes once.

        The model holds the weights that were just validated.
        """

    def on_fit_end(self, result: FitResult) -> None:
        """The model holds its final weights."""

    def on_fit_error(self, error: BaseException) -> None:
        """The run ends with this exception, some time after `on_fit_start`."""
