"""Checks a config, and builds from it the optimizer, schedulers and callbacks for `Trainer`."""

import importlib.util
import inspect
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import sparkopt
from sparkopt import Callback, reporting
from sparkopt.job import plan
from sparkopt.job.config import FIT_KEYS, Config, EarlyStoppingConfig, ScheduleConfig
from sparkopt.job.models import cross_entropy, resolve_model, squared_error
from sparkopt.job.stored import StoredModel
from sparkopt.job.user_code import load_function
from sparkopt.optim import KFAC, KFACScheduler
from sparkopt.optim.names import check_name, check_optimizer, make_optimizer
from sparkopt.tables.names import match_column
from sparkopt.tables.preparation.split import Examples


def check_config(config: Config) -> None:
    """Report the faults that need no data, before Spark starts."""
    model = plan.model_name(config)
    resolve_model(model, config.model.options)
    is_language = config.data.task == "language"
    if ":" not in model and (model == "lstm") != is_language:
        raise ValueError('model "lstm" and data.task = "language" go together: set both or neither')
    needs_user_model = {
        'data.task = "custom"': config.data.task == "custom",
        'trainer.loss = "model"': config.model_has_loss,
        "trainer.pad": bool(config.trainer.pad),
        "a run on unprepared columns": not config.prepares,
    }
    if ":" not in model and (setting := next(filter(needs_user_model.get, needs_user_model), None)):
        raise ValueError(f"{setting} needs your own model: set model.name=module:function")
    name, options = plan.optimizer_of(config)
    _, preconditioner = check_optimizer(name, **options)
    _kfac_schedulers(config, preconditioner)
    _user_functions(config)
    for package in ("tensorboard", "mlflow"):
        if getattr(config.output, package) and not importlib.util.find_spec(package):
            raise ValueError(f'output.{package} needs a package: pip install "sparkopt[{package}]"')
    if config.output.mlflow:
        reporting.MLflowCallback(config.output.mlflow_experiment).check()


def make_trainer(
    config: Config,
    model: nn.Module | Callable[[], nn.Module],
    examples: Examples,
    stored: StoredModel,
    callbacks: list[Callback],
) -> sparkopt.Trainer:
    """Build the trainer for a completed config. `callbacks` run after those of the config."""
    trainer = config.trainer
    arguments = {k: v for k, v in vars(trainer).items() if v is not None and k not in FIT_KEYS}
    del arguments["build_on_workers"]
    arguments |= {"loss": cross_entropy, "metrics": {}}
    target = stored.table.target if stored.table else None
    if config.model_has_loss:
        arguments["loss"] = None
    elif target is not None and target.task == "regression":
        arguments["loss"] = squared_error
        arguments["metrics"]["mse"] = partial(squared_error, scale=target.scale)
    functions = _user_functions(config)
    arguments["metrics"] |= functions.pop("metrics")
    arguments |= functions
    arguments["callbacks"] = [*(make() for make in arguments["callbacks"]), *callbacks]
    if isinstance(trainer.early_stopping, EarlyStoppingConfig):
        arguments["early_stopping"] = sparkopt.EarlyStopping(**asdict(trainer.early_stopping))

    name, options = plan.optimizer_of(config)
    make = partial(make_optimizer, name, **options)
    optimizer: Any
    preconditioner: Any
    if isinstance(model, nn.Module):
        optimizer, preconditioner = make(model)
    else:
        optimizer, preconditioner = (lambda built, at=at: make(built)[at] for at in range(2))
    rate = partial(make_scheduler, config.schedule, trainer.scheduler_interval)
    arguments |= {
        "preconditioner": preconditioner,
        "scheduler": [rate, *_kfac_schedulers(config, preconditioner)],
        "features": stored.as_features(examples.features),
        "pad": padding(config, examples) or None,
        "label": examples.label,
        "weight": examples.weight,
    }
    return sparkopt.Trainer(model, optimizer=optimizer, **arguments)


def padding(config: Config, examples: Examples) -> dict[str, float]:
    """`trainer.pad`, with the columns spelt as the rows have them."""
    columns = [*examples.features, *filter(None, [examples.label])]
    return {match_column(name, columns): value for name, value in config.trainer.pad.items()}


def _user_functions(config: Config) -> dict[str, Any]:
    trainer = config.trainer
    loss = None if config.model_has_loss else trainer.loss
    single = {"loss": loss, "transform": trainer.transform, "collate_fn": trainer.collate_fn}
    return {
        **{key: load_function(name, f"trainer.{key}") for key, name in single.items() if name},
        "metrics": {
            key: load_function(name, f"trainer.metrics.{key}")
            for key, name in trainer.metrics.items()
        },
        "callbacks": [load_function(name, "trainer.callbacks") for name in trainer.callbacks],
    }


def _kfac_schedulers(config: Config, preconditioner: KFAC | None) -> list[KFACScheduler]:
    if preconditioner is None or not config.schedule.kfac:
        return []
    _, *known = inspect.signature(KFACScheduler).parameters
    for key in config.schedule.kfac:
        check_name(key, known, "schedule.kfac option")
    return [KFACScheduler(preconditioner, **config.schedule.kfac)]


def make_scheduler(
    schedule: ScheduleConfig,
    interval: str,
    optimizer: Optimizer,
    steps_per_epoch: int,
    epochs: float,
) -> LambdaLR:
    """With its first two arguments bound, this is a `scheduler` function for `Trainer`."""
    ticks_per_epoch = steps_per_epoch if interval == "step" else 1
    warmup = schedule.warmup_steps or round(schedule.warmup_epochs * ticks_per_epoch)
    total = round(epochs * ticks_per_epoch)

    def factor(tick: int) -> float:
        if tick < warmup:
            return (tick + 1) / warmup
        progress = min(1.0, (tick - warmup) / max(1, total - warmup))
        if schedule.name == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return (1 - progress) ** (schedule.power or 1.0) if schedule.name == "poly" else 1.0

    return LambdaLR(optimizer, factor)
