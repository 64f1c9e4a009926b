"""The plain-valued arguments of `Trainer`, checked, and the plan that follows from them."""

import os
from dataclasses import dataclass
from pkgutil import resolve_name

import numpy as np

from sparkopt.algorithms.objects import UserObjects
from sparkopt.comm.collectives import between
from sparkopt.comm.compression import CODECS
from sparkopt.devices.allocator import LARGE_MODEL_BYTES
from sparkopt.devices.flags import current_flags
from sparkopt.engines.engine import Engine, EngineOptions
from sparkopt.model.program import PRECISIONS
from sparkopt.optim.checks import require_choice, require_integer, require_number
from sparkopt.params.plan import WHOLE, Plan
from sparkopt.spark.profiles import TaskResources
from sparkopt.training.stopping import EarlyStopping

# By name, since a Spark Connect client may be unable to import those that need RDDs.
_ENGINES: dict[str | None, str] = {
    "rdd": "sparkopt.engines.rdd.engine:RddEngine",
    "barrier": "sparkopt.engines.barrier.engine:BarrierEngine",
    "dataframe": "sparkopt.engines.dataframe.engine:DataFrameEngine",
    "local": "sparkopt.engines.local.engine:LocalEngine",
}


@dataclass(kw_only=True)
class TrainerOptions:
    """`Trainer` describes the fields."""

    batch_size: int
    num_workers: int | None
    min_workers: int | None
    engine: str | None
    work_dir: str | os.PathLike[str] | None
    on_invalid: str
    clip_grad_norm: float | None
    clip_grad_value: float | None
    precision: str | None
    micro_batch_size: int | None
    split_by_length: bool
    early_stopping: EarlyStopping | None
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_interval: float | None
    keep_checkpoints: int
    max_retries: int
    timeout: float | None
    slot_timeout: float
    allow_unencrypted: bool
    shard_optimizer: bool | None
    shard_model: bool
    cpus_per_worker: int | None
    gpus_per_worker: float | None
    device: str | None
    backend: str | None
    compression: str | None
    seed: int
    ema_decay: float | None
    compile: bool

    def __post_init__(self) -> None:
        # numpy's numbers, as from a grid search, cannot cross to the JVM.
        vars(self).update({k: v.item() for k, v in vars(self).items() if isinstance(v, np.generic)})
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in ("batch_size", "keep_checkpoints"):
            require_integer(name, getattr(self, name), 1)
        for name in given.keys() & {
            "num_workers",
            "min_workers",
            "micro_batch_size",
            "cpus_per_worker",
        }:
            require_integer(name, given[name], 1)
        for name in given.keys() & {"clip_grad_norm", "clip_grad_value", "timeout"}:
            require_number(name, given[name], ends="()")
        if self.ema_decay is not None:
            require_number("ema_decay", self.ema_decay, 0, 1)
        if (gpus := self.gpus_per_worker) is not None:
            require_number("gpus_per_worker", gpus)
            if 0.5 < gpus != 1:
                raise ValueError(
                    f"a worker trains on one GPU, so gpus_per_worker must be 1, or at most 0.5 to "
                    f"share one, not {gpus}"
                )
        require_choice("shard_model", self.shard_model, (False, True))
        require_choice("compile", self.compile, (False, True))
        require_choice("split_by_length", self.split_by_length, (False, True))
        require_integer("max_retries", self.max_retries, 0)
        require_integer("seed", self.seed, -(2**63))
        require_number("seed", self.seed, -(2**63), 2**63)
        require_number("slot_timeout", self.slot_timeout)
        require_number("checkpoint_interval", given.get("checkpoint_interval", 0))
        require_choice("engine", self.engine, [*_ENGINES, "auto", None])
        require_choice("on_invalid", self.on_invalid, ("error", "skip"))
        require_choice("precision", self.precision, list(PRECISIONS))
        require_choice("shard_optimizer", self.shard_optimizer, (None, True, False))
        require_choice("device", self.device, (None, "cpu", "cuda"))
        require_choice("backend", self.backend, (None, "gloo", "nccl"))
        require_choice("compression", self.compression, list(CODECS))
        for name in given.keys() & {"checkpoint_dir", "work_dir"}:
            if not (isinstance(path := given[name], str | os.PathLike) and os.fspath(path)):
                raise ValueError(f"{name} must be a path or a URI, not {path!r}")
        if (self.num_workers or 0) > self.batch_size:
            raise ValueError(
                f"num_workers={self.num_workers} exceeds the global batch_size={self.batch_size}"
            )
        if self.num_workers and (self.min_workers or 0) > self.num_workers:
            raise ValueError(
                f"min_workers={self.min_workers} exceeds num_workers={self.num_workers}"
            )
        if self.shard_model:
            self._check_sharding()
        elif (engine := self.engine or "rdd") not in ("barrier", "auto"):
            if self.shard_optimizer is False:
                raise ValueError(f'engine="{engine}" always shards the optimizer')
            if self.backend is not None:
                raise ValueError(f'engine="{engine}" has no backend, which is for "barrier"')
        if self.work_dir is not None and self.engine in ("rdd", "barrier", "local"):
            raise ValueError(f'work_dir is for engine="dataframe", and not "{self.engine}"')

    def _check_sharding(self) -> None:
        clashes = {
            f'engine="{self.engine}": it needs "barrier"': self.engine
            not in (None, "auto", "barrier"),
            'work_dir: it needs engine="barrier"': self.work_dir is not None,
            "shard_optimizer=False": self.shard_optimizer is False,
            "compression": self.compression is not None,
            "compile=True": self.compile,
        }
        if clash := next(filter(clashes.get, clashes), None):
            raise ValueError(f"shard_model=True cannot go with {clash}")

    @property
    def resources(self) -> TaskResources:
        return TaskResources(self.cpus_per_worker, self.gpus_per_worker)

    @property
    def engine_class(self) -> type[Engine]:
        if self.shard_model:
            return resolve_name("sparkopt.engines.barrier.sharded_engine:ShardedEngine")
        return resolve_name(_ENGINES[self.engine])

    @property
    def engine_options(self) -> EngineOptions:
        waits = self.timeout, self.slot_timeout
        return EngineOptions(
            *waits, self.min_workers, self.allow_unencrypted, self.backend, self.resources
        )

    def check_for(self, objects: UserObjects) -> None:
        if self.shard_optimizer and not objects.synchronous:
            raise ValueError("under BMUF each worker steps a whole optimizer, so it has no shards")
        if self.compression == "int8" and objects.synchronous:
            raise ValueError('compression="int8" is for BMUF: with synchronous steps, use "bf16"')
        dtypes = (objects.layout.dtype, *objects.layout.narrow.values())
        if self.precision == "fp16" and min(dtype.itemsize for dtype in dtypes) < 4:
            raise ValueError('precision="fp16" needs float32 parameters, to hold scaled gradients')

    def plan(self, objects: UserObjects, workers: int) -> Plan:
        asked = not self.engine_class.connects_workers or self.shard_optimizer
        # Compressed sums go by way of the owners anyway, and with shards the engines round alike.
        sharded = objects.is_sharded(True if asked is None and self.compression else asked)
        cuts = objects.cuts(workers, sharded, self.engine_class.connects_workers)
        needs_all = any(found.cutting_between_modules for found in objects.findings)
        if needs_all and objects.synchronous and self.shard_optimizer is not False:
            cuts = (between([0, *[objects.layout.dense_size] * workers]),)  # the first has them all
        if self.shard_model:
            cuts = objects.layout.row_cuts(workers)
        may_trim = self.split_by_length and objects.may_trim and not self.shard_model
        return Plan(
            seed=self.seed % 2**64,
            layout=objects.layout,
            optimizer=objects.spec,
            cuts=cuts,
            cuts_tables=sharded,
            clip_norm=self.clip_grad_norm,
            clip_value=self.clip_grad_value,
            scales_loss=self.precision == "fp16",
            micro_batch_size=self.micro_batch_size,
            device=self.device,
            compiles=self.compile,
            ema_decay=self.ema_decay,
            synchronous=objects.synchronous,
            connected=self.engine_class.connects_workers,
            codec=CODECS[self.compression],
            flags=current_flags(),
            trimming=None if may_trim else WHOLE,  # each pass would gather a sharded model again
            shards_model=self.shard_model,
            checksums=objects.built.checksums if objects.built else None,
            is_large=objects.trained_bytes() + objects.frozen_bytes() >= LARGE_MODEL_BYTES,
        )
