"""The tasks of the rdd engine. Each is a pure function of its input, so Spark may run it twice.

A task takes its partition's index, which is the worker's rank, and its records as its last two
arguments. A `Producer` runs a phase, and the task around it decides where the output goes.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark import Broadcast, TaskContext

from sparkopt.cluster import rdds
from sparkopt.data.feed import Feed, assemble, validation_batches
from sparkopt.data.order import BatchAddress, Order
from sparkopt.data.spool import Spool, from_blob, to_blob
from sparkopt.engines.rdd.records import Output, ShuffleInbox, Trailer, addressed
from sparkopt.optim import wire
from sparkopt.optim.layerwise import Statistics
from sparkopt.strategies.exchanges import Share, SumAtDriver, add_by_key, advance, alone
from sparkopt.strategies.strategy import ReplicaPhase, ShardPhase, Strategy, Worker
from sparkopt.worker.device import task_device
from sparkopt.worker.model import GlobalModel
from sparkopt.worker.replica import Replica
from sparkopt.worker.timings import Timings

Records = Iterable[bytes]
Producer = Callable[[int, Records], Output]
LayerRow = tuple[np.ndarray, np.ndarray]  # one layer's sums and maxima
Term = tuple[SumAtDriver, Trailer]

# Only caches: a task overwrites all of a replica's state before it uses it.
_strategies: dict[str, Strategy] = {}
_replicas: dict[tuple[str, torch.device], Replica] = {}
_CACHED_ATTEMPTS = 2


def _cached(cache: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    if key not in cache:
        while len(cache) >= _CACHED_ATTEMPTS:
            del cache[next(iter(cache))]
        cache[key] = make()
    return cache[key]


@dataclass(frozen=True)
class Attempt:
    """The handle through which a task finds what the Python worker has cached, or loads it."""

    name: str
    order: Order
    program: Broadcast
    pickled_strategy: Broadcast

    @property
    def strategy(self) -> Strategy:
        return _cached(_strategies, self.name, lambda: pickle.loads(self.pickled_strategy.value))

    def replica(self, model: GlobalModel) -> Replica:
        plan = self.strategy.plan
        task: Any = TaskContext.get()
        device = task_device(task, plan.device)
        key = (self.name, device)
        if key in _replicas and not _replicas[key].changes.can_load(model):
            del _replicas[key]
        replica: Replica = _cached(
            _replicas, key, lambda: Replica(self.program.value, plan, device, task.cpus() > 1)
        )
        replica.load(model)
        return replica

    def forget(self, _: int, __: Records) -> Iterator[bytes]:
        for key in [key for key in _replicas if key[0] == self.name]:
            del _replicas[key]
        torch.cuda.empty_cache()
        yield from ()


def on_replica(
    attempt: Attempt, published: Broadcast, phase: ReplicaPhase, rank: int, records: Records
) -> Output:
    """The worker's own state arrives first, if the phase reads it, then the chunks in turn."""
    strategy, records, timings = attempt.strategy, iter(records), Timings()
    with timings.of("exchange"):
        model = wire.loads(published.value)
        replica = attempt.replica(model)
        state = Output.from_record(next(records)).state if phase.reads_local else None
        local = strategy.open_local(rank, replica, state)
    feed = Feed(attempt.order, rank, strategy.plan.workers, lambda _: _rows(next(records)))

    batches = set(phase.batches)

    def rows_of(batch: BatchAddress) -> pa.RecordBatch | None:
        with timings.of("data"):
            return feed.batch(batch) if batch in batches else None

    with timings.of("compute"):
        sent = advance(phase.run(Worker(rank, replica, model, local, rows_of)), alone)
    return Output(local.state() if phase.changes_local else None, None, sent, timings)


def on_shard(
    attempt: Attempt,
    phase: ShardPhase,
    reduced: Sequence[dict[int, LayerRow]],
    rank: int,
    records: Records,
) -> Output:
    """Run the phase from the kept state, up to the first reduction that is not among `reduced`."""
    answers, timings = iter(reduced), Timings()

    def totals_of(own: Statistics) -> Statistics | None:
        if (by_layer := next(answers, None)) is None:
            return None
        totals = Statistics(torch.zeros_like(own.sums), torch.zeros_like(own.maxima))
        for layer, (sums, maxima) in by_layer.items():
            totals.sums.numpy()[layer], totals.maxima.numpy()[layer] = sums, maxima
        return totals

    with timings.of("exchange"):
        inbox = ShuffleInbox(records, timings)
        kept = inbox.kept()
        assert kept.segments is not None
        shard = attempt.strategy.open_shard(rank, kept.segments, kept.state)
    with timings.of("compute"):
        sent = advance(phase.run(shard, inbox), totals_of)
    return Output(shard.state(), shard.segments, sent, timings, inbox.trailers())


def kept_output(_: int, records: Records) -> Output:
    """The `Producer` for a phase that has run, and whose output is cached."""
    (record,) = records
    return Output.from_record(record)


def keep(produce: Producer, rank: int, records: Records) -> Iterator[bytes]:
    yield produce(rank, records).to_record()


def send(
    attempt: Attempt, produce: Producer, rank: int, records: Records
) -> Iterator[tuple[int, bytes]]:
    yield from addressed(attempt.strategy.plan, rank, produce(rank, records))


def by_layer(produce: Producer, rank: int, records: Records) -> Iterator[tuple[int, LayerRow]]:
    """The statistics at which a shard's phase has stopped, keyed for `reduceByKey`."""
    statistics = produce(rank, records).sent[-1]
    assert isinstance(statistics, Statistics)
    sums, maxima = (table.numpy() for table in statistics)
    for layer in np.flatnonzero(sums.any(axis=1) | maxima.any(axis=1)).tolist():
        yield layer, (sums[layer], maxima[layer])


def combine_rows(first: LayerRow, second: LayerRow) -> LayerRow:
    return first[0] + second[0], np.maximum(first[1], second[1])


def shared(produce: Producer, rank: int, records: Records) -> Iterator[bytes]:
    output = produce(rank, records)
    share = output.sent[-1]
    assert isinstance(share, Share)
    share = share._replace(note=None) if rank else share
    yield wire.dumps((share, output.earlier.add(output.trailer(rank))))


def term(produce: Producer, rank: int, records: Records) -> Iterator[Term]:
    output = produce(rank, records)
    sent = output.sent[-1]
    assert isinstance(sent, SumAtDriver)
    yield sent._replace(vector=sent.vector.cpu()), output.earlier.add(output.trailer(rank))


def add_terms(total: Term | None, other: Term | None) -> Term | None:
    if total is None or other is None:
        return total or other
    (ours, trailer), (theirs, more) = total, other
    terms = None if ours.terms is None else add_by_key(ours.terms, theirs.terms or {})
    return SumAtDriver(ours.vector + theirs.vector, terms), trailer.add(more)


def state_of(rank: int, records: Records) -> Iterator[bytes]:
    yield wire.dumps(kept_output(rank, records).state)


def send_first_state(record: Broadcast, rank: int, *_: Any) -> Iterator[tuple[int, bytes]]:
    yield rank, record.value


def by_chunk(
    workers: int, _: int, pieces: Iterable[tuple[int, int, bytes]]
) -> Iterator[tuple[int, bytes]]:
    for rank, chunk, blob in pieces:
        yield chunk * workers + rank, blob


def assemble_chunk(_: int, blobs: Records) -> Iterator[bytes]:
    rows = assemble(map(from_blob, blobs))
    yield b"none" if rows is None else to_blob(rows)


def _rows(chunk: bytes) -> pa.RecordBatch | None:
    return None if chunk == b"none" else from_blob(chunk)


def evaluate(
    attempt: Attempt, published: Broadcast, chunks: int, rank: int, pieces: Records
) -> Iterator[bytes]:
    replica = attempt.replica(wire.loads(published.value))
    with closing(Spool()) as spool:
        for piece in pieces:
            spool.add(*rdds.unlabelled(piece))
        batches = validation_batches(spool, chunks, attempt.order.lanes(rank, replica.plan.workers))
        yield pickle.dumps(replica.evaluate(batches, rank, attempt.order.batch_size))
