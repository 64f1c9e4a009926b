"""The collectives as terms that are summed by key, for a driver that holds the global model.

The local engine sums them in its process, and the rdd engine in a tree of tasks. The dataframe
engine cuts each worker's terms into parts, and has a task sum each part.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sparkopt.comm.collectives import (
    AllGather,
    Collective,
    GatherObject,
    Keyed,
    ReduceByKey,
    ReduceCompressed,
    ReduceScatter,
    ReduceToDriver,
    Scattered,
)
from sparkopt.comm.compression import Encoded, add_term, sendable
from sparkopt.engines.timings import Timings
from sparkopt.params.plan import Plan

_DENSE, _TAIL, _BY_KEY = range(3)  # topics, beside those of `ReduceByKey`


@dataclass
class Sums:
    """One worker's terms, or the total of several."""

    terms: dict[Any, dict[Any, Tensor | Encoded]] = field(default_factory=dict)  # by topic and key
    routes: dict[str, Callable[[Any], Iterable[int]]] = field(default_factory=dict)
    weights: dict[int, AllGather] = field(default_factory=dict)  # by rank
    objects: dict[int, list[Any]] = field(default_factory=dict)  # of `GatherObject`, by rank
    timings: Timings = field(default_factory=Timings)  # of rank 0 alone

    @classmethod
    def of(
        cls,
        plan: Plan,
        rank: int,
        sent: Sequence[Collective],
        timings: Timings | None = None,
        part: int | None = None,
    ) -> Self:
        """All that a worker sent, or one `part` of as many as there are workers."""
        sums = cls(timings=timings) if timings and not rank and not part else cls()
        where = slice(None) if part is None else plan.codec_cut[part]

        def piece(vector: Tensor) -> dict[Any, Tensor | Encoded]:
            return {part: vector if part is None else vector.tensor_split(plan.workers)[part]}

        def chosen(terms: Keyed) -> dict[Any, Tensor | Encoded]:
            return {k: t for k, t in terms.items() if part in (None, _hash(k) % plan.workers)}

        for collective in sent:
            match collective:
                case ReduceScatter(vector):
                    dense, tail = vector.tensor_split([plan.layout.dense_size])
                    sums.terms[_DENSE] = {part: sendable(plan.codec, dense[where])}
                    sums.terms[_TAIL] = piece(tail)
                case ReduceCompressed(vector, remainder):
                    left_out = None if remainder is None else remainder[where]
                    sums.terms[_DENSE] = {part: sendable(plan.codec, vector[where], left_out)}
                case ReduceToDriver(vector, terms):
                    sums.terms[_TAIL], sums.terms[_BY_KEY] = piece(vector), chosen(terms or {})
                case ReduceByKey(topic, terms, route):
                    sums.terms[topic], sums.routes[topic] = chosen(terms), route
                case AllGather():
                    sums.weights[rank] = collective
                case GatherObject(item):
                    sums.objects.setdefault(rank, []).extend([] if part else [item])
                case _:
                    raise TypeError(f"{type(collective).__name__} cannot be summed for later")
        return sums

    def add(self, other: Self) -> Self:
        """In place, and in the memory of the first term under each key."""
        for topic, terms in other.terms.items():
            totals = self.terms.setdefault(topic, {})
            for key, term in terms.items():
                totals[key] = _plus(totals.get(key), term)
        self.routes |= other.routes
        self.weights |= other.weights
        for rank, items in other.objects.items():
            self.objects.setdefault(rank, []).extend(items)
        self.timings.add(other.timings)
        return self

    def take(self, topic: Any) -> Keyed:
        return {key: add_term(None, total) for key, total in self.terms.pop(topic, {}).items()}


class SummedResults:
    """The `DriverResults` of a round, from the total of what the workers sent."""

    part = slice(None)

    def __init__(self, plan: Plan, sums: Sums) -> None:
        self.plan, self.sums = plan, sums
        self.dense, self.tail = (_joined(sums.take(topic)) for topic in (_DENSE, _TAIL))

    def all_gather(self, into: Tensor) -> Any:
        for rank, shard in self.sums.weights.items():
            shard.write(into, self.plan.dense_slices(rank))
        return self.sums.weights[0].common

    def reduce_to_driver(self) -> ReduceToDriver:
        return ReduceToDriver(self.tail, self.sums.take(_BY_KEY))

    def gather_object(self) -> list[Any]:
        return [item for _, items in sorted(self.sums.objects.items()) for item in items]

    def reduce_compressed(self) -> Tensor:
        return self.dense

    def all_gather_parts(self, values: Tensor) -> Iterable[tuple[slice, Tensor]]:
        return [(self.part, values)]


class ResultsOfShard(NamedTuple):
    """One rank's `ShardResults` among them."""

    results: SummedResults
    rank: int

    def reduce_scatter(self) -> Scattered:
        results = self.results
        slices = results.plan.dense_slices(self.rank)
        return Scattered([results.dense[where] for where in slices], results.tail)

    def reduce_by_key(self, topic: str) -> Keyed:
        terms, route = self.results.sums.terms[topic], self.results.sums.routes[topic]
        return {key: add_term(None, sum_) for key, sum_ in terms.items() if self.rank in route(key)}


def _plus(total: Tensor | Encoded | None, term: Tensor | Encoded) -> Tensor | Encoded:
    if total is None:
        return term
    if isinstance(total, Tensor) and total.is_sparse:  # which cannot take a dense term in place
        return add_term(None, term) + total
    return add_term(add_term(None, total), term)


def _hash(key: Any) -> int:
    """Python's own hash of a string differs between processes."""
    return zlib.crc32(repr(key).encode())


def _joined(parts: Keyed) -> Tensor:
    vectors = [parts[part] for part in sorted(parts)] or [torch.empty(0)]
    return torch.cat(vectors) if len(vectors) > 1 else vectors[0]
