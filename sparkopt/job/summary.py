"""What summary.json and the job's last line say about the weights that a fit kept."""

from __future__ import annotations

import math
from typing import Any

from sparkopt import FitResult, Trainer
from sparkopt.job.config import Config
from sparkopt.job.console import say
from sparkopt.optim import NTASGD
from sparkopt.optim.several import as_one, members_of
from sparkopt.reporting.callback import RunInfo
from sparkopt.tables.preparation.split import Examples


def summarize(
    trainer: Trainer, fit: RunInfo, result: FitResult, examples: Examples, config: Config
) -> dict[str, Any]:
    """The figures of the step whose weights are in the model, and of the epoch that it is in."""
    step = result.best_step or result.history[-1]["step"]
    record = next(record for record in result.history if record["step"] >= step)
    validation = next((own for own in result.validations if own["step"] == step), None)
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


def compare_with_iterate(trainer: Trainer, result: FitResult, examples: Examples) -> dict[str, Any]:
    """When NT-ASGD triggered, and the loss without its average. Leaves the iterate in the model."""
    members = members_of(as_one(trainer.optimizer))
    averager = next((member for member in members if isinstance(member, NTASGD)), None)
    if averager is None:
        return {}
    trigger = next((record["epoch"] for record in result.history if record["averaging"]), None)
    last = result.history[-1]
    earlier_steps = [0, *(record["step"] for record in result.history)][-2]
    validated_once = sum(own["step"] > earlier_steps for own in result.validations) == 1
    if trigger is None or (trigger == last["epoch"] and validated_once):
        say("NT-ASGD did not begin to average; it needs more epochs")
        return {"trigger_epoch": trigger, "last_iterate_val_loss": last["val_loss"]}

    averager.revert()
    loss = trainer.evaluate(examples.validation)["loss"]
    say(
        f"NT-ASGD triggered at epoch {trigger}. Validation loss of the average "
        f"{last['val_loss']:.4f}, of the last iterate {loss:.4f}"
    )
    return {"trigger_epoch": trigger, "last_iterate_val_loss": loss}


def closing_line(summary: dict[str, Any]) -> str:
    headlines = {"val_accuracy": "accuracy", "val_rmse": "RMSE", "val_perplexity": "perplexity"}
    figures = [f"{words} {summary[key]:.4f}" for key, words in headlines.items() if key in summary]
    return "Validation " + ", ".join([*figures, f"loss {summary['val_loss']:.4f}"])
