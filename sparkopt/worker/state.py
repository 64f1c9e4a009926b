"""Training state by parameter name, and its cutting into and joining from shards."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sparkopt.worker.block import add_terms, mean_state, state_terms
from sparkopt.worker.layout import Piece
from sparkopt.worker.plan import Plan
from sparkopt.worker.shard import Keyed


@dataclass
class State:
    """What an engine starts from and hands back. It does not depend on the engine or the cut."""

    tensors: dict[str, Tensor]  # trained parameters and persistent buffers
    update: dict[str, Any]  # as `Shard.state`, for a shard that holds everything
    velocity: dict[str, Tensor] = field(default_factory=dict)  # of the block filter
    # What differs between workers comes one worker at a time, to keep the driver's memory flat.
    workers: int = 0  # 0 if `local` serves any number
    local: Callable[[int], dict[str, Any]] = lambda worker: {}

    def locals_for(self, plan: Plan) -> Callable[[int], dict[str, Any]]:
        """Each worker's own state, adapted if it was saved by another number of workers."""
        if self.workers in (0, plan.workers):
            return self.local
        if plan.block_filter is None:
            return lambda worker: {}  # residuals belong to the workers that made them
        common = self._mean_local()
        return lambda worker: common

    def _mean_local(self) -> dict[str, Any]:
        first = self.local(0)
        totals: Keyed = {}
        for worker in range(self.workers):
            states = (self.local(worker) if worker else first)["optimizer"]
            totals = add_terms(totals, state_terms(states, 1.0))
        return first | {"optimizer": mean_state(totals, first["optimizer"])}


def cut(update: Mapping[str, Any], plan: Plan, worker: int) -> dict[str, Any]:
    """The part of `State.update` that one worker holds."""

    def part(piece: Piece, value: Any) -> Any:
        return piece.of_parameter(value) if _per_element(value) else value

    states = update.get("optimizer", {})
    return {
        **update,
        "optimizer": {
            piece.name: {key: part(piece, value) for key, value in states[piece.name].items()}
            for piece in plan.layout.pieces(plan.spans[worker])
            if piece.name in states
        },
        "factors": {
            key: factor
            for key, factor in update.get("factors", {}).items()
            if plan.factor_owners.get(key) == worker
        },
        "decompositions": {
            key: decomposition
            for key, decomposition in update.get("decompositions", {}).items()
            if key in plan.factor_owners and worker in plan.decomposition_route(key)
        },
    }


def join(shards: Iterable[Mapping[str, Any]], plan: Plan) -> dict[str, Any]:
    """The inverse of `cut`, from every worker's part in order."""
    update: dict[str, Any] = {}
    parts = defaultdict(list)
    factors: Keyed = {}
    decompositions: Keyed = {}
    for worker, shard in enumerate(shards):
        if not update or (shard["optimizer"] and not update["optimizer"]):
            update = dict(shard)  # a shard that holds nothing has never stepped
        factors |= shard["factors"]
        decompositions |= shard["decompositions"]
        if plan.sharded or worker == 0:
            for name, entries in shard["optimizer"].items():
                parts[name].append(entries)

    def whole(name: str, values: list[Any]) -> Any:
        if len(values) == 1 or not _per_element(values[0]):
            return values[0]
        return torch.cat(values).view(plan.layout.shapes[name])

    states = {
        name: {key: whole(name, [entries[key] for entries in pieces]) for key in pieces[0]}
        for name, pieces in parts.items()
    }
    return update | {"optimizer": states, "factors": factors, "decompositions": decompositions}


def _per_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
