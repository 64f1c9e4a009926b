"""A barrier worker of a fully sharded model. Its flat vectors have only its own rows."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from sparkopt.algorithms.base import Round
from sparkopt.comm.collectives import AllGather, AllGatherObject, ReduceScatter, Scattered
from sparkopt.comm.group import Group
from sparkopt.engines.barrier.collectives import GroupCollectives, timed_exchange
from sparkopt.engines.barrier.rank import Rank
from sparkopt.errors import WorkerError
from sparkopt.model.global_model import GlobalModel
from sparkopt.params.plan import Plan
from sparkopt.params.state import Fetched, LocalState, Shards, UpdateState, is_per_element

_CURES = {  # by what shows in torch's own error
    "DTensor|distributed/tensor": "a block has its weights only while it runs, and a pass used "
    "some outside; call the module in place of reading its weights, and leave a penalty on them "
    "to weight_decay",
    "RegisterPostBackwardFunction": "a block may not change its input in place; pass inplace=False",
    "storage of size 0|data is not allocated": "a block's weights are freed after its pass, so a "
    "model cannot differentiate within its forward pass, or hide a block's output in an object",
}


class ShardedCollectives(GroupCollectives):
    """The store exchanges weights and gradients within the passes, which may not be over yet."""

    _store: Any

    def __init__(self, group: Group, plan: Plan, store: Any) -> None:
        super().__init__(group, plan, store)
        store.group = group

    def all_to_all(self, objects: Sequence[Any]) -> list[Any]:
        self._store.serve()
        return super().all_to_all(objects)

    def all_gather_object(self, collective: AllGatherObject) -> list[Any]:
        self._store.serve()
        return super().all_gather_object(collective)

    @timed_exchange
    def reduce_scatter(self) -> Scattered:
        self.seconds, self._store.seconds = self.seconds + self._store.seconds, 0.0
        self._group.all_reduce(tail := self._latest(ReduceScatter).vector)
        return Scattered(self._store.segments, tail)

    def all_gather(self, into: Tensor) -> Any:
        shard = self._latest(AllGather)
        if into is not self._store.weights:  # which were updated in place
            torch.cat(list(shard.values), out=into)
        return shard.common


class ShardedRank(Rank):
    """It is its own `local`, whose `state` is its `Shards`."""

    _collectives_class = ShardedCollectives

    def load(self, model: GlobalModel, local: LocalState, shard: UpdateState | None) -> None:
        """A `model` without weights takes those that were built here."""
        weights, plan = self._replica.store.weights, self._plan
        self.model = replace(model, weights=model.weights if len(model.weights) else weights)
        self.model, self.local = self.model.beside(weights), self
        self._kept: dict[str, Tensor] = {}
        if shard is not None:
            self.shard = self._algorithm.open_shard(
                self._rank, plan.split(weights, self._rank), shard
            )
            if plan.ema_decay is not None and model.ema is None:
                self.model.ema = weights.to(plan.layout.exchange_dtype, copy=True)

    def state(self) -> Shards:
        """Each tensor that is read counts as progress, since storing them all may take long."""
        held = Shards({kind: self._by_name(flat) for kind, flat in self._vectors().items()})
        states = self.shard.state().optimizer.items()
        entries = (((name, key), value) for name, state in states for key, value in state.items())
        held["optimizer"] = {k: value.reshape(-1) for k, value in entries if is_per_element(value)}
        for tensors in held.values():
            for key, t in tensors.items():
                tensors[key] = Fetched(tuple(t.shape), t.dtype, partial(self._fetch, t))
        return held

    def without_shards(self) -> tuple[GlobalModel, UpdateState]:
        """The rest of the state, which every worker has that holds a part of every parameter."""
        update = self.shard.state()
        update.optimizer = {
            name: {key: value for key, value in held.items() if not is_per_element(value)}
            for name, held in update.optimizer.items()
        }
        return replace(self.model, weights=torch.empty(0), ema=None), update

    def part(self, weights: Round[Tensor] | None) -> GlobalModel:
        return self.model if weights is None else replace(self.model, weights=self._run(weights))

    def keep(self, kind: str, weights: Round[Tensor] | None) -> None:
        self._kept[kind] = self.part(weights).weights.to("cpu", copy=True)

    def read(self, stored: Shards) -> bool:
        """Gives whether the files could be reached from here."""
        try:
            for kind, key, extent in extents_in(stored, self._plan, self._rank):
                self.put(kind, key, stored[kind][key].read_flat(extent))
                self._heartbeat()
        except OSError:
            return False
        return True

    def put(self, kind: str, key: Any, values: Tensor) -> None:
        if kind == "optimizer":
            parameter = self.shard.parameters[key[0]]
            entry = values.view(parameter.shape).to(parameter.device)
            self.shard.optimizer.state[parameter][key[1]] = entry
            return
        if kind not in self._vectors():
            self._kept[kind] = torch.empty_like(self.model.weights, device="cpu")
        self._vectors()[kind][self._places[key]] = values

    def _run(self, round_: Round[Any]) -> Any:
        try:
            return super()._run(round_)
        except Exception as error:
            trace = traceback.format_exc()
            if not (cure := next((c for sign, c in _CURES.items() if re.search(sign, trace)), "")):
                raise
            raise WorkerError(f"With shard_model=True {cure}.\n\nIn a worker:\n{trace}") from error

    def _fetch(self, tensor: Tensor) -> Tensor:
        self._heartbeat()
        return tensor.detach().cpu()

    def _vectors(self) -> dict[str, Tensor]:
        ema = {} if self.model.ema is None else {"ema": self.model.ema}
        return {"model": self.model.weights} | ema | self._kept

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: flat[place] for name, place in self._places.items()}

    @cached_property
    def _places(self) -> dict[str, slice]:
        places, end = {}, 0
        for part in self._plan.parts(self._rank):
            places[part.name] = slice(end, end := end + part.in_shard.stop)
        return places


def extents_in(stored: Shards, plan: Plan, rank: int) -> list[tuple[str, Any, slice]]:
    """The kind and the key of each tensor that a worker has a part of, and where that part lies."""
    extents = {part.name: part.in_parameter for part in plan.parts(rank)}
    keys = ((kind, key) for kind, tensors in stored.items() for key in tensors)
    named = ((kind, key, key[0] if kind == "optimizer" else key) for kind, key in keys)
    return [(kind, key, extents[name]) for kind, key, name in named if name in extents]
