"""`sparkopt train`: read, prepare, fit, and write the output folder."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

from pyspark.sql import SparkSession
from torch import nn

from sparkopt import Callback, FitResult, Trainer
from sparkopt.checkpoint.store import Checkpoints
from sparkopt.checkpoint.weights import checkpoint_weights
from sparkopt.errors import SparkOptError
from sparkopt.job import fashion_mnist, plan, trainer_setup
from sparkopt.job.config import FIT_KEYS, Config, NamedConfig
from sparkopt.job.console import read_source, say
from sparkopt.job.models import Architecture, resolve_model
from sparkopt.job.output import RunFolder, fresh_run_path
from sparkopt.job.session import fail_on_stall, session_for, spark_session
from sparkopt.job.stored import StoredModel
from sparkopt.optim import NTASGD
from sparkopt.optim.several import as_one, members_of
from sparkopt.reporting import MLflowCallback, RunInfo, TensorBoardCallback
from sparkopt.spark.sessions import cached, is_connect, require_spark_ml, session_of
from sparkopt.storage.model_folders import DESCRIPTION
from sparkopt.storage.uris import local_path
from sparkopt.tables import Table
from sparkopt.tables.preparation.fitting import prepare_table
from sparkopt.tables.preparation.split import Examples
from sparkopt.tables.preparation.table import TablePreparation
from sparkopt.tables.preparation.text import TextPreparation, prepare_text
from sparkopt.training.startup import engine_over_connect

logger = logging.getLogger("sparkopt")

_NOT_UPLOADED = "it was not uploaded to MLflow, for the reason in the warning above"
_Summarize = Callable[[RunInfo, FitResult], dict[str, Any]]


def train(config: Config, *, overwrite: bool = False) -> dict[str, Any]:
    """Run the job, and return what it wrote to summary.json."""
    trainer_setup.check_config(config)
    config = replace(config, data=plan.data_options(config))
    output = config.output.path or fresh_run_path(config.data.path)
    with session_for(output), ExitStack() as held:
        run = RunFolder(output, overwrite=overwrite)
        spark = held.enter_context(spark_session())
        started = time.monotonic()
        if is_connect(session_of(spark.range(0))):
            engine_over_connect(config.trainer.engine, config.trainer.shard_model)
            require_spark_ml(spark)
        else:
            _warn_of_driver_disk(spark, run.folder.uri, config.trainer.checkpoint_dir)
        with fail_on_stall(spark, "read and prepare the data", config.trainer.timeout):
            stored, examples = _prepare(spark, config, held)
        stored.check_size()
        cluster = plan.Cluster.of(spark, config)
        planned = plan.complete(config, examples.training_rows, cluster)
        architecture = stored.architecture
        planned = replace(planned, model=NamedConfig(architecture.name, architecture.options))
        say(*examples.notes, *plan.describe(config, planned, cluster))
        for key in stored.options_to_hide():
            say(f"model.{key} counts as a secret and is not stored: `predict` will ask for it")
        stored = replace(stored, build_on_workers=(on_workers := config.trainer.build_on_workers))
        model = architecture.builder() if on_workers else architecture.build(config.trainer.seed)

        def finish(fit: RunInfo, result: FitResult) -> dict[str, Any]:
            figures = _summarize(trainer, fit, result, examples, planned)
            seconds = round(time.monotonic() - started, 1)
            return figures | {"seconds": seconds, "config": asdict(planned)}

        saver = _Saver(run, stored, finish, config.trainer.checkpoint_dir)
        # TensorBoard's callback goes first, since its events are saved too.
        curves = [TensorBoardCallback(run.log_dir)] if config.output.tensorboard else []
        uploads = [MLflowCallback(config.output.mlflow_experiment)] if config.output.mlflow else []
        callbacks = [*curves, saver, *uploads]
        trainer = trainer_setup.make_trainer(planned, model, examples, stored, callbacks)
        run.claim()
        with saver.saving_on_failure(config.trainer.seed):
            length = {key: getattr(planned.trainer, key) for key in FIT_KEYS}
            result = trainer.fit(examples.training, examples.validation, **length)
            summary = saver.summary
            if comparison := _compare_iterate(trainer, result, examples):
                summary |= comparison
                run.write_summary(summary)
            if uploads and uploads[0].model_uri is None and not on_workers:
                raise SparkOptError(_NOT_UPLOADED)  # it only warns, and nobody may see that
    say(f"Saved to {run.folder}", _closing_line(summary))
    return summary


def _warn_of_driver_disk(spark: SparkSession, *uris: str | None) -> None:
    if spark.sparkContext.getConf().get("spark.submit.deployMode") != "cluster":
        return
    for uri in uris:
        if uri and not uri.startswith("dbfs:") and local_path(uri):
            logger.warning(
                "%s is a path on the driver's machine. In cluster mode it is lost with the driver "
                "unless shared storage is mounted there; name a URI such as hdfs:///runs/first.",
                uri,
            )


def _prepare(
    spark: SparkSession, config: Config, caches: ExitStack
) -> tuple[StoredModel, Examples]:
    """Read and prepare the rows. They stay usable until `caches` is closed."""
    data, seed, transform = config.data, config.trainer.seed, config.trainer.transform
    may_cache = config.trainer.work_dir is None
    if data.task == "language" and data.path:
        text, examples = caches.enter_context(
            prepare_text(spark, data.path, data, config.text, seed=seed, may_cache=may_cache)
        )
        architecture = _architecture(config, text, examples)
        return StoredModel(architecture, text=text, transform=transform), examples

    if data.path is None:
        say("No data was named: training on the bundled cut of Fashion-MNIST")
        sample = caches.enter_context(cached(fashion_mnist.sample(spark), may_cache))
        table = Table(sample, notes=[], types={})
    else:
        table = read_source(spark, data.path, config.read)
    validation = None
    if data.validation:
        validation = read_source(spark, data.validation, config.read, table.types).frame
        validation = table.conventions.null_missing_codes(validation)
    preparation, examples = caches.enter_context(
        prepare_table(
            table.frame,
            validation,
            data,
            seed=seed,
            has_transform=bool(transform),
            may_cache=may_cache,
        )
    )
    types = {f.name: table.types[f.name] for f in preparation.features if f.name in table.types}
    pad = trainer_setup.padding(config, examples)
    stored = StoredModel(
        _architecture(config, preparation, examples),
        preparation,
        column_types=types,
        transform=transform,
        conventions=table.conventions,
        pad={name: value for name, value in pad.items() if name in examples.features},
        collate_fn=config.trainer.collate_fn,
        inputs=tuple(examples.features) if config.trainer.collate_fn else (),
    )
    return stored, examples


def _architecture(
    config: Config, preparation: TablePreparation | TextPreparation, examples: Examples
) -> Architecture:
    name = plan.model_name(config)
    options = plan.model_options(config, examples.training_rows, preparation.input_shape)
    _, options = resolve_model(name, options)
    return Architecture(name, options, preparation.input_shape, preparation.outputs)


class _Saver(Callback):
    """Writes the finished model. It runs after TensorBoard's callback and before MLflow's."""

    def __init__(
        self, run: RunFolder, stored: StoredModel, summarize: _Summarize, checkpoints: str | None
    ) -> None:
        self._checkpoints = checkpoints or ""
        self._run, self._stored, self._summarize = run, stored, summarize
        self._started: RunInfo | None = None
        self.summary: dict[str, Any] = {}

    def on_fit_start(self, run: RunInfo) -> None:
        self._started = run

    def on_fit_end(self, result: FitResult) -> None:
        assert self._started is not None
        self.summary = self._summarize(self._started, result)
        model: Any = self._started.model
        if model is None:
            model = checkpoint_weights(Checkpoints(self._checkpoints, keep=1))
        self._run.write(self._stored.files(model), result, self.summary)

    @contextmanager
    def saving_on_failure(self, seed: int) -> Iterator[None]:
        """If the fit in this block fails or is interrupted, keep what it had reached."""
        try:
            yield
        except BaseException as error:
            if self._run.is_saved and isinstance(error, Exception):
                raise SparkOptError(
                    f"the model is saved in {self._run.folder}, but what follows training failed "
                    f"with {type(error).__name__}: {error}"
                ) from error
            if self._started and self._started.model is not None and not self._run.is_saved:
                self._save_unfinished(self._started.model, seed)
            raise

    def _save_unfinished(self, model: nn.Module, seed: int) -> None:
        """After an error, `fit` leaves its last snapshot in the model. Skip an untrained one."""
        files = self._stored.files(model)
        untrained = self._stored.files(self._stored.architecture.build(seed))
        if files[DESCRIPTION] == untrained[DESCRIPTION]:  # which has the weights' checksum
            return
        try:
            logger.warning("Saved the last snapshot to %s", self._run.write_unfinished(files))
        except OSError as error:  # it must not hide why the fit ended
            logger.warning("The last snapshot could not be saved: %s", error)


def _summarize(
    trainer: Trainer, fit: RunInfo, result: FitResult, examples: Examples, config: Config
) -> dict[str, Any]:
    """The figures for summary.json: those of the step whose weights were kept, and its epoch."""
    step = result.best_step or result.history[-1]["step"]
    record = next(record for record in result.history if record["step"] >= step)
    validation = next((entry for entry in result.validations if entry["step"] == step), None)
    if validation is None:  # early stopping on the training loss chose a step between two
        validation = {f"val_{k}": v for k, v in trainer.evaluate(examples.validation).items()}
    scores = {k: v for k, v in validation.items() if k.startswith("val_") and k != "val_rows"}
    if "val_mse" in scores:
        scores["val_rmse"] = math.sqrt(scores["val_mse"])
    if config.data.task == "language" and config.trainer.loss is None:
        scores["val_perplexity"] = math.exp(scores["val_loss"])
    # An epoch that was cut short has not seen every row.
    rows = fit.rows if record["step"] % fit.steps_per_epoch else record["rows"]
    return {
        "rows": rows + validation["val_rows"],
        "training_rows": rows,
        "validation_rows": validation["val_rows"],
        "unlabelled_rows": examples.unlabelled_rows,
        "skipped_rows": result.skipped_rows,
        "epoch": record["epoch"],
        "step": step,
        "loss": record["loss"],
        **scores,
        "recoveries": result.recoveries,
        "decisions": examples.notes,
    }


def _compare_iterate(trainer: Trainer, result: FitResult, examples: Examples) -> dict[str, Any]:
    """Report when NT-ASGD began to average, and the loss without it. This undoes the average."""
    if "averaging" not in result.history[-1]:
        return {}
    trigger = next((record["epoch"] for record in result.history if record["averaging"]), None)
    last = result.history[-1]
    earlier_steps = [0, *(record["step"] for record in result.history)][-2]
    validated_once = sum(entry["step"] > earlier_steps for entry in result.validations) == 1
    if trigger is None or (trigger == last["epoch"] and validated_once):
        say("NT-ASGD did not begin to average; it needs more epochs")
        return {"trigger_epoch": trigger, "last_iterate_val_loss": last["val_loss"]}

    if not isinstance(trainer.model, nn.Module):  # only the average is within the driver's reach
        say(f"NT-ASGD triggered at epoch {trigger}")
        return {"trigger_epoch": trigger}
    members = members_of(as_one(trainer.optimizer))
    next(member for member in members if isinstance(member, NTASGD)).revert()
    loss = trainer.evaluate(examples.validation)["loss"]
    say(
        f"NT-ASGD triggered at epoch {trigger}. Validation loss of the average "
        f"{last['val_loss']:.4f}, of the last iterate {loss:.4f}"
    )
    return {"trigger_epoch": trigger, "last_iterate_val_loss": loss}


def _closing_line(summary: dict[str, Any]) -> str:
    headlines = {"val_accuracy": "accuracy", "val_rmse": "RMSE", "val_perplexity": "perplexity"}
    figures = [f"{words} {summary[key]:.4f}" for key, words in headlines.items() if key in summary]
    return "Validation " + ", ".join([*figures, f"loss {summary['val_loss']:.4f}"])
