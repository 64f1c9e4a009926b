"""The config of a training job: one dataclass for each TOML table. The job fills in each None."""

from dataclasses import dataclass, field
from typing import Any, Literal

from sparkopt.tables import ReadOptions
from sparkopt.tables.preparation.options import DataConfig, TextConfig, check_positive

FIT_KEYS = ("epochs", "max_steps", "validate_every")  # the [trainer] keys that go to `fit`
_PREPARATION_KEYS = ("categorical", "numeric", "fill", "standardize", "flag_missing", "log_scale")


@dataclass(frozen=True)
class NamedConfig:
    """The [model] or the [optimizer] table."""

    name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # every other key of the table


@dataclass(frozen=True)
class ScheduleConfig:
    name: Literal["constant", "cosine", "poly"] | None = None
    warmup_epochs: float = 0.0
    power: float | None = None
    warmup_steps: int | None = None
    kfac: dict[str, Any] = field(default_factory=dict)  # KFACScheduler's arguments

    def __post_init__(self) -> None:
        if not self.warmup_epochs >= 0:
            raise ValueError(f"schedule.warmup_epochs must be 0 or more, not {self.warmup_epochs}")
        check_positive(self, "schedule", "power", "warmup_steps")
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError(
                "the warm-up is set twice: keep schedule.warmup_epochs or warmup_steps"
            )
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
    max_steps: int | None = None
    validate_every: int | None = None
    batch_size: int | None = None
    engine: Literal["rdd", "barrier", "dataframe", "local", "auto"] | None = None
    work_dir: str | None = None
    num_workers: int | None = None
    min_workers: int | None = None
    seed: int = 0
    loss: str | None = None
    transform: str | None = None
    pad: dict[str, int | float] = field(default_factory=dict)
    collate_fn: str | None = None
    metrics: dict[str, str] = field(default_factory=dict)
    callbacks: tuple[str, ...] = ()
    scheduler_interval: Literal["step", "epoch"] = "step"
    on_invalid: Literal["error", "skip"] = "error"
    clip_grad_norm: float | None = None
    clip_grad_value: float | None = None
    precision: Literal["bf16", "fp16"] | None = None
    micro_batch_size: int | None = None
    split_by_length: bool = True
    early_stopping: int | EarlyStoppingConfig | None = None
    ema_decay: float | None = None
    compile: bool = False
    checkpoint_dir: str | None = None
    checkpoint_interval: float | None = None
    keep_checkpoints: int | None = None
    max_retries: int | None = None
    timeout: float | None = None
    slot_timeout: float | None = None
    allow_unencrypted: bool = False
    build_on_workers: bool = False
    shard_optimizer: bool | None = None
    shard_model: bool = False
    cpus_per_worker: int | None = None
    gpus_per_worker: float | None = None
    device: Literal["cpu", "cuda"] | None = None
    backend: Literal["gloo", "nccl"] | None = None
    compression: Literal["bf16", "int8"] | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_positive(self, "trainer", "epochs", "batch_size", "num_workers", "min_workers")
        check_positive(self, "trainer", "max_steps", "validate_every")
        if self.ema_decay is not None and not 0 <= self.ema_decay < 1:
            raise ValueError(f"trainer.ema_decay must be from 0 to below 1, not {self.ema_decay}")
        if self.build_on_workers and not self.checkpoint_dir:
            raise ValueError("trainer.build_on_workers needs a trainer.checkpoint_dir")
        if self.pad and self.collate_fn:
            raise ValueError("a trainer.collate_fn does its own padding: remove trainer.pad")


@dataclass(frozen=True)
class OutputConfig:
    path: str | None = None
    tensorboard: bool = False
    mlflow: bool = False
    mlflow_experiment: str | None = None

    def __post_init__(self) -> None:
        name = self.mlflow_experiment
        if name is not None and not name.strip():
            raise ValueError(f"output.mlflow_experiment must be a name, not {name!r}")
        if name is not None and not self.mlflow:
            raise ValueError("output.mlflow_experiment needs output.mlflow = true")


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    read: ReadOptions = field(default_factory=ReadOptions)
    text: TextConfig = field(default_factory=TextConfig)
    model: NamedConfig = field(default_factory=NamedConfig)
    optimizer: NamedConfig = field(default_factory=NamedConfig)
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
        if self.schedule.kfac and self.trainer.build_on_workers:
            raise ValueError("the [schedule.kfac] table cannot go with trainer.build_on_workers")
        if self.schedule.warmup_steps and self.trainer.scheduler_interval == "epoch":
            raise ValueError('schedule.warmup_steps needs trainer.scheduler_interval = "step"')
        if self.trainer.pad and self.prepares:
            raise ValueError("trainer.pad takes the columns as they are: remove data.prepare")
        unused = [key for key in changed_keys(self.data) if key in _PREPARATION_KEYS]
        if unused and not self.prepares:
            raise ValueError(f"data.{unused[0]} has no meaning for unprepared columns: remove it")

    @property
    def prepares(self) -> bool:
        """Whether the job turns the feature columns into one array of numbers."""
        takes_raw = self.trainer.pad or self.trainer.collate_fn
        return not takes_raw if self.data.prepare is None else self.data.prepare

    @property
    def model_has_loss(self) -> bool:
        loss = self.trainer.loss
        return loss == "model" or (loss is None and self.data.task == "custom")

    def _keys_for_tables(self) -> list[str]:
        for_text = {"path", "validation", "validation_fraction", "task"}
        data = [f"data.{key}" for key in changed_keys(self.data) if key not in for_text]
        trainer = [f"trainer.{key}" for key in ("pad", "collate_fn") if getattr(self.trainer, key)]
        return data + trainer + [f"read.{key}" for key in changed_keys(self.read)]


@dataclass(frozen=True)
class ReadConfig:
    """The keys that `--set` takes in `sparkopt inspect`."""

    read: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True)
class PredictConfig(ReadConfig):
    """The keys that `--set` takes in `sparkopt predict`."""

    model: dict[str, Any] = field(default_factory=dict)  # the options that hold a secret


def changed_keys(table: Any) -> list[str]:
    """The keys of a table that differ from their defaults."""
    defaults = vars(type(table)())
    return [key for key, value in vars(table).items() if value != defaults[key]]
