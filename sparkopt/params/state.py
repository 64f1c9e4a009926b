"""Training state by parameter name, which fits any engine and any number of workers."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sparkopt.comm.collectives import Keyed
from sparkopt.params.layout import ParameterPart
from sparkopt.params.optimizer_spec import GroupOptions
from sparkopt.params.plan import Plan

ATTRIBUTE = "@"  # begins the name of a module's plain attribute, which no state_dict holds

ParameterStates = dict[str, dict[str, Any]]
"""An optimizer's `state`, by the parameters' names."""


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16, with the constants of torch's GradScaler."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value /= 2
        elif self.good_steps % 2000 == 0:
            self.value *= 2


@dataclass
class UpdateState:
    """All that the update of some parameters carries from one step to the next."""

    options: GroupOptions
    optimizer: ParameterStates = field(default_factory=dict)
    # Entries that the optimizer itself writes into its groups, such as a step count.
    own_options: GroupOptions = field(default_factory=list)
    loss_scale: LossScale = field(default_factory=LossScale)
    # K-FAC's curvature.
    factors: Keyed = field(default_factory=dict)
    decompositions: Keyed = field(default_factory=dict)
    # What a worker's compressed displacements have left out so far, by parameter.
    residual: dict[str, Tensor] = field(default_factory=dict)
    # Of each optimizer that may keep state in them. A shard that holds nothing has none.
    attributes: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class RecorderState:
    """What one worker's sparse messages of K-FAC's factors have held back so far."""

    residuals: Keyed = field(default_factory=dict)


class LazyTensor(ABC):
    """One whose values stay in a file, or on a worker, until they are asked for."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def read(self) -> Tensor: ...

    def read_flat(self, extent: slice) -> Tensor:
        return self.read().view(-1)[extent]


@dataclass
class Fetched(LazyTensor):
    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[], Tensor]

    def read(self) -> Tensor:
        return self.fetch()


class Shards(dict[str, dict[Any, Any]]):
    """The tensors of a fully sharded model that are cut as its parameters are, by kind and name.

    The kinds are "model", "ema", "chosen" and "final", which are weights, and "optimizer", whose
    keys are pairs of a parameter's name and an entry's.
    """


LocalState = UpdateState | RecorderState | Shards | None
"""What a worker keeps beside its replica, and what therefore differs between workers."""


@dataclass
class State:
    """What an attempt starts from and hands back, and what a checkpoint stores of the workers."""

    tensors: dict[str, Tensor]  # trained parameters, buffers, extra state and plain attributes
    update: UpdateState | None = None  # of all the shards together; None under local steps
    velocity: dict[str, Tensor] = field(default_factory=dict)  # of BMUF's block filter
    # Local states come one worker at a time, to keep the driver's memory flat.
    workers: int = 0  # how many there are; 0 if `local` serves any number
    local: Callable[[int], LocalState] = lambda rank: None
    ema: dict[str, Tensor] = field(default_factory=dict)  # of the trained parameters, if kept
    residual: dict[str, Tensor] = field(default_factory=dict)  # of BMUF's compressed updates
    # Calls a picklable function of a rank and its local state on every worker, if they are live.
    at_workers: Callable[[Callable[[int, Any], Any]], list[Any]] | None = None
    # What the fields above lack, since the workers of a fully sharded model wrote it themselves.
    stored: Shards = field(default_factory=Shards)

    def read_stored(self) -> None:
        """For workers that hold the whole model. The kinds that have no field here stay."""
        self.tensors |= read_all(self.stored.pop("model", {}))
        self.ema |= read_all(self.stored.pop("ema", {}))
        for (name, key), entry in self.stored.pop("optimizer", {}).items():
            assert self.update is not None
            self.update.optimizer.setdefault(name, {})[key] = entry.read()


def read_all(tree: Any) -> Any:
    """A copy of some dicts, lists and tuples, with a tensor in place of each lazy one."""
    if isinstance(tree, dict):
        return type(tree)({key: read_all(value) for key, value in tree.items()})
    if isinstance(tree, list | tuple):
        return type(tree)(map(read_all, tree))
    return tree.read() if isinstance(tree, LazyTensor) else tree


def cut_state(update: UpdateState, plan: Plan, rank: int) -> UpdateState:
    """The state of the parameters, or parts of them, in one worker's shard."""

    def of(part: ParameterPart, value: Any) -> Any:
        return part.of_parameter(value) if is_per_element(value) else value

    held = {
        part.name: {key: of(part, value) for key, value in update.optimizer[part.name].items()}
        for part in plan.parts(rank)
        if part.name in update.optimizer
    }
    return replace(update, optimizer=held)


def join_states(shards: Iterable[UpdateState], plan: Plan) -> UpdateState:
    """The inverse of `cut_state`, from the shards in the order of their ranks."""
    common: UpdateState | None = None
    parts = defaultdict(list)
    factors: Keyed = {}
    decompositions: Keyed = {}
    for rank, shard in enumerate(shards):
        if common is None or not common.attributes or (shard.optimizer and not common.optimizer):
            common = shard  # a shard that holds nothing has never stepped
        factors |= shard.factors
        decompositions |= shard.decompositions
        if plan.sharded or rank == 0:
            for name, entries in shard.optimizer.items():
                parts[name].append(dict(entries))
    assert common is not None
    common = replace(common, optimizer={})
    del shard  # so that each part is freed as soon as it has been joined

    def whole(name: str, values: list[Any]) -> Any:
        if len(values) == 1 or not is_per_element(values[0]):
            return values[0]
        return torch.cat(values).view(plan.layout.shapes[name])

    states = {
        name: {key: whole(name, [entries.pop(key) for entries in held]) for key in list(held[0])}
        for name, held in parts.items()
    }
    return replace(common, optimizer=states, factors=factors, decompositions=decompositions)


def on_device(
    device: torch.device, entries: Mapping[Any, Any], group: Mapping[str, Any] | None = None
) -> dict[Any, Any]:
    """State moved beside its parameters. torch keeps counters on the host, unless fused."""
    fused = group is not None and (group.get("fused") or group.get("capturable"))
    on_host = () if fused else ("step", "mu_product")
    return {
        key: value.to(device) if isinstance(value, Tensor) and key not in on_host else value
        for key, value in entries.items()
    }


def is_per_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
