"""A run's curves as TensorBoard events."""

import os
import threading
from typing import Any

from sparkopt.reporting.callback import Callback, Progress, RunInfo
from sparkopt.reporting.result import FitResult
from sparkopt.reporting.trackers import epoch_figures, require_extra


class _Fit(threading.local):
    """Per thread, since a CrossValidator runs several fits at once."""

    writer: Any = None
    steps_per_epoch = 0
    first_step = 0
    last_step = 0


class TensorBoardCallback(Callback):
    """Writes a run's curves into `log_dir` as TensorBoard events.

    Each figure of the history becomes `epoch/<name>`, and the loss, the rate and the speed within
    an epoch become `step/<name>`. All curves are drawn against the step. A resumed run, or another
    fit with the same callback, continues them.

    Example:
        >>> from pathlib import Path
        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> trainer = Trainer(model, F.mse_loss, sgd, callbacks=[TensorBoardCallback("curves")])
        >>> result = trainer.fit(df)
        >>> [file.name for file in Path("curves").iterdir()]
        ['events.out.tfevents...']
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        require_extra("tensorboard", type(self).__name__)
        if not isinstance(log_dir, str | os.PathLike) or not os.fspath(log_dir):
            raise ValueError(f"log_dir must be a path, not {log_dir!r}")
        self.log_dir = os.path.expanduser(log_dir)  # noqa: PTH111 (Path would mangle a URI)
        self._fit = _Fit()

    def on_fit_start(self, run: RunInfo) -> None:
        from torch.utils.tensorboard import SummaryWriter

        fit = self._fit
        fit.steps_per_epoch = run.steps_per_epoch
        if not run.history:
            fit.first_step = fit.last_step
        next_step = fit.first_step + len(run.history) * run.steps_per_epoch + 1
        # Purging hides what a killed run wrote after its last checkpoint.
        fit.writer = SummaryWriter(self.log_dir, purge_step=next_step if run.history else None)
        rows = [f"| {name} | {value} |" for name, value in sorted(run.parameters.items())]
        table = "\n".join(["| parameter | value |", "| --- | --- |", *rows])
        fit.writer.add_text("parameters", table, next_step)

    def on_progress(self, progress: Progress) -> None:
        names = ("loss", "lr", "rows_per_second")
        self._write("step", {name: getattr(progress, name) for name in names}, progress.step)

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        self._write("epoch", epoch_figures(record), record["epoch"] * self._fit.steps_per_epoch)
        self._fit.writer.flush()

    def on_fit_end(self, result: FitResult) -> None:
        self._fit.writer.close()

    def on_fit_error(self, error: BaseException) -> None:
        self._fit.writer.close()

    def _write(self, section: str, figures: dict[str, float], step: int) -> None:
        fit = self._fit
        fit.last_step = fit.first_step + step
        for name, value in figures.items():
            fit.writer.add_scalar(f"{section}/{name}", value, fit.last_step)
