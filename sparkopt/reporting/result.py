"""What `fit` returns."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sparkopt.optim.checks import require_choice

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass
class FitResult:
    """What `Trainer.fit` returns: the figures of each epoch, and what happened on the way.

    Attributes:
        history: A dict for each epoch, with its loss, its rate and any validation figures.
        timings: The wall-clock seconds of startup, data, compute, exchange, scheduling, validation
            and checkpoints.
        skipped_rows: How many invalid rows `on_invalid="skip"` left out.
        recoveries: How many times the run recovered from lost workers.
        best_epoch: Under early stopping, the epoch whose weights the model holds.
        workers: The number of workers at the end.
        steps: A dict for each step: `step`, `loss`, `lr`, and `grad_norm` under `clip_grad_norm`.
        validations: A dict for each validation: `step` and the `val_` figures.
        best_step: Under early stopping, the step whose weights the model holds.

    Example:
        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> result = Trainer(model, F.mse_loss, sgd).fit(df, epochs=2)
        >>> result.table()[["step", "rows", "lr"]]
               step  rows   lr
        epoch
        1         1     8  0.1
        2         2     8  0.1
    """

    history: list[dict[str, Any]]
    timings: dict[str, float] = field(default_factory=dict)
    skipped_rows: int = 0
    recoveries: int = 0
    best_epoch: int | None = None
    workers: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list, repr=False)
    validations: list[dict[str, Any]] = field(default_factory=list, repr=False)
    best_step: int | None = None

    def table(self, of: str = "history") -> "pd.DataFrame":
        """Return "history" as a pandas table by epoch, or "validations" or "steps" by step."""
        import pandas as pd

        require_choice("of", of, ("history", "validations", "steps"))
        index, records = "epoch" if of == "history" else "step", getattr(self, of)
        return pd.DataFrame(records, columns=None if records else [index]).set_index(index)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the losses, each metric, the rate and the timings, and save to `path` if given."""
        from sparkopt.reporting.plots import plot_result

        figure = plot_result(self)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure
