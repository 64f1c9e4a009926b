"""The plain-valued arguments of `Trainer`, checked, and the plan that follows from them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from sparkopt.optim.checks import require_choice, require_integer, require_number
from sparkopt.optim.kfac import assign_factors
from sparkopt.training.objects import Participants
from sparkopt.training.stopping import EarlyStopping
from sparkopt.worker.plan import Plan
from sparkopt.worker.program import PRECISIONS

# Below this, one all-reduce and a redundant update beat the extra rounds that shards need.
_SHARDING_PAYS_FROM = 1_000_000


@dataclass(frozen=True)
class Settings:
    batch_size: int
    num_workers: int | None
    min_workers: int | None
    engine: str
    on_invalid: str
    clip_grad_norm: float | None
    clip_grad_value: float | None
    precision: str | None
    micro_batch_size: int | None
    early_stopping: EarlyStopping | None
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_interval: float | None
    keep_checkpoints: int
    max_retries: int
    timeout: float
    slot_timeout: float
    allow_unencrypted: bool
    shard_optimizer: bool | None
    device: str | None
    seed: int

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Settings":
        given = {field.name: arguments[field.name] for field in fields(cls)}
        # numpy's numbers, as from a grid search, cannot cross to the JVM.
        plain: Any = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
        return cls(**plain)

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in ("batch_size", "keep_checkpoints"):
            require_integer(name, getattr(self, name), 1)
        for name in given.keys() & {"num_workers", "min_workers", "micro_batch_size"}:
            require_integer(name, given[name], 1)
        for name in given.keys() & {"clip_grad_norm", "clip_grad_value"}:
            require_number(name, given[name], ends="()")
        require_integer("max_retries", self.max_retries, 0)
        require_integer("seed", self.seed, -(2**63))
        require_number("seed", self.seed, -(2**63), 2**63)
        require_number("timeout", self.timeout, ends="()")
        require_number("slot_timeout", self.slot_timeout)
        require_number("checkpoint_interval", given.get("checkpoint_interval", 0))
        require_choice("engine", self.engine, ("rdd", "barrier"))
        require_choice("on_invalid", self.on_invalid, ("error", "skip"))
        require_choice("precision", self.precision, list(PRECISIONS))
        require_choice("shard_optimizer", self.shard_optimizer, (None, True, False))
        require_choice("device", self.device, (None, "cpu", "cuda"))
        if self.checkpoint_dir is not None and not (
            isinstance(self.checkpoint_dir, str | os.PathLike) and os.fspath(self.checkpoint_dir)
        ):
            raise ValueError(f"checkpoint_dir must be a path or a URI, not {self.checkpoint_dir!r}")
        if (self.num_workers or 0) > self.batch_size:
            raise ValueError(
                f"num_workers={self.num_workers} exceeds the global batch_size={self.batch_size}"
            )
        if self.num_workers and (self.min_workers or 0) > self.num_workers:
            raise ValueError(
                f"min_workers={self.min_workers} exceeds num_workers={self.num_workers}"
            )
        if self.engine == "rdd" and self.shard_optimizer is False:
            raise ValueError('engine="rdd" always shards the optimizer')

    def check_for(self, participants: Participants) -> None:
        if participants.bmuf is not None and self.shard_optimizer:
            raise ValueError("under BMUF each worker steps a whole optimizer, so it has no shards")
        if self.precision == "fp16" and participants.layout.dtype.itemsize < 4:
            raise ValueError('precision="fp16" needs float32 parameters, to hold scaled gradients')

    def plan(self, participants: Participants, workers: int) -> Plan:
        bmuf, kfac, layers = participants.bmuf, participants.kfac, participants.layers
        options = kfac.options() if kfac and layers else None
        return Plan(
            workers=workers,
            seed=self.seed % 2**64,
            layout=participants.layout,
            blueprint=participants.blueprint,
            spans=self._spans(participants, workers),
            clip_norm=self.clip_grad_norm,
            clip_value=self.clip_grad_value,
            scales_loss=self.precision == "fp16",
            micro_batch_size=self.micro_batch_size,
            device=self.device,
            block_filter=bmuf.block_filter(workers) if bmuf else None,
            averages_state=bmuf is not None and bmuf.average_state,
            layers=layers,
            factor_owners=(
                assign_factors(layers, workers, options.distribute_layer_factors) if options else {}
            ),
            keeps_residuals=options is not None and options.sparse,
        )

    def _spans(self, participants: Participants, workers: int) -> tuple[slice, ...]:
        layout = participants.layout
        sharded = self.shard_optimizer
        if sharded is None:
            pays = bool(participants.layers) or layout.size >= _SHARDING_PAYS_FROM
            sharded = participants.bmuf is None and (self.engine == "rdd" or pays)
        if not sharded:
            return (slice(0, layout.size),) * workers
        if participants.blueprint.sliceable and not participants.layers:
            return layout.even_cut(workers)
        return layout.layer_cut(workers)
