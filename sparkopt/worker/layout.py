"""The trained parameters as one flat vector, and the ways to cut it into shards."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

Cut = tuple[slice, ...]
"""For each worker, the slice of the flat vector that it updates."""


class ParameterPart(NamedTuple):
    """The part of one parameter that lies in a shard."""

    name: str
    position: int  # of the parameter in the layout
    in_parameter: slice
    in_shard: slice
    whole_shape: tuple[int, ...] | None  # None if the rest of the parameter lies elsewhere

    def of_shard(self, shard: Tensor) -> Tensor:
        values = shard[self.in_shard]
        return values if self.whole_shape is None else values.view(self.whole_shape)

    def of_parameter(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)[self.in_parameter] if self.whole_shape is None else tensor


@dataclass(frozen=True)
class Layout:
    """The names and shapes of the trained parameters, in the order of the flat vector."""

    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(map(math.prod, self.shapes.values()))]

    @property
    def size(self) -> int:
        return self.offsets[-1]

    @property
    def exchange_dtype(self) -> torch.dtype:
        """Sums over workers are never taken in half precision."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def exchange_bytes(self) -> int:
        return self.size * self.exchange_dtype.itemsize

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([tensors[name].detach().reshape(-1).cpu() for name in self.shapes])

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {part.name: part.of_shard(flat) for part in self.parts(slice(0, self.size))}

    def parts(self, shard: slice) -> Iterator[ParameterPart]:
        extents = zip(self.shapes.items(), pairwise(self.offsets), strict=True)
        for position, ((name, shape), (first, last)) in enumerate(extents):
            start, stop = max(first, shard.start), min(last, shard.stop)
            if start < stop:
                yield ParameterPart(
                    name,
                    position,
                    slice(start - first, stop - first),
                    slice(start - shard.start, stop - shard.start),
                    shape if (start, stop) == (first, last) else None,
                )

    def uncut(self, workers: int) -> Cut:
        """Every worker updates everything."""
        return (slice(0, self.size),) * workers

    def even_cut(self, shards: int) -> Cut:
        """BigDL's cut: equal shards that ignore layers, the first few one value longer."""
        length, longer = divmod(self.size, shards)
        return _between([shard * length + min(shard, longer) for shard in range(shards + 1)])

    def layer_cut(self, shards: int) -> Cut:
        """The even cut, each boundary moved to the nearest one between two modules."""
        modules = [name.rpartition(".")[0] for name in self.shapes]
        changes = (i for i in range(1, len(modules)) if modules[i] != modules[i - 1])
        edges = [0, *(self.offsets[i] for i in changes), self.size]

        def nearest(offset: int) -> int:
            after = bisect_left(edges, offset)
            return min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - offset))

        return _between([0, *(nearest(shard.stop) for shard in self.even_cut(shards))])


def _between(boundaries: list[int]) -> Cut:
    return tuple(slice(start, stop) for start, stop in pairwise(boundaries))
