"""The collectives that an algorithm yields, and that each engine implements once.

An algorithm's phase is a generator. When it yields an `AllReduce` on the shards, or an
`AllGatherObject` on the replicas, it is resumed with the result. The result of any other collective
is read by a later phase, through the method of the same name in `ShardResults` or `DriverResults`.
So an engine may run each phase in another task.

"The driver" here is whoever holds the global model. On the barrier engine every worker does.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from sparkopt.comm.compression import Encoded

T = TypeVar("T")
Keyed = dict[Any, Tensor]
Cut = tuple[slice, ...]
"""For each rank, the slice of a vector that it owns."""


class AllReduce(NamedTuple):
    """Add `sums` over the shards, and take the largest `maxima`. Both have a row for each layer."""

    sums: Tensor
    maxima: Tensor


class AllGatherObject(NamedTuple):
    """Give every replica the `item` of each, by rank."""

    item: Any


class ReduceScatter(NamedTuple):
    """Sum each shard's slices of `vector` at that shard, and the tail after them at every shard.

    The slices travel in the plan's codec, if it has one. Connected workers whose vector is on a GPU
    sum a second tail `on_host`, which they can read without waiting for the GPU.
    """

    vector: Tensor
    on_host: Tensor | None = None


class Scattered(NamedTuple):
    """The sums that a `ReduceScatter` leaves at one shard."""

    slices: Sequence[Tensor]
    tail: Tensor
    on_host: Tensor | None = None


class ReduceByKey(NamedTuple):
    """Sum the terms that have equal keys, at the ranks that `route` gives for the key."""

    topic: str
    terms: Keyed
    route: Callable[[Any], Iterable[int]]


class Rows(NamedTuple):
    """New values for some rows of the table that lies at `where` in a flat vector."""

    where: slice
    rows: Tensor | slice
    values: Tensor

    def write(self, flat: Tensor) -> None:
        table = flat[self.where].view(-1, *self.values.shape[1:])
        if isinstance(self.rows, slice):
            table[self.rows] = self.values
        else:
            table.index_copy_(0, self.rows.to(flat.device), self.values.to(flat))


class AllGather(NamedTuple):
    """Join the shards' weights into one flat vector."""

    values: Sequence[Tensor]  # of this shard's slices of the dense parameters
    rows: Sequence[Rows]  # of its sparse parameters; other rows stay as they are
    common: Any = None  # an object that every shard has, for the driver
    updates: Sequence[Encoded] | None = None  # what `values` gained, which is shorter to send

    def write(self, flat: Tensor, slices: Sequence[slice]) -> None:
        for where, values in zip(slices, self.values, strict=True):
            flat[where] = values
        for rows in self.rows:
            rows.write(flat)


class ReduceToDriver(NamedTuple):
    """Sum `vector`, and `terms` by key, at the driver."""

    vector: Tensor
    terms: Keyed | None = None  # None on all workers, or on none


class ReduceCompressed(NamedTuple):
    """Sum a flat vector at the driver, after sending it in the plan's codec."""

    vector: Tensor
    remainder: Tensor | None  # is overwritten with what rounding left out


class GatherObject(NamedTuple):
    """Take `item` to the driver. A worker that has nothing to send need not yield it."""

    item: Any


Collective = (
    AllReduce
    | AllGatherObject
    | ReduceScatter
    | ReduceByKey
    | AllGather
    | ReduceToDriver
    | ReduceCompressed
    | GatherObject
)
Collectives = Generator[Collective, Any, None]
AllReduces = Generator[AllReduce, AllReduce, T]


class ShardResults(Protocol):
    """What earlier phases sent to one shard. All shards must read it in the same order."""

    def reduce_scatter(self) -> Scattered: ...

    def reduce_by_key(self, topic: str) -> Keyed: ...


class DriverResults(Protocol):
    """What the phases of a round sent to the driver."""

    def all_gather(self, into: Tensor) -> Any:
        """Fill the flat vector `into`, and give the shards' `common` object."""

    def reduce_to_driver(self) -> ReduceToDriver: ...

    def gather_object(self) -> list[Any]:
        """The items, by rank. Call it after one of the two methods above."""

    # Where several workers hold the global model, each does a part of the work on a compressed sum.

    @property
    def part(self) -> slice:
        """This holder's part of the flat vector."""

    def reduce_compressed(self) -> Tensor:
        """The sum in `part`. Call it after `reduce_to_driver`."""

    def all_gather_parts(self, values: Tensor) -> Iterable[tuple[slice, Tensor]]:
        """Each holder's `part`, with the `values` that it passed."""


def run_phase(
    phase: Generator[Any, Any, None],
    exchange: Callable[[Any], Any] | None = None,
    result: Any = None,
) -> list[Collective]:
    """Run one rank's phase, and give the collectives that it yielded for later.

    `exchange` carries out those that the phase waits for; without it the rank is the only one. If
    it gives None, the phase pauses and that collective comes last. To resume it, call this again
    with the `result`.
    """
    sent: list[Collective] = []
    while True:
        try:
            collective = phase.send(result)
        except StopIteration:
            return sent
        if not isinstance(collective, AllReduce | AllGatherObject):
            sent.append(collective)
            result = None
        elif (result := exchange(collective) if exchange else collective) is None:
            return [*sent, collective]


def run_until_gather(phase: Generator[Any, Any, None]) -> Any:
    """End a replica's phase at its `AllGatherObject`, and give the item."""
    with closing(phase):
        return next(phase).item


def run_in_turns(
    phases: Sequence[Generator[Any, Any, None]], reductions: int
) -> list[list[Collective]]:
    """`run_phase` for all the ranks in this process. Each runs as far as its next `AllReduce`."""
    sent: list[list[Any]] = [run_phase(phase, lambda _: None) for phase in phases]
    for _ in range(reductions):
        sums, maxima = map(torch.stack, zip(*map(list.pop, sent), strict=True))
        for collectives, phase in zip(sent, phases, strict=True):
            collectives += run_phase(phase, lambda _: None, AllReduce(sums.sum(0), maxima.amax(0)))
    return sent


def add_by_key(total: dict[Any, Any], terms: Mapping[Any, Any]) -> dict[Any, Any]:
    return total | {key: total[key] + term if key in total else term for key, term in terms.items()}


def evenly(size: int, ranks: int, start: int = 0) -> Cut:
    """Equal slices, of which the first few are one longer."""
    length, longer = divmod(size, ranks)
    return between([start + rank * length + min(rank, longer) for rank in range(ranks + 1)])


def between(boundaries: list[int]) -> Cut:
    return tuple(slice(start, stop) for start, stop in pairwise(boundaries))
