"""The trained parameters as one flat vector, and the ways to cut it into shards.

The vector is a sequence of segments: first all dense parameters, then each table. A table is a
parameter whose gradient names a few rows, so it is exchanged by row and cut between rows.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import accumulate, islice
from typing import NamedTuple

import torch
from torch import Tensor

from sparkopt.comm.collectives import Cut, between, evenly

# In values. Each bucket is one more exchange, with a message for each of the other workers.
_SMALLEST_BUCKET, _SMALLEST_SLICE, _MOST_BUCKETS = 1 << 20, 1 << 16, 8


class ParameterPart(NamedTuple):
    """The part of one parameter that lies in a slice of the flat vector."""

    name: str
    in_parameter: slice
    in_shard: slice
    shape: tuple[int, ...]  # the parameter's, that of some of a table's rows, or flat
    is_whole: bool

    def of_shard(self, shard: Tensor) -> Tensor:
        return shard[self.in_shard].view(self.shape)

    def of_parameter(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_whole else tensor.reshape(-1)[self.in_parameter].view(self.shape)


@dataclass(frozen=True)
class Layout:
    """The names and shapes of the trained parameters, in the order of the flat vector."""

    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype  # which holds every value of every parameter
    narrow: dict[str, torch.dtype] = field(default_factory=dict)  # those of another dtype
    tables: tuple[str, ...] = ()  # the last names in `shapes`
    alignment: int = 1  # zeros fill each dense parameter up to a multiple of so many values

    @cached_property
    def offsets(self) -> list[int]:
        sizes = ((name, math.prod(shape)) for name, shape in self.shapes.items())
        filled = (n if name in self.tables else n + -n % self.alignment for name, n in sizes)
        return [0, *accumulate(filled)]

    @cached_property
    def extents(self) -> dict[str, slice]:
        starts = zip(self.shapes.items(), self.offsets, strict=False)
        return {name: slice(start, start + math.prod(shape)) for (name, shape), start in starts}

    @cached_property
    def size(self) -> int:
        return self.offsets[-1]

    @cached_property
    def dense_size(self) -> int:
        return self.offsets[-1 - len(self.tables)]

    @cached_property
    def exchange_dtype(self) -> torch.dtype:
        """Sums over workers are never taken in half precision."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def exchange_bytes(self) -> int:
        return self.size * self.exchange_dtype.itemsize

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        dtype = reduce(torch.promote_types, (tensors[name].dtype for name in self.shapes))
        flat = torch.zeros(self.size, dtype=dtype, device="cpu")
        for name, view in self.views(flat).items():
            view.copy_(tensors[name].detach())
        return flat

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return self.views_of([slice(0, self.size)], [flat])

    def views_of(self, slices: Sequence[slice], values: Sequence[Tensor]) -> dict[str, Tensor]:
        """By parameter, from the values of some slices of the flat vector."""
        pairs = zip(slices, values, strict=True)
        return {p.name: p.of_shard(vector) for where, vector in pairs for p in self.parts(where)}

    def round(self, flat: Tensor) -> None:
        """Give each narrow parameter the nearest values that its own dtype has."""
        for name, dtype in self.narrow.items():
            flat[self.extents[name]] = flat[self.extents[name]].to(dtype)

    def parts(self, shard: slice) -> Iterator[ParameterPart]:
        first, last = bisect_right(self.offsets, shard.start), bisect_left(self.offsets, shard.stop)
        for name, extent in islice(self.extents.items(), first - 1, last):
            start, stop = max(extent.start, shard.start), min(extent.stop, shard.stop)
            if start < stop:
                shape, is_whole = self.shapes[name], (start, stop) == (extent.start, extent.stop)
                yield ParameterPart(
                    name,
                    slice(start - extent.start, stop - extent.start),
                    slice(start - shard.start, stop - shard.start),
                    shape if is_whole else (-1, *shape[1:]) if name in self.tables else (-1,),
                    is_whole,
                )

    def uncut(self, workers: int) -> Cut:
        """Every worker updates all the dense parameters."""
        return (slice(0, self.dense_size),) * workers

    def buckets(self, workers: int) -> tuple[slice, ...]:
        """Runs of whole dense parameters, in which a gradient can leave while it is being made."""
        edges = [size := self.dense_size]
        smallest = max(_SMALLEST_BUCKET, workers * _SMALLEST_SLICE, size // _MOST_BUCKETS)
        for offset in reversed(self.offsets):
            if offset and edges[-1] - offset >= smallest:
                edges.append(offset)
        return between([0, *reversed(edges)])

    def layer_cut(self, shards: int) -> Cut:
        """Equal shards, with each boundary moved to the nearest one between two modules."""
        modules = [name.rpartition(".")[0] for name in self.shapes if name not in self.tables]
        changes = (i for i in range(1, len(modules)) if modules[i] != modules[i - 1])
        edges = [0, *(self.offsets[i] for i in changes), self.dense_size]

        def nearest(offset: int) -> int:
            after = bisect_left(edges, offset)
            return min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - offset))

        return between([0, *(nearest(shard.stop) for shard in evenly(self.dense_size, shards))])

    def row_cuts(self, shards: int) -> tuple[Cut, ...]:
        """Each parameter between its rows, where `torch.chunk` would cut it."""

        def cut(name: str, rows: int) -> Cut:
            edges = (min(shard * -(-rows // shards), rows) for shard in range(shards + 1))
            return tuple(self.of_rows(name, part) for part in between(list(edges)))

        return tuple(cut(name, shape[0]) for name, shape in self.shapes.items())

    def of_rows(self, table: str, rows: slice) -> slice:
        """Where some rows of a table lie in the flat vector."""
        first, width = self.extents[table].start, math.prod(self.shapes[table][1:])
        return slice(first + rows.start * width, first + rows.stop * width)


def is_channels_last(tensor: Tensor) -> bool:
    """Such a parameter cannot be a view of the flat vector."""
    has_channels = tensor.layout == torch.strided and tensor.dim() in (4, 5)
    return has_channels and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()
