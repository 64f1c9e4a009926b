"""Optimizers whose update needs a statistic of each whole layer, such as its norm."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparkopt.optim.kernels import integers
from sparkopt.optim.precision import parameters_of

Group = dict[str, Any]
Options = TypeVar("Options", bound=Hashable)


class Statistics(NamedTuple):
    """What a `LayerwiseOptimizer` measures: two tables, each with one row for each layer.

    Attributes:
        sums: Values that are added over the shards, such as a squared norm.
        maxima: Values of which the largest over the shards is kept. They are never negative,
            since a shard that holds no part of a layer reports zero.

    Example:
        LARS measures the squared norms of each layer's gradient and weights, and no maximum.

        >>> from sparkopt.optim import LARS
        >>> weight = torch.tensor([3.0, 4.0])
        >>> weight.grad = torch.tensor([0.0, 2.0])
        >>> LARS([weight]).measure()
        Statistics(sums=tensor([[ 4., 25.]]), maxima=tensor([], size=(1, 0)))
    """

    sums: Tensor
    maxima: Tensor


@dataclass
class Bucket(Generic[Options]):
    """Parameters that one multi-tensor operation can update: they share device, dtype and options.

    The lists run in parallel, and `layers` holds each parameter's row in the `Statistics`.
    """

    options: Options
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)

    def moments(self, name: str, dtype: torch.dtype | None = None) -> list[Tensor]:
        """Return the per-element state `name` of each parameter, which starts at zero."""
        for param, state in zip(self.params, self.states, strict=True):
            if name not in state:
                state[name] = torch.zeros_like(param, dtype=dtype)
        return [state[name] for state in self.states]

    def read(self, table: Tensor) -> Tensor:
        """Return the table's row for each parameter, on the parameters' device."""
        return table[self._index(table)].to(self.params[0].device)

    def add_to(self, table: Tensor, values: Tensor) -> None:
        """Add a row of `values` for each parameter to that parameter's row of the table."""
        index = self._index(table)
        if isinstance(index, slice):
            table[index] += values.to(table)
        else:
            table.index_add_(0, index, values.to(table))

    def _index(self, table: Tensor) -> slice | Tensor:
        first, stop = self.layers[0], self.layers[0] + len(self.layers)
        if self.layers == list(range(first, stop)):
            return slice(first, stop)
        return integers(tuple(self.layers), table.device)


class LayerwiseOptimizer(Optimizer):
    """The base of optimizers that step in two phases, so that a layer can span shards.

    A subclass writes `measure`, which returns the statistics of the elements that it holds, and
    `apply`, which updates those elements from the statistics of all shards. In one process `step`
    calls one after the other. `Trainer` rebuilds the optimizer on each shard over flat slices of
    its parameters, so neither method may rely on a parameter's shape or size.

    A layer is one parameter, or a whole group if that has the option `shared_norm`.

    Example:
        This optimizer moves every layer the distance `lr` against its gradient.

        >>> class NormalizedSGD(LayerwiseOptimizer):
        ...     def measure(self):
        ...         statistics = self.new_statistics(sums=1)
        ...         for layer, _, param in self.with_gradients():
        ...             statistics.sums[layer, 0] += param.grad.square().sum()
        ...         return statistics
        ...
        ...     def apply(self, totals):
        ...         norms = totals.sums[:, 0].sqrt().clamp(min=1e-12)
        ...         for layer, group, param in self.with_gradients():
        ...             param -= group["lr"] * param.grad / norms[layer]
        >>> weight = torch.zeros(2)
        >>> weight.grad = torch.tensor([30.0, 40.0])
        >>> NormalizedSGD([weight], {"lr": 1.0}).step()
        >>> weight
        tensor([-0.6000, -0.8000])
    """

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        self.check_options(defaults)
        super().__init__(params, defaults)

    def measure(self) -> Statistics:
        """Return the statistics of the elements held here.

        It is called once in each step, so it may advance the state, and may leave values on
        `self` for `apply`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define measure()")

    def apply(self, totals: Statistics) -> None:
        """Update the elements held here, given the statistics of all shards."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(totals)")

    def check_options(self, group: Group) -> None:
        """Raise `ValueError` for a bad option in the defaults or a group. By default all pass."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self.apply(self.measure())
        return loss

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # torch reports anything else
            self.check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def new_statistics(self, sums: int = 0, maxima: int = 0) -> Statistics:
        """Return zeros with these numbers of columns, in float64 if a parameter is, or float32."""
        params = parameters_of(self)
        double = any(param.dtype == torch.float64 for param in params)
        table = torch.zeros(
            (sum(1 for _ in self._layers()), sums + maxima),
            dtype=torch.float64 if double else torch.float32,
            device=params[0].device if params else None,
        )
        return Statistics(table[:, :sums].contiguous(), table[:, sums:].contiguous())

    def with_gradients(self) -> list[tuple[int, Group, Tensor]]:
        """Return `(layer, group, param)` for each parameter that has a gradient here.

        `layer` is the parameter's row in the `Statistics`, which is the same on every shard.
        """
        found = []
        for layer, (group, params) in enumerate(self._layers()):
            for param in params:
                if (grad := param.grad) is None:
                    continue
                if grad.layout != torch.strided or grad.is_complex():
                    raise ValueError(
                        f"{type(self).__name__} takes neither sparse nor complex gradients; "
                        "create embeddings with sparse=False"
                    )
                found.append((layer, group, param))
        return found

    def buckets(self, options_of: Callable[[Group, Tensor], Options]) -> list[Bucket[Options]]:
        """Return the parameters of `with_gradients`, gathered for multi-tensor operations.

        `options_of(group, param)` gives all that a parameter's update reads besides tensors.
        Parameters with equal options share a bucket, even if their groups differ.
        """
        buckets: dict[Hashable, Bucket[Options]] = {}
        for layer, group, param in self.with_gradients():
            options = options_of(group, param)
            key = (param.device, param.dtype, options)
            bucket = buckets.get(key) or buckets.setdefault(key, Bucket(options))
            bucket.params.append(param)
            bucket.grads.append(cast(Tensor, param.grad))
            bucket.states.append(self.state[param])
            bucket.layers.append(layer)
        return list(buckets.values())

    def _layers(self) -> Iterator[tuple[Group, Iterable[Tensor]]]:
        for group in self.param_groups:
            if group.get("shared_norm"):
                yield group, group["params"]
            else:
                yield from ((group, [param]) for param in group["params"])
