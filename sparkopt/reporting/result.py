"""What `fit` returns."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass
class FitResult:
    history: list[dict[str, Any]]
    # Wall-clock seconds: startup, data, compute, exchange, scheduling, validation, checkpoints.
    timings: dict[str, float] = field(default_factory=dict)
    skipped_rows: int = 0
    recoveries: int = 0
    best_epoch: int | None = None  # under early stopping
    workers: int = 0  # at the end

    def table(self) -> "pd.DataFrame":
        """The history, indexed by epoch."""
        import pandas as pd

        return pd.DataFrame(self.history).set_index("epoch")

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """The losses, each metric, the rate, and where the time went. Saved if given a path."""
        from sparkopt.reporting.plots import plot_result

        figure = plot_result(self.history, self.timings)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure
