"""The driver's side of the rdd engine, which turns each round into short Spark jobs.

The global model is broadcast, sums between workers are shuffles, statistics are summed by layer
with `reduceByKey`, and the driver collects or aggregates the outcome. State is never changed in
place: a phase makes a new cached RDD, so a retried task cannot apply an update twice.
"""

import logging
import math
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pyspark import RDD, Broadcast, SparkContext
from torch import Tensor

from sparkopt.cluster import interrupts, rdds, resources
from sparkopt.data.dataset import Dataset, by_worker
from sparkopt.engines.engine import Engine, EngineOptions, FitContext, Result
from sparkopt.engines.rdd import tasks
from sparkopt.engines.rdd.records import Output, Trailer
from sparkopt.errors import ClusterError, SparkOptError
from sparkopt.optim import wire
from sparkopt.strategies.exchanges import SumAtDriver
from sparkopt.strategies.strategy import (
    Footprint,
    Placement,
    ReplicaPhase,
    Round,
    ShardPhase,
    Strategy,
)
from sparkopt.worker.evaluation import Evaluation
from sparkopt.worker.model import GlobalModel
from sparkopt.worker.pickling import pack_for_workers
from sparkopt.worker.plan import Plan
from sparkopt.worker.state import LocalState, UpdateState
from sparkopt.worker.timings import Timings

logger = logging.getLogger("sparkopt")

_FAN_IN = 4  # of the aggregation tree, at whose root the driver receives at most one more

Kind = Literal["local", "shard"]


class _Kept(NamedTuple):
    """Each worker's state of one kind, and the owner of all that this RDD refers to."""

    states: RDD
    owner: ExitStack


class _Stage(NamedTuple):
    """A phase that is yet to run, or to be read from the cache."""

    source: RDD
    produce: tasks.Producer


class RddEngine(Engine):
    """Holds the global model on the driver, and the workers' state in cached RDDs."""

    def __init__(self, fit: FitContext, strategy: Strategy) -> None:
        super().__init__(fit, strategy)
        self._context = fit.jobs.context
        self._lasting = ExitStack()  # released at close
        self._passing = ExitStack()  # released when the jobs under way end
        self._kept: dict[Kind, _Kept] = {}
        self._chunks: dict[int, RDD] = {}

    @staticmethod
    def check_cluster(
        context: SparkContext, options: EngineOptions, workers: int, footprint: Footprint
    ) -> None:
        _check_record(footprint.kept, "weights and their state", footprint.cure)
        aggregated = min(workers, _FAN_IN + 1) * footprint.summed
        largest = max(footprint.shared, footprint.fetched, aggregated)
        resources.check_result_size(context, int(largest))
        if str(context.getConf().get("spark.python.worker.reuse", "true")).lower() == "false":
            logger.warning(
                "spark.python.worker.reuse is false, so every task starts Python and imports "
                'torch, and a step takes many seconds; set it to true, or use engine="barrier".'
            )

    @staticmethod
    def workers_after_loss(context: SparkContext, options: EngineOptions, workers: int) -> int:
        return workers  # the partitions take turns on whatever slots remain

    def start(self, placement: Placement) -> None:
        fit, plan, self._model = self.fit, self.plan, placement.model
        strategy = self._broadcast(pack_for_workers(self.strategy), self._lasting)
        self._attempt = tasks.Attempt(uuid.uuid4().hex, fit.order, fit.program, strategy)
        self._lasting.callback(self._free_devices)

        if fit.training is not None:
            chunk = fit.training.total_bytes / fit.order.chunks / plan.workers
            _check_record(chunk, "rows of one chunk", "lower batch_size, raise num_workers")
            self._training = self._deal(fit.training, by_chunk=True)
        if fit.validation is not None:
            self._validation = self._deal(fit.validation, by_chunk=False)

        weights, local, shard = self._model.weights, placement.local, placement.shard
        with self._jobs("place the state"):
            if local is not None:
                self._place("local", lambda rank: Output(local(rank)))
            if shard is not None:
                self._place("shard", lambda rank: Output(shard(rank), plan.segments(weights, rank)))

    def run(self, rounds: Sequence[Round[Result]]) -> tuple[list[Result], Timings]:
        results, timings = [], Timings()
        for round_ in rounds:
            with self._jobs(round_.description):
                outcome = _JobOutcome(self._stages(round_), self.plan)
                results.append(round_.conclude(self.plan, self._model, outcome))
            timings.add(outcome.trailer.timings)
        return results, timings

    def evaluate(self, weights: Round[Tensor] | None) -> list[Evaluation]:
        model = self._model
        if weights is not None:
            model = replace(model, weights=self.run([weights])[0][0])
        with self._jobs("validate"):
            published = self._publish(model, self._passing)
            task = partial(tasks.evaluate, self._attempt, published, self.fit.validation_chunks)
            return list(map(pickle.loads, rdds.apply(self._validation, task).collect()))

    def model(self) -> GlobalModel:
        return self._model

    def local_state(self, rank: int) -> LocalState:
        return self._fetch("local", rank)

    def shard_state(self, rank: int) -> UpdateState:
        return self._fetch("shard", rank)

    def close(self) -> None:
        with self._lasting, self._passing:
            while self._kept:
                self._kept.popitem()[1].owner.close()

    def _stages(self, round_: Round[Any]) -> _Stage | None:
        """Chain the phases through shuffles, and give the last, if there is one."""
        stage: _Stage | None = None
        deliveries: list[RDD] = []
        for phase in round_.phases(self.plan):
            if stage is not None:
                send = partial(tasks.send, self._attempt, stage.produce)
                deliveries.append(self._deliver(stage.source, send, self._passing))
            if isinstance(phase, ReplicaPhase):
                stage = self._on_replicas(phase)
            else:
                stage = self._on_shards(phase, deliveries)
        return stage

    def _on_replicas(self, phase: ReplicaPhase) -> _Stage:
        inputs = [self._chunk(number) for number, _ in groupby(b.chunk for b in phase.batches)]
        if phase.reads_local:
            inputs.insert(0, self._kept["local"].states)
        owner = ExitStack() if phase.changes_local else self._passing
        produce = partial(tasks.on_replica, self._attempt, self._publish(self._model, owner), phase)
        stage = _Stage(rdds.side_by_side(*inputs), produce)
        return self._cache("local", stage, owner) if phase.changes_local else stage

    def _on_shards(self, phase: ShardPhase, deliveries: list[RDD]) -> _Stage:
        """A task cannot wait for other tasks, so each reduction takes a job of its own."""
        source = rdds.merge(self._kept["shard"].states, *deliveries)
        reduced: tuple[dict[int, tasks.LayerRow], ...] = ()
        for _ in range(phase.reductions):
            produce = partial(tasks.on_shard, self._attempt, phase, reduced)
            rows = rdds.pipe(source, partial(tasks.by_layer, produce))
            totals = rdds.own_shuffle(rows.reduceByKey(tasks.combine_rows, 1), self._passing)
            reduced += (dict(totals.collect()),)
        stage = _Stage(source, partial(tasks.on_shard, self._attempt, phase, reduced))
        return self._cache("shard", stage, ExitStack()) if phase.changes_shard else stage

    def _cache(self, kind: Kind, stage: _Stage, owner: ExitStack) -> _Stage:
        outputs = rdds.apply(stage.source, partial(tasks.keep, stage.produce))
        return _Stage(self._keep(kind, outputs, owner), tasks.kept_output)

    def _keep(self, kind: Kind, states: RDD, owner: ExitStack) -> RDD:
        """Make `states` the current ones. Those before are released when the jobs end."""
        rdds.pin(states, owner)
        if kind in self._kept:
            self._passing.push(self._kept[kind].owner)
        self._kept[kind] = _Kept(states, owner)
        return states

    def _place(self, kind: Kind, first: Callable[[int], Output]) -> None:
        """Send each worker its first state, holding only one at a time on the driver."""
        deliveries = []
        for rank in range(self.plan.workers):
            record = self._broadcast(first(rank).to_record(), self._passing)
            send = partial(tasks.send_first_state, record, rank)
            deliveries.append(self._deliver(self._context.parallelize([], 1), send, self._passing))
        rdds.materialise(self._keep(kind, rdds.merge(*deliveries), ExitStack()))

    def _fetch(self, kind: Kind, rank: int) -> Any:
        with self._jobs(f"fetch the state of worker {rank}"):
            one = rdds.select(self._kept[kind].states, [rank])
            return wire.loads(rdds.apply(one, tasks.state_of).collect()[0])

    def _deal(self, dataset: Dataset, by_chunk: bool) -> RDD:
        """Shuffle the rows now, since that may take far longer than a step is allowed to."""
        workers = self.plan.workers
        address = partial(tasks.by_chunk, workers) if by_chunk else partial(by_worker, dataset.name)
        partitions = workers * (dataset.order.chunks if by_chunk else 1)
        dealt = self._deliver(dataset.pieces(workers), address, self._lasting, partitions)
        with self.fit.jobs.named(f"deal the {dataset.name} data"):
            rdds.materialise(rdds.select(dealt, [0]))
        return dealt

    def _chunk(self, number: int) -> RDD:
        """Each worker's sorted rows of a chunk, cached where they are first used."""
        if number not in self._chunks:
            first = number * self.plan.workers
            pieces = rdds.select(self._training, range(first, first + self.plan.workers))
            chunk = rdds.apply(pieces, tasks.assemble_chunk)
            self._chunks[number] = rdds.keep(chunk, self._lasting)
        return self._chunks[number]

    @contextmanager
    def _jobs(self, description: str) -> Iterator[None]:
        jobs, timeout = self.fit.jobs, self.fit.options.timeout
        # Releasing what the jobs used calls the JVM too.
        with interrupts.held(jobs.cancel), self._passing, jobs.named(description, timeout=timeout):
            yield

    def _publish(self, model: GlobalModel, owner: ExitStack) -> Broadcast:
        return self._broadcast(wire.dumps(model.for_replicas()), owner)

    def _broadcast(self, value: bytes, owner: ExitStack) -> Broadcast:
        broadcast = self._context.broadcast(value)
        owner.callback(broadcast.destroy)
        return broadcast

    def _deliver(
        self, source: RDD, task: rdds.Task, owner: ExitStack, partitions: int | None = None
    ) -> RDD:
        return rdds.own_shuffle(rdds.deliver(source, task, partitions or self.plan.workers), owner)

    def _free_devices(self) -> None:
        """Spark keeps Python workers alive, and with them a replica's GPU memory."""
        if self.plan.device or self._context.getConf().get("spark.task.resource.gpu.amount"):
            with suppress(SparkOptError), self._jobs("free the GPUs"):
                idle = self._context.range(0, numSlices=self.plan.workers)
                rdds.apply(idle, self._attempt.forget).collect()


class _JobOutcome:
    """The last stage of a round. Asking for its outcome runs the job."""

    def __init__(self, stage: _Stage | None, plan: Plan) -> None:
        self._stage, self._plan = stage, plan
        self.trailer = Trailer()

    def gather(self, into: Tensor) -> Any:
        assert self._stage is not None
        source, produce = self._stage
        records = rdds.apply(source, partial(tasks.shared, produce)).collect()
        for rank, (share, trailer) in enumerate(map(wire.loads, records)):
            share.write(into, self._plan.cut[rank])
            self.trailer.add(trailer)
            if rank == 0:
                note = share.note
        return note

    def sum_at_driver(self) -> SumAtDriver:
        assert self._stage is not None
        source, produce = self._stage
        depth = max(math.ceil(math.log(self._plan.workers, _FAN_IN)), 1)
        terms: RDD = rdds.pipe(source, partial(tasks.term, produce))
        summed: Any = terms.treeAggregate(None, tasks.add_terms, tasks.add_terms, depth)
        total, self.trailer = summed
        return total

    def collected(self) -> list[Any]:
        return [item for _, item in sorted(self.trailer.collected, key=lambda pair: pair[0])]


def _check_record(size: float, what: str, cure: str) -> None:
    if size >= 2**31:
        raise ClusterError(
            f"A worker's {what} take {size / 2**30:.1f} GiB, and Spark's records end at 2 GiB; "
            f'{cure}, or use engine="barrier".'
        )
