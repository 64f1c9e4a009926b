"""Defaults for the keys that a config leaves out, chosen so that a first run is quick."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from pyspark.sql import SparkSession

from sparkopt.engines.barrier import requirements as barrier
from sparkopt.errors import ClusterError
from sparkopt.job.config import FIT_KEYS, Config, NamedConfig, TrainerConfig
from sparkopt.job.secrets import without_secrets
from sparkopt.spark.profiles import TaskResources
from sparkopt.spark.resources import await_slots, check_task_resources, count_gpus
from sparkopt.spark.sessions import default_parallelism, is_connect, supervisor_of
from sparkopt.tables.preparation.options import DataConfig
from sparkopt.training.startup import dataframe

_DEFAULT_RATE = 3e-3
_FEWEST_STEPS = 500
_ROWS_PER_WORKER = 50_000  # with fewer, a worker costs more in traffic than it saves
_STEPS_PER_BLOCK = 100
_SMALL_TABLE_ROWS, _SMALL_TABLE_WIDTH, _SMALL_HIDDEN = 100_000, 500, (64, 32)


@dataclass(frozen=True)
class Cluster:
    slots: int
    why_no_barrier: str | None = None
    gpus: int = 0  # counted only if the config asks for them
    is_connect: bool = False

    @classmethod
    def of(cls, spark: SparkSession, config: Config) -> Self:
        trainer, wants_gpus = config.trainer, config.trainer.device == "cuda"
        with supervisor_of(spark).named("look at the cluster"):
            if is_connect(spark):
                gpus = dataframe.count_gpus(spark) if wants_gpus else 0
                return cls(default_parallelism(spark), "the session is Spark Connect", gpus, True)
            context = spark.sparkContext
            if wanted := TaskResources(trainer.cpus_per_worker, trainer.gpus_per_worker):
                check_task_resources(context, wanted)
            slots = max(1, await_slots(context, 1, None, wanted))
            gpus = count_gpus(context, wanted) if wants_gpus else 0
        try:
            workers = trainer.num_workers or 1
            barrier.check_cluster(context, workers, trainer.allow_unencrypted, 0, wanted)
        except ClusterError as error:
            return cls(slots, str(error).partition(";")[0], gpus)
        return cls(slots, None, gpus)


def model_name(config: Config) -> str:
    return config.model.name or ("lstm" if config.data.task == "language" else "mlp")


def model_options(config: Config, rows: int, shape: tuple[int, ...] | None) -> dict[str, object]:
    """Shrink the default MLP for a small table, which it would otherwise overfit."""
    is_small = rows <= _SMALL_TABLE_ROWS and math.prod(shape or ()) <= _SMALL_TABLE_WIDTH
    if config.model.name is None and model_name(config) == "mlp" and is_small:
        return {"hidden": _SMALL_HIDDEN, **config.model.options}
    return config.model.options


def data_options(config: Config) -> DataConfig:
    """Add missing-value flags and log scales only for the MLP, which takes any input width."""
    data = config.data
    if data.task == "language":
        return data
    if not config.prepares:
        return replace(data, prepare=False)
    extras = model_name(config) == "mlp" and config.trainer.transform is None and data.standardize
    return replace(
        data,
        flag_missing=extras if data.flag_missing is None else data.flag_missing,
        log_scale=extras if data.log_scale is None else data.log_scale,
    )


def optimizer_of(config: Config) -> tuple[str, dict[str, object]]:
    if config.optimizer.name is None:
        return "adamw", {"lr": _DEFAULT_RATE, **config.optimizer.options}
    return config.optimizer.name, config.optimizer.options


def complete(config: Config, rows: int, cluster: Cluster) -> Config:
    """Fill in the optimizer, schedule, engine, batch size, epochs and workers.

    All but the engine and the workers depend on the rows alone. A synchronous run gives one model
    for any number of workers, and BMUF with one worker is just its inner optimizer, so up to
    _ROWS_PER_WORKER rows every cluster trains the same model.
    """
    trainer = config.trainer
    name, options = optimizer_of(config)
    engine = _engine(trainer, name in ("bmuf", "diloco"), cluster)
    if trainer.engine in (None, "auto"):
        trainer = trainer if engine == "barrier" else replace(trainer, backend=None)
        trainer = trainer if engine == "dataframe" else replace(trainer, work_dir=None)
    batch_size = trainer.batch_size or _batch_size(rows)
    epochs = trainer.epochs
    if epochs is None and trainer.max_steps is None:
        epochs = min(30, max(10, math.ceil(_FEWEST_STEPS / math.ceil(rows / batch_size))))

    workers = cluster.slots if trainer.shard_model else math.ceil(rows / _ROWS_PER_WORKER)
    # On the other engines each exchange takes Spark stages, so default to BMUF, which has few.
    if engine != "barrier" and config.optimizer.name is None:
        name, options = "bmuf", {"inner": name, "sync_iter": _STEPS_PER_BLOCK, **options}
    else:
        workers = max(2, workers)
    workers = cluster.gpus or workers
    workers = max(min(workers, cluster.slots, batch_size), trainer.min_workers or 1)

    # NT-ASGD's average takes the place of a decaying rate.
    schedule = config.schedule.name or ("constant" if name == "ntasgd" else "cosine")
    return replace(
        config,
        optimizer=NamedConfig(name, options),
        schedule=replace(config.schedule, name=schedule),
        trainer=replace(
            trainer,
            engine=engine,
            batch_size=batch_size,
            epochs=epochs,
            num_workers=trainer.num_workers or workers,
        ),
    )


def _engine(trainer: TrainerConfig, is_bmuf: bool, cluster: Cluster) -> Any:
    if trainer.engine not in (None, "auto"):
        return trainer.engine
    if trainer.shard_model:
        return "barrier"
    if cluster.is_connect or (trainer.engine is None and trainer.work_dir):
        return "dataframe"
    stays_on_rdd = trainer.engine is None and is_bmuf and not trainer.backend
    return "rdd" if stays_on_rdd or cluster.why_no_barrier else "barrier"


def describe(given: Config, planned: Config, cluster: Cluster) -> list[str]:
    trainer = planned.trainer
    length = ", ".join(f"{key}={count}" for key in FIT_KEYS if (count := getattr(trainer, key)))
    because = ""
    if given.trainer.engine in (None, "auto") and cluster.why_no_barrier:
        because = f" ({cluster.why_no_barrier})"
    return [
        f"Model: {_as_call(planned.model)}",
        f"Optimizer: {_as_call(planned.optimizer)}, {planned.schedule.name} schedule",
        f"Run: engine={trainer.engine}{because}, num_workers={trainer.num_workers}, "
        f"batch_size={trainer.batch_size}, {length}",
    ]


def _as_call(choice: NamedConfig) -> str:
    options = without_secrets(choice.options)
    return f"{choice.name}({', '.join(f'{k}={v!r}' for k, v in options.items())})"


def _batch_size(rows: int) -> int:
    """256, but smaller for at least 8 steps an epoch, or larger for at most about 2,000."""
    size = min(max(256, rows // 1000), max(8, rows // 8), 8192)
    return 1 << (size.bit_length() - 1)
