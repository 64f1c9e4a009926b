"""The tasks of the rdd engine. Each is a pure function of its input, so Spark may run it twice.

Records are labelled with their kind, and mail also with its sender, since it arrives in any order.
"""

import operator
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark import Broadcast, TaskContext

from sparkopt.cluster import frames
from sparkopt.data.feed import Feed, assemble, validation_batches
from sparkopt.data.order import Order, Slot
from sparkopt.data.spool import Spool, from_blob, to_blob
from sparkopt.optim import wire
from sparkopt.optim.layerwise import Statistics
from sparkopt.worker.block import Block, mean_state, run_block
from sparkopt.worker.device import task_device
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.replica import Replica
from sparkopt.worker.shard import Shard
from sparkopt.worker.summary import Summary, Tally

Frames = Iterable[bytes]
LayerTotals = dict[int, tuple[np.ndarray, np.ndarray]]

# Only caches: a task overwrites all of a replica's state before it uses it.
_plans: dict[str, Plan] = {}
_replicas: dict[tuple[str, torch.device], Replica] = {}
_CACHED_RUNS = 2


def _cached(cache: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    if key not in cache:
        while len(cache) >= _CACHED_RUNS:
            del cache[next(iter(cache))]
        cache[key] = make()
    return cache[key]


@dataclass(frozen=True)
class Run:
    """The handle that tasks carry."""

    name: str
    order: Order
    program: Broadcast
    pickled_plan: Broadcast

    @property
    def plan(self) -> Plan:
        return _cached(_plans, self.name, lambda: pickle.loads(self.pickled_plan.value))

    def replica(self, model: dict[str, Any]) -> Replica:
        device = task_device(TaskContext.get(), self.plan.device)
        replica: Replica = _cached(
            _replicas,
            (self.name, device),
            lambda: Replica(pickle.loads(self.program.value), self.plan, device),
        )
        replica.load(model["weights"], model["buffers"])
        return replica

    def forget(self, _: int, __: Frames) -> Iterator[bytes]:
        for key in [key for key in _replicas if key[0] == self.name]:
            del _replicas[key]
        torch.cuda.empty_cache()
        yield from ()


def record(kind: str, content: Any, sender: int = 0) -> bytes:
    return frames.labelled((kind, sender), wire.dumps(content))


def content_of(frame: bytes) -> Any:
    return wire.loads(frames.unlabelled(frame)[1])


class Inbox:
    def __init__(self, arrivals: Frames) -> None:
        self._payloads: defaultdict[str, dict[Any, memoryview]] = defaultdict(dict)
        for (kind, sender), payload in map(frames.unlabelled, arrivals):
            self._payloads[kind][sender] = payload

    def all(self, kind: str) -> Iterator[Any]:
        """In the order of their senders, so that sums are repeatable."""
        return (wire.loads(payload) for _, payload in sorted(self._payloads[kind].items()))

    def one(self, kind: str) -> Any:
        return next(self.all(kind), None)

    def chunk(self, number: int) -> pa.RecordBatch | None:
        blob = self._payloads["chunk"][number]
        return from_blob(blob) if len(blob) else None


def by_chunk(
    workers: int, _: int, pieces: Iterable[tuple[int, int, bytes]]
) -> Iterator[tuple[int, bytes]]:
    for worker, chunk, blob in pieces:
        yield chunk * workers + worker, blob


def assemble_chunk(number: int, _: int, blobs: Frames) -> Iterator[bytes]:
    rows = assemble(map(from_blob, blobs))
    yield frames.labelled(("chunk", number), b"" if rows is None else to_blob(rows))


def send_seed(seed: Broadcast, worker: int, *_: Any) -> Iterator[tuple[int, bytes]]:
    yield worker, seed.value


def lasting_state(_: int, kept: Frames) -> Iterator[bytes]:
    (content,) = map(content_of, kept)
    yield wire.dumps({key: content[key] for key in content.keys() - {"outbox", "weights"}})


def compute(
    run: Run, model: Broadcast, step: Step, slot: Slot, worker: int, arrivals: Frames
) -> dict[str, Any]:
    """A worker's forward and backward pass."""
    tally = Tally()
    with tally.timing("data"):
        inbox = Inbox(arrivals)
        packed = Feed(run.order, worker, run.plan.workers, inbox.chunk).batch(slot)
    with tally.timing("exchange"):
        published = wire.loads(model.value)
        replica = run.replica(published)
    with tally.timing("compute"):
        replica.post_gradient(packed, step, worker, published["loss_scale"])
        outbox: dict[str, Any] = {"message": replica.message.cpu(), "tally": tally}
        if replica.recorder is None or not step.posts_factors:
            return {"outbox": outbox}
        replica.recorder.residuals = {
            key: residual.to(replica.device)
            for key, residual in (inbox.one("local") or {}).get("residuals", {}).items()
        }
        outbox["factors"] = replica.post_factors(step, worker)
        return {"outbox": outbox, "residuals": replica.recorder.residuals}


def compute_and_keep(*arguments: Any) -> Iterator[bytes]:
    yield record("local", compute(*arguments))


def compute_and_send(run: Run, *arguments: Any) -> Iterator[tuple[int, bytes]]:
    *_, worker, _ = arguments
    return _slices(run.plan, worker, compute(run, *arguments)["outbox"])


def send_slices(run: Run, worker: int, kept: Frames) -> Iterator[tuple[int, bytes]]:
    return _slices(run.plan, worker, Inbox(kept).one("local")["outbox"])


def _slices(plan: Plan, worker: int, outbox: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
    message = outbox["message"]
    for owner, span in enumerate(plan.spans):
        content = (message[span], message[plan.layout.size :], outbox["tally"])
        yield owner, record("slice", content, worker)


def key_factors(run: Run, _: int, kept: Frames) -> Iterator[tuple[tuple[Any, ...], bytes]]:
    for key, message in Inbox(kept).one("local")["outbox"]["factors"].items():
        for owner in run.plan.factor_route(key):
            yield (owner, key), wire.dumps(message)


def add_packed(first: bytes, second: bytes) -> bytes:
    total = wire.loads(first) + wire.loads(second)
    return wire.dumps(total.coalesce() if total.is_sparse else total)


def gather_factors(_: int, totals: Iterable[tuple[tuple[Any, ...], bytes]]) -> Iterator[bytes]:
    yield record("factors", {key: wire.loads(total) for (_, key), total in totals})


def fold_factors(run: Run, step: Step, worker: int, arrivals: Frames) -> Iterator[bytes]:
    inbox = Inbox(arrivals)
    shard = _shard(run.plan, worker, inbox)
    yield _keep_shard(shard, shard.fold_factors(inbox.one("factors"), step))


def send_decompositions(run: Run, worker: int, kept: Frames) -> Iterator[tuple[int, bytes]]:
    parcels: defaultdict[int, dict[Any, torch.Tensor]] = defaultdict(dict)
    for key, decomposition in Inbox(kept).one("shard")["outbox"].items():
        for holder in run.plan.decomposition_route(key):
            parcels[holder][key] = decomposition
    for holder, parcel in parcels.items():
        yield holder, record("decompositions", parcel, worker)


class _Unanswered(Exception):
    """An update has reached a reduction that the cluster has not done yet."""


def _replay(
    run: Run, step: Step, known: Sequence[LayerTotals], worker: int, arrivals: Frames
) -> tuple[Shard, dict[str, Any]]:
    """Run the update from the start, answering its reductions with the totals known so far."""
    answers = iter(known)

    def answer(own: Statistics) -> Statistics:
        if (by_layer := next(answers, None)) is None:
            raise _Unanswered(own)
        totals = Statistics(torch.zeros_like(own.sums), torch.zeros_like(own.maxima))
        for layer, (sums, maxima) in by_layer.items():
            totals.sums.numpy()[layer], totals.maxima.numpy()[layer] = sums, maxima
        return totals

    plan, tally = run.plan, Tally()
    with tally.timing("exchange"):
        inbox = Inbox(arrivals)
        shard = _shard(plan, worker, inbox)
        for parcel in inbox.all("decompositions"):
            shard.curvature.decompositions |= parcel
        slices, summaries, tallies = zip(*inbox.all("slice"), strict=True)
        gradient, summary = reduce(operator.iadd, slices), reduce(operator.iadd, summaries)
    with tally.timing("compute"):
        shard.synchronous_update(gradient, Summary(summary, len(plan.layout.shapes)), step, answer)
    tally.add(tallies[0])
    report = {"summary": summary, "tally": tally, "loss_scale": shard.loss_scale}
    return shard, report if worker == 0 else {}


def measure(*arguments: Any) -> Iterator[tuple[int, tuple[np.ndarray, np.ndarray]]]:
    """A shard's partial statistics for the next reduction, keyed by layer."""
    try:
        _replay(*arguments)
    except _Unanswered as unanswered:
        sums, maxima = (table.numpy() for table in unanswered.args[0])
        for layer in np.flatnonzero(sums.any(axis=1) | maxima.any(axis=1)).tolist():
            yield layer, (sums[layer], maxima[layer])


def combine(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
    return first[0] + second[0], np.maximum(first[1], second[1])


def update(*arguments: Any) -> Iterator[bytes]:
    yield _keep_shard(*_replay(*arguments))


def publish(_: int, kept: Frames) -> Iterator[bytes]:
    shard = Inbox(kept).one("shard")
    yield wire.dumps((shard["weights"], shard["outbox"]))


def _shard(plan: Plan, worker: int, inbox: Inbox) -> Shard:
    kept = inbox.one("shard")
    return Shard(plan, worker, kept["weights"], kept["state"])


def _keep_shard(shard: Shard, outbox: Any) -> bytes:
    return record("shard", {"weights": shard.weights, "state": shard.state(), "outbox": outbox})


def local_steps(
    run: Run, model: Broadcast, block: Block, slots: Sequence[Slot], worker: int, arrivals: Frames
) -> Iterator[bytes]:
    """A block. The worker's own state arrives first, then the chunks in the order of their use."""
    tally, arrivals = Tally(), iter(arrivals)
    with tally.timing("exchange"):
        published = wire.loads(model.value)
        replica = run.replica(published)
        state = content_of(next(arrivals))["state"]
        state["optimizer"] = mean_state(published["state_totals"], state.get("optimizer", {}))
        shard = Shard(run.plan, worker, replica.weights, state)
    feed = Feed(run.order, worker, run.plan.workers, lambda n: Inbox([next(arrivals)]).chunk(n))
    terms = run_block(replica, shard, block, (partial(feed.batch, slot) for slot in slots), tally)
    outbox: dict[Any, Any] = terms | {("message",): replica.message}
    outbox |= {("seconds", name): seconds for name, seconds in tally.seconds.items()}
    yield record("local", {"state": shard.state(), "outbox": outbox})


def outbox_of(_: int, kept: Frames) -> Iterator[dict[Any, Any]]:
    yield from (content_of(frame)["outbox"] for frame in kept)


def averaged_span(run: Run, worker: int, kept: Frames) -> Iterator[bytes]:
    yield wire.dumps(_shard(run.plan, worker, Inbox(kept)).averaged_weights())


def averaged_term(
    run: Run, model: Broadcast, worker: int, kept: Frames
) -> Iterator[dict[str, torch.Tensor]]:
    plan, weights = run.plan, wire.loads(model.value)["weights"]
    shard = Shard(plan, worker, weights, Inbox(kept).one("local")["state"])
    yield {"weights": shard.averaged_weights().to(plan.layout.exchange_dtype) / plan.workers}


def evaluate(
    run: Run, model: Broadcast, chunks: int, rows: int, worker: int, pieces: Frames
) -> Iterator[bytes]:
    replica = run.replica(wire.loads(model.value))
    with closing(Spool()) as spool:
        for piece in pieces:
            spool.add(*frames.unlabelled(piece))
        yield pickle.dumps(replica.evaluate(validation_batches(spool, chunks, rows), worker))
