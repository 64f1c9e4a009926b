"""The tasks of the rdd engine. Each is a pure function of its input, so Spark may run it twice.

A task takes its partition's index, which is the worker's rank, and its records as its last two
arguments.
"""

import pickle
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparkopt.algorithms.base import ReplicaPhase, Round
from sparkopt.comm import wire
from sparkopt.comm.collectives import (
    AllReduce,
    Collective,
    run_phase,
)
from sparkopt.data.chunk_groups import ChunkGroups, SpooledRows
from sparkopt.data.spool import Spool, unlabelled
from sparkopt.devices.flags import flags_set
from sparkopt.engines.rdd import batches
from sparkopt.engines.rdd.records import (
    Label,
    Message,
    Output,
    Records,
    ShuffleResults,
    to_driver,
    to_shards,
)
from sparkopt.engines.replicas import Attempt, TaskOutput
from sparkopt.engines.sums import SummedResults, Sums
from sparkopt.engines.timings import Timings
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.replica import Replica
from sparkopt.params.shard import Shard
from sparkopt.spark.broadcasts import Published
from sparkopt.spark.rdds import reduced

LayerKey = tuple[int, int, int]  # the shard that gets the total, which reduction, and the layer
LayerRow = tuple[np.ndarray, np.ndarray]  # one layer's sums and maxima


def on_replica(
    attempt: Attempt, published: Published | None, round_: Round[Any], rank: int, records: Records
) -> Output:
    plan = attempt.algorithm.plan
    phase, on_shards, _ = round_.phases(plan)
    assert phase is not None
    ran = _run(attempt, published, phase, rank, iter(records), phase.gathers)
    if on_shards:
        yield from to_shards(plan, rank, ran.sent, ran.timings)
    else:
        yield from to_driver(rank, Sums.of(plan, rank, ran.sent, ran.timings))
    if phase.changes_local:
        yield from Message(Label.STATE, rank, ran.local.state()).kept()


def until_gather(
    attempt: Attempt, published: Published | None, round_: Round[Any], rank: int, records: Records
) -> Output:
    phase = round_.phases(attempt.algorithm.plan).on_replicas
    assert phase is not None
    (collective,) = _run(attempt, published, phase, rank, iter(records), False).sent
    return Message(Label.SENT, rank, collective[0]).kept()


def _run(
    attempt: Attempt,
    published: Published | None,
    phase: ReplicaPhase,
    rank: int,
    records: Iterator[bytes],
    has_gathered: bool,
) -> TaskOutput:
    """The global model arrives first, then the worker's state, its rows, and what it gathered."""

    def gathered() -> list[Any]:
        return [m.content for m in sorted(wire.messages(records), key=attrgetter("sender"))]

    workers = attempt.algorithm.plan.workers
    reader = partial(batches.reader, attempt.order, phase.batches, rank, workers, records)
    states = (message.content for message in wire.messages(records))
    load = partial(_load, attempt, published, records)
    return attempt.run(phase, rank, load, states, reader, gathered if has_gathered else None)


def _load(
    attempt: Attempt, published: Published | None, records: Records, replica: Replica
) -> GlobalModel:
    """The driver's global model, or else the one whose parts come first."""
    if published is not None:
        (model,) = wire.messages(published)
        return model
    plan = attempt.algorithm.plan
    parts = islice(wire.messages(records), plan.workers)
    return GlobalModel.joined((part[1:] for part in parts), plan, replica.store.weights)


class _Ran(NamedTuple):
    shard: Shard
    part: GlobalModel  # this shard's, of the global model
    sent: list[Collective]
    timings: Timings
    for_driver: Sums  # what rank 0 got from the earlier phases


class _OwnPart(SummedResults):
    """For a shard's part of the global model, whose weights the shard has updated in place."""

    def all_gather(self, into: Tensor) -> Any:
        (shard,) = self.sums.weights.values()
        return shard.common


@dataclass(frozen=True)
class OnShard:
    """The tasks of a round's phase on the shards.

    A task cannot wait for others. So each one runs the phase from its start, answers the
    reductions that earlier stages have done, and stops at the next.
    """

    attempt: Attempt
    round_: Round[Any]
    index: int  # of the phase
    reductions: int = 0  # how many have been done

    def by_layer(self, rank: int, records: Records) -> Iterator[tuple[LayerKey, LayerRow]]:
        """The terms of the next reduction, keyed for `reduceByKey`."""
        statistics = self._run(rank, records).sent[-1]
        assert isinstance(statistics, AllReduce)
        sums, maxima = (table.numpy() for table in statistics)
        for layer in np.flatnonzero(sums.any(axis=1) | maxima.any(axis=1)).tolist():
            row = sums[layer], maxima[layer]
            for receiver in range(self.attempt.algorithm.plan.workers):
                yield (receiver, self.reductions, layer), row

    def finish(self, rank: int, records: Records) -> Output:
        """Once all the reductions are done. A round whose last phase changes shards ends here."""
        shard, part, sent, timings, for_driver = self._run(rank, records)
        plan, (_, on_shards, conclude) = shard.plan, self.round_.phases(shard.plan)
        changes_shard = on_shards[self.index].changes_shard
        if self.index < len(on_shards) - 1:
            yield from to_shards(plan, rank, sent, timings)
        else:
            sums = for_driver.add(Sums.of(plan, rank, sent, timings))
            if changes_shard:
                result = conclude(part, _OwnPart(plan, sums)), sums.timings
                yield from Message(Label.RESULT, rank, result).kept() if rank == 0 else ()
            else:
                yield from to_driver(rank, sums)
        if changes_shard:
            yield from kept_shard(rank, shard.state(), part)

    def _run(self, rank: int, records: Records) -> _Ran:
        algorithm, timings, done = self.attempt.algorithm, Timings(), iter(range(self.reductions))
        with timings.of("exchange"), flags_set(algorithm.plan.flags):
            results = ShuffleResults(records, timings, algorithm.plan.workers)
            labels = Label.STATE, Label.SHARED, Label.REST
            (state,), (shared,), (rest,) = map(results.take, labels)
            part = replace(rest, weights=shared.weights)
            shard = algorithm.open_shard(rank, algorithm.plan.split(part.weights, rank), state)
            rows = reduced(results.reduced, combine_rows)

        def all_reduce(statistics: AllReduce) -> AllReduce | None:
            if (due := next(done, None)) is None:
                return None
            sums, maxima = (np.zeros_like(table.numpy()) for table in statistics)
            for (_, reduction, layer), row in rows.items():
                if reduction == due:
                    sums[layer], maxima[layer] = row
            return AllReduce(torch.from_numpy(sums), torch.from_numpy(maxima))

        with timings.of("compute"), flags_set(algorithm.plan.flags):
            phase = self.round_.phases(algorithm.plan).on_shards[self.index]
            sent = run_phase(phase.run(shard, results), all_reduce)
        return _Ran(shard, part, sent, timings, results.for_driver())


def combine_rows(first: LayerRow, second: LayerRow) -> LayerRow:
    return first[0] + second[0], np.maximum(first[1], second[1])


def kept_shard(rank: int, state: Any, part: GlobalModel) -> Output:
    yield from Message(Label.STATE, rank, state).kept()
    yield from Message(Label.SHARED, rank, part.for_replicas()).kept()
    yield from Message(Label.REST, rank, replace(part, weights=torch.empty(0))).kept()


def sum_branch(node: int, records: Records) -> Output:
    """One node of the tree that sums for the driver."""
    return to_driver(node, ShuffleResults(records, Timings()).for_driver())


def first_state(output: Published, *_: Any) -> Iterator[tuple[int, bytes]]:
    yield from output


def visit_state(visit: Published, rank: int, records: Records) -> Iterator[bytes]:
    (function,), (message,) = wire.messages(visit), wire.messages(records)
    yield pickle.dumps(function(rank, message.content))


def evaluate(
    attempt: Attempt, published: Published | None, groups: ChunkGroups, rank: int, records: Records
) -> Iterator[bytes]:
    """The global model arrives first, then the pieces of the rows."""
    replica, _ = attempt.load(partial(_load, attempt, published, records := iter(records)))
    with closing(Spool()) as spool:
        for piece in records:
            spool.add(*unlabelled(piece))
        yield attempt.evaluate(replica, rank, SpooledRows(groups, spool).in_stored_order)
