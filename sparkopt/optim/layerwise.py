"""Optimizers whose update needs a statistic of each whole layer, such as its norm."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparkopt.optim.precision import parameters_of


class Statistics(NamedTuple):
    """One row per layer. Across shards, `sums` are added and the largest `maxima` are kept."""

    sums: Tensor
    maxima: Tensor


@dataclass
class Bucket:
    """Parameters with a gradient that share a device, a dtype and `options`."""

    options: Any
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    def read(self, table: Tensor) -> Tensor:
        """The table's row for each parameter, on the parameters' device."""
        return table[self._index(table)].to(self.params[0].device)

    def add_to(self, table: Tensor, values: Tensor) -> None:
        """Add a row of `values` for each parameter to that parameter's row of the table."""
        index = self._index(table)
        if isinstance(index, slice):
            table[index] += values.to(table)
        else:
            table.index_add_(0, index, values.to(table))

    def _index(self, table: Tensor) -> slice | Tensor:
        first, stop = self.rows[0], self.rows[0] + len(self.rows)
        if self.rows == list(range(first, stop)):
            return slice(first, stop)
        return torch.tensor(self.rows).to(table.device, non_blocking=True)


class LayerwiseOptimizer(Optimizer):
    """A step in two halves, so that a layer can be cut across shards.

    `measure` gives the statistics of the elements held here, and `apply` updates those elements
    from the statistics of all shards. One process is the case of one shard. Both halves read only
    `param_groups` and `state`, and the shape of the statistics depends only on the groups.
    """

    def measure(self) -> Statistics:
        """Partial statistics, in at least float32. Parameters without a gradient add nothing."""
        raise NotImplementedError

    def apply(self, totals: Statistics) -> None:
        """Update the parameters that have a gradient."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.apply(self.measure())
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch reports anything else
            self._check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _check_options(self, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _options_of(self, group: dict[str, Any], param: Tensor) -> Hashable:
        """All that the update of `param` reads besides tensors. Equal values share a bucket."""
        raise NotImplementedError

    def _layers(self) -> Iterator[tuple[dict[str, Any], Iterable[Tensor]]]:
        """The group and the parameters of each row."""
        for group in self.param_groups:
            if group.get("shared_norm"):
                yield group, group["params"]
            else:
                yield from ((group, [param]) for param in group["params"])

    def _zeros(self, sums: int, maxima: int) -> Statistics:
        params = parameters_of(self)
        double = any(param.dtype == torch.float64 for param in params)
        table = torch.zeros(
            (sum(1 for _ in self._layers()), sums + maxima),
            dtype=torch.float64 if double else torch.float32,
            device=params[0].device if params else None,
        )
        return Statistics(table[:, :sums].contiguous(), table[:, sums:].contiguous())

    def _buckets(self) -> list[Bucket]:
        buckets: dict[Hashable, Bucket] = {}
        for row, (group, params) in enumerate(self._layers()):
            for param in params:
                grad = param.grad
                if grad is None:
                    continue
                if grad.layout != torch.strided or grad.is_complex():
                    raise ValueError(
                        f"{type(self).__name__} takes neither sparse nor complex gradients; "
                        "create embeddings with sparse=False"
                    )
                options = self._options_of(group, param)
                key = (param.device, param.dtype, options)
                bucket = buckets.get(key) or buckets.setdefault(key, Bucket(options))
                bucket.params.append(param)
                bucket.grads.append(grad)
                bucket.rows.append(row)
        return list(buckets.values())

    def _moments(self, bucket: Bucket, name: str) -> list[Tensor]:
        """The per-element state `name` of each parameter, which starts at zero."""
        moments = []
        for param in bucket.params:
            state = self.state[param]
            if name not in state:
                state[name] = torch.zeros_like(param)
            moments.append(state[name])
        return moments
