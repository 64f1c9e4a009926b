"""Each collective on a process group. One is carried out when its result is asked for."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar

from torch import Tensor

from sparkopt.comm.background import Background
from sparkopt.comm.collectives import (
    AllGather,
    AllGatherObject,
    AllReduce,
    Collective,
    Cut,
    GatherObject,
    Keyed,
    ReduceByKey,
    ReduceCompressed,
    ReduceScatter,
    ReduceToDriver,
    Scattered,
    evenly,
)
from sparkopt.comm.compression import Codec
from sparkopt.comm.group import Group
from sparkopt.engines.barrier.overlap import Overlap
from sparkopt.params.plan import Plan
from sparkopt.params.store import ParameterStore

T = TypeVar("T")


def timed_exchange(method: Callable[..., T]) -> Callable[..., T]:
    @wraps(method)
    def timed(self: "GroupCollectives", *arguments: Any, **keywords: Any) -> T:
        began_at = time.perf_counter()
        result = method(self, *arguments, **keywords)
        self.seconds += time.perf_counter() - began_at
        return result

    return timed


class GroupCollectives:
    """The `ShardResults` and `DriverResults` of what a worker has `sent` in the current round.

    Sums are left in the tensors that were sent. Every worker sums the gradient's buckets last
    first, however many it begins during its backward pass, so overlap changes no bit of them.
    """

    def __init__(self, group: Group, plan: Plan, store: ParameterStore) -> None:
        self._group, self._plan, self._store = group, plan, store
        self._slices, self._cuts = plan.dense_slices(group.rank), list(map(_from_zero, plan.cuts))
        self.sent: list[Collective] = []
        self.seconds = 0.0  # spent in collectives
        self._begun = 0  # of the buckets, in the background
        self._overlap: Overlap | None = None
        if len(plan.cuts) > 1 and group.uses_network and not plan.shards_model:
            self._background = Background(group.device)
            self._overlap = Overlap(plan, store, self.begin_sum)

    def close(self) -> None:
        if self._overlap is not None:
            self._overlap.close()
            self._background.close()

    def begin_sum(self, bucket: slice) -> None:
        """Of the next one. Until `reduce_scatter`, nothing else may use the group."""
        self._begun += 1
        vector = self._store.buffer(bucket.stop)[bucket]
        self._background.run(partial(self._sum, vector, self._cuts[-self._begun]))

    @timed_exchange
    def all_to_all(self, objects: Sequence[Any]) -> list[Any]:
        return self._group.all_to_all(objects)

    @timed_exchange
    def all_gather_object(self, collective: AllGatherObject) -> list[Any]:
        return self._group.all_gather_objects(collective.item)

    @timed_exchange
    def all_reduce(self, statistics: AllReduce) -> AllReduce:
        return self._group.sums_and_maxima(statistics) if self._plan.sharded else statistics

    @timed_exchange
    def reduce_scatter(self) -> Scattered:
        (vector, on_host), plan, overlap = self._latest(ReduceScatter), self._plan, self._overlap
        tail = vector[plan.layout.dense_size :]
        if len(self._cuts) == 1 and plan.codec is None:  # one exchange, with the tail
            self._sum(vector, self._cuts[0])
        else:
            if overlap is not None:
                self._background.wait()
            begun, self._begun = self._begun, 0
            self._sum_first(len(self._cuts) - begun, vector)
            self._group.all_reduce(tail)
            if overlap is not None and self._group.anyone(overlap.is_stale):
                overlap.copy_again()
                self._sum_first(len(self._cuts), vector)
        if on_host is not None:
            self._group.all_reduce_on_host(on_host)
        return Scattered([vector[where] for where in self._slices], tail, on_host)

    @timed_exchange
    def reduce_by_key(self, topic: str) -> Keyed:
        (sent,) = (c for c in self.sent if isinstance(c, ReduceByKey) and c.topic == topic)
        return self._group.keyed_sums(sent.terms, sent.route)

    @timed_exchange
    def all_gather(self, into: Tensor) -> Any:
        shard, plan, group = self._latest(AllGather), self._plan, self._group
        if shard.values[0].untyped_storage().data_ptr() != into.untyped_storage().data_ptr():
            shard.write(into, self._slices)  # else it was updated in place
        for index, cut in enumerate(self._cuts if plan.cuts_dense else ()):
            bucket = into[plan.buckets[index]]
            if shard.updates is None:
                group.all_gather(bucket, cut)
            else:
                self._add_others(shard.updates[index].data, shard.updates[index].codec, bucket, cut)
        if plan.cuts_tables and plan.layout.tables:
            for rank, tables in enumerate(group.all_gather_objects(shard.rows)):
                for rows in tables if rank != group.rank else ():
                    rows.write(into)
        return shard.common

    @timed_exchange
    def reduce_to_driver(self) -> ReduceToDriver:
        """Every worker holds the global model, so every worker gets the sum."""
        vector, terms = self._latest(ReduceToDriver)
        self._group.all_reduce(vector)
        return ReduceToDriver(vector, None if terms is None else self._group.shared_sums(terms))

    @timed_exchange
    def gather_object(self) -> list[Any]:
        items = [sent.item for sent in self.sent if isinstance(sent, GatherObject)]
        return [item for theirs in self._group.all_gather_objects(items) for item in theirs]

    @property
    def part(self) -> slice:
        return self._plan.codec_cut[self._group.rank]

    @timed_exchange
    def reduce_compressed(self) -> Tensor:
        (vector, remainder), plan = self._latest(ReduceCompressed), self._plan
        assert plan.codec is not None
        self._group.sum_encoded(vector, plan.codec_cut, plan.codec, remainder)
        return vector[self.part]

    @timed_exchange
    def all_gather_parts(self, values: Tensor) -> Iterable[tuple[slice, Tensor]]:
        parts = self._group.all_gather_parts(values, self._group.all_gather_objects(len(values)))
        return zip(self._plan.codec_cut, parts, strict=True)

    def _latest(self, kind: type[T]) -> T:
        return next(sent for sent in reversed(self.sent) if isinstance(sent, kind))

    def _sum_first(self, buckets: int, vector: Tensor) -> None:
        for index in reversed(range(buckets)):
            self._sum(vector[self._plan.buckets[index]], self._cuts[index])

    def _sum(self, bucket: Tensor, cut: Cut) -> None:
        group, codec, has_owners = self._group, self._plan.codec, self._plan.cuts_dense
        if codec is None and has_owners:
            group.reduce_scatter(bucket, cut)
        elif codec is None:
            group.all_reduce(bucket)
        elif has_owners:
            group.sum_encoded(bucket, cut, codec)
        else:  # every worker needs the whole sum, which is rounded for the way back
            group.sum_encoded(bucket, cut := evenly(len(bucket), group.size), codec)
            data = codec.encode(bucket[cut[group.rank]])
            codec.add(data, bucket.zero_()[cut[group.rank]])
            self._add_others(data, codec, bucket, cut)

    def _add_others(self, encoded: Tensor, codec: Codec, flat: Tensor, cut: Cut) -> None:
        """Every worker sends the encoding of its slice, and adds the others' to theirs."""
        parts = self._group.all_gather_parts(encoded, [codec.length(len(flat[s])) for s in cut])
        for rank, (where, data) in enumerate(zip(cut, parts, strict=True)):
            if rank != self._group.rank:
                codec.add(data, flat[where])


def _from_zero(cut: Cut) -> Cut:
    return tuple(slice(part.start - cut[0].start, part.stop - cut[0].start) for part in cut)
