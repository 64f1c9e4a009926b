"""The config of a training job: one dataclass for each TOML table. None leaves it to the job."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from sparkopt.job.reading import ReadOptions

Task = Literal["classification", "regression", "language"]


@dataclass(frozen=True)
class DataConfig:
    path: str | None = None
    validation: str | None = None
    validation_fraction: float = 0.2
    task: Task | None = None
    label: str | None = None
    weight: str | None = None
    features: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    fill: Literal["mean", "median"] = "mean"
    standardize: bool = True
    standardize_label: bool = True
    max_columns: int = 5_000
    max_width: int = 1_000_000
    max_categories: int = 100_000
    max_classes: int = 100_000

    def __post_init__(self) -> None:
        if not 0 < self.validation_fraction < 1:
            raise ValueError(
                f"data.validation_fraction must lie between 0 and 1, not {self.validation_fraction}"
            )
        _check_positive(self, "data", "max_columns", "max_width", "max_categories", "max_classes")


@dataclass(frozen=True)
class TextConfig:
    vocabulary_size: int = 10_000
    sequence_length: int = 35
    max_tokens: int | None = None
    max_validation_tokens: int | None = None

    def __post_init__(self) -> None:
        _check_positive(self, "text", *vars(self))


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # every other key of the table


@dataclass(frozen=True)
class OptimizerConfig:
    name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # every other key of the table


@dataclass(frozen=True)
class ScheduleConfig:
    name: Literal["constant", "cosine", "poly"] | None = None
    warmup_epochs: float = 0.0
    power: float | None = None
    kfac: dict[str, Any] = field(default_factory=dict)  # KFACScheduler's arguments

    def __post_init__(self) -> None:
        if not self.warmup_epochs >= 0:
            raise ValueError(f"schedule.warmup_epochs must be 0 or more, not {self.warmup_epochs}")
        _check_positive(self, "schedule", "power")
        if self.power is not None and self.name != "poly":
            raise ValueError('schedule.power needs schedule.name = "poly"')


@dataclass(frozen=True)
class EarlyStoppingConfig:
    patience: int
    monitor: str = "val_loss"
    mode: Literal["min", "max"] = "min"
    min_delta: float = 0.0


@dataclass(frozen=True)
class TrainerConfig:
    """`Trainer`'s arguments. A callable is named as "module:function"."""

    epochs: int | None = None
    batch_size: int | None = None
    engine: Literal["rdd", "barrier"] | None = None
    num_workers: int | None = None
    min_workers: int | None = None
    seed: int = 0
    loss: str | None = None
    transform: str | None = None
    metrics: dict[str, str] = field(default_factory=dict)
    callbacks: tuple[str, ...] = ()
    scheduler_interval: Literal["step", "epoch"] = "step"
    on_invalid: Literal["error", "skip"] = "error"
    clip_grad_norm: float | None = None
    clip_grad_value: float | None = None
    precision: Literal["bf16", "fp16"] | None = None
    micro_batch_size: int | None = None
    early_stopping: int | EarlyStoppingConfig | None = None
    checkpoint_dir: str | None = None
    checkpoint_interval: float | None = None
    keep_checkpoints: int | None = None
    max_retries: int | None = None
    timeout: float | None = None
    slot_timeout: float | None = None
    allow_unencrypted: bool = False
    shard_optimizer: bool | None = None
    device: Literal["cpu", "cuda"] | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        _check_positive(self, "trainer", "epochs", "batch_size", "num_workers", "min_workers")


@dataclass(frozen=True)
class OutputConfig:
    path: str | None = None
    tensorboard: bool = False
    mlflow: bool = False


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    read: ReadOptions = field(default_factory=ReadOptions)
    text: TextConfig = field(default_factory=TextConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    output: OutputConfig = field(default_factory=OutputConfig)

    def __post_init__(self) -> None:
        if self.data.task != "language":
            if self.text != TextConfig():
                raise ValueError('the [text] table needs data.task = "language"')
        elif self.data.path is None:
            raise ValueError("a language model needs text: name a file with --data")
        elif unused := self._keys_for_tables():
            raise ValueError(f"{unused[0]} has no meaning for a language model: remove it")
        if self.schedule.kfac and self.optimizer.name != "kfac":
            raise ValueError('the [schedule.kfac] table needs optimizer.name = "kfac"')

    def _keys_for_tables(self) -> list[str]:
        for_text = {"path", "validation", "validation_fraction", "task"}
        data = [f"data.{key}" for key in changed_keys(self.data) if key not in for_text]
        return data + [f"read.{key}" for key in changed_keys(self.read)]


@dataclass(frozen=True)
class ReadConfig:
    """What `--set` can reach in `sparkopt predict` and `sparkopt inspect`."""

    read: ReadOptions = field(default_factory=ReadOptions)


def changed_keys(table: Any) -> list[str]:
    """The keys of a table that differ from their defaults."""
    defaults = vars(type(table)())
    return [key for key, value in vars(table).items() if value != defaults[key]]


def _check_positive(table: object, table_name: str, *keys: str) -> None:
    for key in keys:
        value = getattr(table, key)
        if value is not None and not value > 0:
            raise ValueError(f"{table_name}.{key} must be above 0, not {value}")
