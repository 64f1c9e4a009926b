"""`sparkopt train`: read, prepare, fit, and write the output folder."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from pyspark.sql import SparkSession
from torch.optim import SGD

from sparkopt import FitResult, Trainer
from sparkopt.cluster.resources import context_of
from sparkopt.job import fashion_mnist, plan
from sparkopt.job.assembly import check_config, trackers, trainer_arguments
from sparkopt.job.config import Config, ModelConfig
from sparkopt.job.console import read_source, say
from sparkopt.job.models import Architecture, resolve_model
from sparkopt.job.output import TENSORBOARD, RunFolder, fresh_run_path
from sparkopt.job.saving import Saver
from sparkopt.job.session import spark_session
from sparkopt.job.stored import StoredModel
from sparkopt.optim import NTASGD
from sparkopt.tables import Table
from sparkopt.tables.preparation.fitting import prepare_table
from sparkopt.tables.preparation.split import Examples
from sparkopt.tables.preparation.table import TablePreparation
from sparkopt.tables.preparation.text import TextPreparation, prepare_text

_VALIDATION_ARGUMENTS = {
    *("model", "loss", "features", "label", "weight", "transform", "on_invalid"),
    *("batch_size", "micro_batch_size", "precision", "device", "num_workers"),
}


def train(config: Config, *, overwrite: bool = False) -> dict[str, Any]:
    """Run the job, and return what it wrote to summary.json."""
    check_config(config)
    config = replace(config, data=plan.data_options(config))
    run = RunFolder(config.output.path or fresh_run_path(config.data.path), overwrite=overwrite)
    with spark_session() as spark, ExitStack() as caches:
        started = time.monotonic()
        context = context_of(spark.range(0))
        stored, examples = _prepare(spark, config, caches)
        cluster = plan.Cluster.of(context, config)
        planned = plan.complete(config, examples.training_rows, cluster)
        architecture = stored.architecture
        planned = replace(planned, model=ModelConfig(architecture.name, architecture.options))
        say(*examples.notes, *plan.describe(config, planned, cluster))
        model = architecture.build(config.trainer.seed)

        def summarize(result: FitResult) -> dict[str, Any]:
            seconds = round(time.monotonic() - started, 1)
            return _summarize(result, examples, planned) | {
                "seconds": seconds,
                "config": asdict(planned),
            }

        target = stored.table.target if stored.table else None
        saver = Saver(run, stored, model, summarize)
        callbacks = [saver, *trackers(config.output, str(run.folder / TENSORBOARD))]
        arguments = trainer_arguments(planned, model, examples, target, callbacks)
        trainer = Trainer(**arguments)
        run.claim()
        with saver.salvaging(config.trainer.seed):
            epochs = planned.trainer.epochs or 1
            result = trainer.fit(examples.training, validation=examples.validation, epochs=epochs)
            summary = saver.summary
            if isinstance(trainer.optimizer, NTASGD):
                summary |= _compare_with_iterate(trainer.optimizer, result, examples, arguments)
                run.write_summary(summary)
    say(f"Saved to {run.folder}", _closing_line(summary))
    return summary


def _prepare(
    spark: SparkSession, config: Config, caches: ExitStack
) -> tuple[StoredModel, Examples]:
    """Read and prepare the rows. They stay usable until `caches` is closed."""
    data, seed, transform = config.data, config.trainer.seed, config.trainer.transform
    if data.task == "language" and data.path:
        text, examples = caches.enter_context(
            prepare_text(spark, data.path, data, config.text, seed=seed)
        )
        architecture = _architecture(config, text, examples)
        return StoredModel(architecture, text=text, transform=transform), examples

    if data.path is None:
        say("No data was named: training on the bundled cut of Fashion-MNIST")
        table = Table(fashion_mnist.sample(spark).persist(), notes=[], types={})
        caches.callback(table.frame.unpersist)
    else:
        table = read_source(spark, data.path, config.read)
    validation = None
    if data.validation:
        validation = read_source(spark, data.validation, config.read, table.types).frame
        validation = table.conventions.blank_numbers(validation)
    preparation, examples = caches.enter_context(
        prepare_table(table.frame, validation, data, seed=seed, has_transform=bool(transform))
    )
    types = {f.name: table.types[f.name] for f in preparation.features if f.name in table.types}
    stored = StoredModel(
        _architecture(config, preparation, examples),
        preparation,
        column_types=types,
        transform=transform,
        conventions=table.conventions,
    )
    return stored, examples


def _architecture(
    config: Config, preparation: TablePreparation | TextPreparation, examples: Examples
) -> Architecture:
    name = plan.model_name(config)
    options = plan.model_options(config, examples.training_rows, preparation.input_shape)
    _, options = resolve_model(name, options)
    return Architecture(name, options, preparation.input_shape, preparation.outputs)


def _summarize(result: FitResult, examples: Examples, config: Config) -> dict[str, Any]:
    """The figures of the epoch whose weights are in the model."""
    by_epoch = {record["epoch"]: record for record in result.history}
    record = by_epoch.get(result.best_epoch, result.history[-1])
    scores = {k: v for k, v in record.items() if k.startswith("val_") and k != "val_rows"}
    if "val_mse" in scores:
        scores["val_rmse"] = math.sqrt(scores["val_mse"])
    if config.data.task == "language" and config.trainer.loss is None:
        scores["val_perplexity"] = math.exp(scores["val_loss"])
    return {
        "rows": record["rows"] + record["val_rows"],
        "training_rows": record["rows"],
        "validation_rows": record["val_rows"],
        "unlabelled_rows": examples.unlabelled_rows,
        "skipped_rows": result.skipped_rows,
        "epoch": record["epoch"],
        "loss": record["loss"],
        **scores,
        "recoveries": result.recoveries,
        "decisions": examples.notes,
    }


def _compare_with_iterate(
    optimizer: NTASGD, result: FitResult, examples: Examples, arguments: dict[str, Any]
) -> dict[str, Any]:
    """When NT-ASGD triggered, and the loss without its average. Leaves the iterate in the model."""
    trigger = next((record["epoch"] for record in result.history if record["averaging"]), None)
    last = result.history[-1]
    if trigger in (None, last["epoch"]):
        say("NT-ASGD did not begin to average; it needs more epochs")
        return {"trigger_epoch": trigger, "last_iterate_val_loss": last["val_loss"]}

    # A fit at rate zero validates exactly as the real one did. One row leaves batch norm alone.
    optimizer.revert()
    frozen = {
        "optimizer": SGD(arguments["model"].parameters(), lr=0.0),
        "progress": False,
        **{key: value for key, value in arguments.items() if key in _VALIDATION_ARGUMENTS},
    }
    rows = examples.validation.limit(result.skipped_rows + 1)
    loss = Trainer(**frozen).fit(rows, validation=examples.validation).history[0]["val_loss"]
    say(
        f"NT-ASGD triggered at epoch {trigger}. Validation loss of the average "
        f"{last['val_loss']:.4f}, of the last iterate {loss:.4f}"
    )
    return {"trigger_epoch": trigger, "last_iterate_val_loss": loss}


def _closing_line(summary: dict[str, Any]) -> str:
    headlines = {"val_accuracy": "accuracy", "val_rmse": "RMSE", "val_perplexity": "perplexity"}
    figures = [f"{words} {summary[key]:.4f}" for key, words in headlines.items() if key in summary]
    return "Validation " + ", ".join([*figures, f"loss {summary['val_loss']:.4f}"])
