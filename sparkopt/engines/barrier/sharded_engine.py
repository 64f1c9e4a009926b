"""The driver's side of the barrier engine for a fully sharded model.

The weights of a ready-made model come back to it. Those of a model from `build` stay with the
workers. They pass through the driver, a tensor's shard at a time, only if it alone has the files.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkopt.algorithms.base import Placement, Round
from sparkopt.engines.barrier.engine import BarrierEngine
from sparkopt.engines.barrier.sharded_rank import ShardedRank, extents_in
from sparkopt.engines.barrier.worker import BarrierWorker
from sparkopt.model.global_model import GlobalModel
from sparkopt.params.state import Fetched, Shards, UpdateState


class ShardedEngine(BarrierEngine):
    def model(self) -> GlobalModel:
        return self._on(0, ShardedRank.without_shards)[0] if self._is_built else self._joined(None)

    def tensors(self, weights: Round[Tensor] | None, kind: str = "chosen") -> dict[str, Any]:
        if not self._is_built:
            return self._joined(weights).tensors(self.plan.layout)
        self._ask(self._ranks, BarrierWorker.on_rank, ShardedRank.keep, kind, weights)
        return self.model().tensors(self.plan.layout)

    def shard_state(self, rank: int) -> UpdateState:
        if self._is_built:
            return self._on(rank, ShardedRank.without_shards)[1]
        return super().shard_state(rank)

    def local_state(self, rank: int) -> Shards:
        shards = Shards()
        for kind, key, shape, dtype in self._on(rank, _list_shards):
            fetch = partial(self._on, rank, _shard, kind, key)
            shards.setdefault(kind, {})[key] = Fetched(shape, dtype, fetch)
        return shards

    @property
    def _is_built(self) -> bool:
        return self.plan.checksums is not None

    def _place(self, placement: Placement, devices_agree: bool) -> None:
        super()._place(placement, devices_agree)
        if stored := placement.stored:
            have_read = self._ask(self._ranks, BarrierWorker.on_rank, ShardedRank.read, stored)
            for rank in (rank for rank in self._ranks if not have_read[rank]):
                for kind, key, extent in extents_in(stored, self.plan, rank):
                    self._on(rank, ShardedRank.put, kind, key, stored[kind][key].read_flat(extent))

    def _for(self, rank: int, model: GlobalModel) -> GlobalModel:
        part = model.part(self.plan, rank)
        return replace(model, weights=part.weights, ema=part.ema)

    def _joined(self, weights: Round[Tensor] | None) -> GlobalModel:
        parts = ((rank, self._on(rank, ShardedRank.part, weights)) for rank in self._ranks)
        flat = torch.zeros(self.plan.layout.size, dtype=self.plan.layout.dtype, device="cpu")
        return GlobalModel.joined(parts, self.plan, flat)

    def _on(self, rank: int, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._ask([rank], BarrierWorker.on_rank, method, *arguments)[0]


def _list_shards(rank: ShardedRank) -> list[tuple[str, Any, tuple[int, ...], torch.dtype]]:
    kinds = rank.state().items()
    return [(kind, k, t.shape, t.dtype) for kind, held in kinds for k, t in held.items()]


def _shard(rank: ShardedRank, kind: str, key: Any) -> Tensor:
    return rank.state()[kind][key].read()
