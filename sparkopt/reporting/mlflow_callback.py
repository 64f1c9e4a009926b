"""A run's parameters, metrics and model in MLflow."""

import logging
import os
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sparkopt.reporting.callback import Callback, RunInfo
from sparkopt.reporting.result import FitResult
from sparkopt.reporting.trackers import epoch_metrics, metrics_of, require_extra, unlogged_metrics

if TYPE_CHECKING:
    from sparkopt.reporting.mlflow_run import MLflowRun

logger = logging.getLogger("sparkopt")

_MODELS = ("model", "pyfunc")


class _FitState(threading.local):
    """Per thread, since a CrossValidator runs several fits at once."""

    run: "MLflowRun"
    info: RunInfo
    last_epoch: dict[str, Any]


class MLflowCallback(Callback):
    """Logs into the open MLflow run and leaves it open, or else starts and ends a new run.

    A server that fails or hangs never ends the fit. What it has missed is sent when it is back, and
    a warning at the end lists what was not.

    Args:
        experiment: The experiment for a new run, which is created if it is missing. None means
            MLflow's current one.
        run_name: The name of a new run.
        tracking_uri: None means MLflow's current one.
        nested: Make a child of the open run for each fit, instead of logging into it.
        log_model: Whether to log the trained module in MLflow's PyTorch flavor, and beside it a
            pyfunc model that scores raw rows. "model" or "pyfunc" logs only that one.
        input_example: A batch as the module takes it: an array, a tensor or a dict of them. The
            signature needs it only if a `transform` changes the shape or the dtype.
        example_rows: A pandas DataFrame of a few raw rows, for the pyfunc model's signature.
        pip_requirements: What the model needs besides torch and cloudpickle.
        code_paths: Your own modules and packages that the model imports, to be logged with it.

    Attributes:
        run_id: The run of the latest fit, or None if the server never made one.
        model_uri: Its model, for `mlflow.pytorch.load_model` or `mlflow.register_model`.
        pyfunc_uri: Its model with `transform`, `pad` and `collate_fn`, for
            `mlflow.pyfunc.load_model`. Either URI is None if that model was not logged.

    Example:
        >>> import mlflow
        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> tracking = MLflowCallback(log_model=False)
        >>> trainer = Trainer(model, F.mse_loss, sgd, callbacks=[tracking])
        >>> result = trainer.fit(df)
        >>> run = mlflow.get_run(tracking.run_id)
        >>> run.info.status, run.data.params["lr"], run.data.metrics["loss"] > 0
        ('FINISHED', '0.1', True)
    """

    def __init__(
        self,
        experiment: str | None = None,
        run_name: str | None = None,
        *,
        tracking_uri: str | None = None,
        nested: bool = False,
        log_model: bool | Literal["model", "pyfunc"] = True,
        input_example: Any = None,
        example_rows: Any = None,
        pip_requirements: Sequence[str] = (),
        code_paths: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        require_extra("mlflow", type(self).__name__)
        if experiment is not None and not (isinstance(experiment, str) and experiment.strip()):
            raise ValueError(f"experiment must be a name, not {experiment!r}")
        if isinstance(pip_requirements, str):
            raise ValueError(f"pip_requirements must be a list, not {pip_requirements!r}")
        if isinstance(log_model, str) and log_model not in _MODELS:
            raise ValueError(f"log_model must be True, False or in {_MODELS}, not {log_model!r}")
        if example_rows is not None:
            _check_rows(example_rows)
        self.example_rows, self.code_paths = example_rows, _checked_code_paths(code_paths)
        self.experiment, self.run_name, self.tracking_uri = experiment, run_name, tracking_uri
        self.nested, self.log_model = nested, log_model
        self.input_example, self.pip_requirements = input_example, list(pip_requirements)
        self.run_id: str | None = None
        self.model_uri: str | None = None
        self.pyfunc_uri: str | None = None
        self._fit = _FitState()

    def check(self) -> None:
        """Make the experiment if need be, or raise a `SparkOptError` that says why it is unusable.

        A fit does this before its first step. Call it to find out before the rows are read. A
        server that is down only gets a warning.
        """
        self._new_run().check()

    def on_fit_start(self, run: RunInfo) -> None:
        if run.model is None:
            self._check_without_model()
        elif self.example_rows is not None and run.program is not None:
            from sparkopt.reporting.mlflow_model import check_example

            check_example(run, self.example_rows)
        fit = self._fit
        fit.run, fit.info, fit.last_epoch = self._new_run(), run, {}
        fit.run.start(run.parameters | {"rows": run.rows, "steps_per_epoch": run.steps_per_epoch})
        self._update_attributes(fit.run)
        for record in run.history:
            self.on_epoch_end(record)
        self.on_steps(run.validations)

    def on_steps(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            self._fit.run.log_step(metrics_of(record), record["step"])

    def on_validation(self, record: dict[str, Any]) -> None:
        self.on_steps([record])

    def on_epoch_end(self, record: dict[str, Any]) -> None:
        self._fit.last_epoch = record
        self._fit.run.log_epoch(epoch_metrics(record), record["epoch"])

    def on_fit_end(self, result: FitResult) -> None:
        fit = self._fit
        before_resuming = [record for record in result.steps if record["step"] <= fit.info.step]
        self.on_steps(before_resuming)
        totals = {f"seconds_{name}": seconds for name, seconds in result.timings.items()}
        totals |= {"skipped_rows": result.skipped_rows, "recoveries": result.recoveries}
        best = {"best_epoch": result.best_epoch, "best_step": result.best_step}
        totals |= {name: value for name, value in best.items() if value is not None}
        totals |= unlogged_metrics(result.history, fit.last_epoch)
        fit.run.log_totals(totals, len(result.history))
        if self.log_model and fit.info.model is not None:
            self._log_models()
        fit.run.end("FINISHED")
        self._update_attributes(fit.run)

    def on_fit_error(self, error: BaseException) -> None:
        self._fit.run.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        self._update_attributes(self._fit.run)

    def _check_without_model(self) -> None:
        cause = "MLflow gets no model, since the workers build it"
        has_example = self.input_example is not None or self.example_rows is not None
        if self.log_model in _MODELS or (self.log_model and has_example):
            raise ValueError(
                f"{cause}: pass log_model=False, and log what `sparkopt export` writes"
            )
        if self.log_model:
            logger.warning("%s; log what `sparkopt export` writes, if you need it there.", cause)

    def _new_run(self) -> "MLflowRun":
        from sparkopt.reporting.mlflow_run import MLflowRun

        return MLflowRun(self.tracking_uri, self.experiment, self.run_name, self.nested)

    def _update_attributes(self, run: "MLflowRun") -> None:
        self.run_id = run.run_id or None
        self.model_uri, self.pyfunc_uri = map(run.model_uris.get, _MODELS)

    def _log_models(self) -> None:
        from sparkopt.reporting.mlflow_model import Dependencies, save_model, save_pyfunc

        fit, needs = self._fit, Dependencies(self.pip_requirements, self.code_paths)
        if self.log_model != "pyfunc":
            fit.run.log_model("model", partial(save_model, fit.info, self.input_example, needs))
        if self.log_model != "model" and fit.info.program is not None:
            fit.run.log_model("pyfunc", partial(save_pyfunc, fit.info, self.example_rows, needs))


def _check_rows(rows: Any) -> None:
    import pandas as pd

    if not isinstance(rows, pd.DataFrame) or rows.empty:
        raise ValueError(
            "example_rows must be a pandas DataFrame with some rows, such as df.limit(5).toPandas()"
        )


def _checked_code_paths(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Checked now, since MLflow would find a typo only when the training is done."""
    if isinstance(paths, str | os.PathLike):
        raise ValueError(f"code_paths must be a list, not {paths!r}")
    for path in paths:
        if not Path(path).exists():
            raise ValueError(f"code_paths names {os.fspath(path)!r}, which does not exist")
    return [str(Path(path).absolute()) for path in paths]
