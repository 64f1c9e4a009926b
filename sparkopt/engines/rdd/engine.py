"""The driver's side of the rdd engine, which turns rounds into the stages of short Spark jobs.

Where there are shards, they hold the global model between them, and the driver only describes the
work: sums and weights travel by shuffle, and statistics by `reduceByKey`. Otherwise the driver
holds the global model, broadcasts it, and aggregates each round's results.

State is never changed in place. A phase makes a new cached RDD, so a retried task cannot apply an
update twice.
"""

import logging
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby
from typing import Any, Literal

import torch
from pyspark import SparkContext, StorageLevel
from torch import Tensor

from sparkopt.algorithms.base import Algorithm, Placement, ReplicaPhase, Round, ShardPhase
from sparkopt.comm import wire
from sparkopt.engines.classic import ClassicEngine
from sparkopt.engines.engine import EngineOptions, FitContext, Result
from sparkopt.engines.rdd import tasks
from sparkopt.engines.rdd.batches import Batches
from sparkopt.engines.rdd.records import FAN_IN, SMALL_FRAME_BYTES, Label, Message, Output, framed
from sparkopt.engines.replicas import Attempt
from sparkopt.engines.sums import SummedResults, Sums
from sparkopt.engines.timings import Timings
from sparkopt.errors import ClusterError, SparkOptError
from sparkopt.model.evaluation import Evaluation
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.pickling import pack_for_workers
from sparkopt.params.state import LocalState, UpdateState
from sparkopt.spark import interrupts, resources, settings, status
from sparkopt.spark.broadcasts import Published
from sparkopt.spark.jvm_rdds import blobs_for
from sparkopt.spark.rdds import Blobs, piped
from sparkopt.spark.supervisor import Cleanup

logger = logging.getLogger("sparkopt")

_ROUNDS_A_JOB = 8  # every task carries the job's chain of states, which the JVM walks recursively
_HEAP_PER_MODEL = 20  # in less, its states would only evict each other, and fragment the heap

Kind = Literal["local", "shard"]


@dataclass
class _Kept:
    """Each worker's state of one kind, and the owner of all that this RDD refers to."""

    output: Blobs
    owner: ExitStack
    has_lineage: bool = True
    shared: Blobs | None = None


class RddEngine(ClassicEngine):
    def __init__(self, fit: FitContext, algorithm: Algorithm) -> None:
        super().__init__(fit, algorithm)
        self._context = fit.jobs.context
        self._lasting = Cleanup()  # released at close
        self._passing = Cleanup()  # released when the jobs under way end
        self._kept: dict[Kind, _Kept] = {}
        self._model: GlobalModel | None = None  # unless the shards hold it

    @staticmethod
    def check_cluster(
        context: SparkContext, options: EngineOptions, workers: int, model_bytes: int
    ) -> None:
        resources.check_result_size(context, min(model_bytes, SMALL_FRAME_BYTES))
        if not settings.is_enabled(context, "spark.python.worker.reuse", default=True):
            logger.warning(
                "spark.python.worker.reuse is false, so every task starts Python and imports "
                'torch, and a step takes many seconds; set it to true, or use engine="barrier".'
            )

    def start(self, placement: Placement) -> None:
        fit, plan, (model, local, shard, _) = self.fit, self.plan, placement
        algorithm = Published.of_bytes(
            self._context, pack_for_workers(self.algorithm), self._lasting
        )
        self._attempt = Attempt(uuid.uuid4().hex, fit.order, fit.program, algorithm)
        self._lasting.callback(self._free_devices)
        model_bytes = plan.layout.size * plan.layout.dtype.itemsize
        self._in_heap = status.least_heap(self._context) >= _HEAP_PER_MODEL * model_bytes
        result = resources.safe_result_size(self._context)
        has_room = self._in_heap and result > wire.FRAME_BYTES
        self._frame_bytes = wire.FRAME_BYTES if has_room else SMALL_FRAME_BYTES
        self._frames_a_result = max(int(result / self._frame_bytes), 1)

        if fit.training is not None:
            _check_chunk(fit.training.total_bytes / fit.order.chunks / plan.workers)
            self._batches = Batches(fit.training, plan.workers, self._lasting)
            self._deal(fit.training.name, self._batches.dealt)
        if fit.validation is not None:
            self._deal(fit.validation.name, fit.validation.dealt(plan.workers))

        self._model = model if shard is None else None
        if local is not None:
            self._place("local", lambda rank: Message(Label.STATE, rank, local(rank)).kept())
        if shard is not None:
            self._place("shard", lambda r: tasks.kept_shard(r, shard(r), model.part(plan, r)))

    def run(self, rounds: Sequence[Round[Result]]) -> tuple[list[Result], Timings]:
        concluded: list[tuple[Result, Timings]] = []
        for on_shards, group in groupby(rounds, self._ends_on_shards):
            alike = list(group)
            if on_shards:
                for first in range(0, len(alike), _ROUNDS_A_JOB):
                    concluded += self._run_on_shards(alike[first : first + _ROUNDS_A_JOB])
            else:
                concluded += map(self._run_for_driver, alike)
        timings = Timings()
        for _, spent in concluded:
            timings.add(spent)
        return [result for result, _ in concluded], timings

    def evaluate(self, weights: Round[Tensor] | None) -> list[Evaluation]:
        dataset, model = self.fit.validation, self._model
        assert dataset is not None
        if weights is not None:
            model = self.model()
            model = replace(model, weights=self._run_for_driver(weights, model)[0])
        with self._jobs("validate"):
            published, inputs = self._for_replicas(model, self._passing)
            groups = dataset.chunk_groups(self.plan.workers)
            pieces = dataset.dealt(self.plan.workers)
            task = partial(tasks.evaluate, self._attempt, published, groups)
            return list(map(pickle.loads, self._for_workers([*inputs, pieces]).collect(task)))

    def model(self) -> GlobalModel:
        if self._model is not None:
            return self._model
        with self._jobs("fetch the model"):
            messages = self._fetch(self._records("shard", Label.SHARED, Label.REST))
            parts = (
                (rank, replace(next(messages).content, weights=shared.weights))
                for _, rank, shared in messages
            )
            layout = self.plan.layout
            weights = torch.empty(layout.size, dtype=layout.dtype, device="cpu")
            return GlobalModel.joined(parts, self.plan, weights)

    def local_state(self, rank: int) -> LocalState:
        return self._state("local", rank)

    def shard_state(self, rank: int) -> UpdateState:
        return self._state("shard", rank)

    def visit_local_states(self, visit: Callable[[int, Any], Result]) -> list[Result]:
        with self._jobs("store the workers' state"):
            published = Published(self._context, wire.frames(visit), self._passing)
            states = self._records("local", Label.STATE)
            answers = states.collect(partial(tasks.visit_state, published))
            return list(map(pickle.loads, answers))

    def close(self) -> None:
        with self._lasting, self._passing:
            while self._kept:
                self._passing.push(self._kept.popitem()[1].owner)

    def _ends_on_shards(self, round_: Round[Any]) -> bool:
        on_shards = round_.phases(self.plan).on_shards
        return bool(on_shards) and on_shards[-1].changes_shard

    def _run_on_shards(self, rounds: Sequence[Round[Result]]) -> list[tuple[Result, Timings]]:
        """One chain of stages, of which only the results reach the driver."""
        more = f" and {len(rounds) - 1} more" if len(rounds) > 1 else ""
        with self._jobs(rounds[0].description + more):
            first, *others = rounds
            outputs = [self._stages(first)]
            if others:  # which are built while the first runs
                wait = self._shared_parts().begin()
                outputs += map(self._stages, others)
                wait()
            results = [output.only(Label.RESULT) for output in outputs]
            self._cut_lineage("shard")
            concluded = list(wire.messages(_merged(results).collect()))
            self._settle("local")
            return [message.content for message in concluded]

    def _run_for_driver(
        self, round_: Round[Result], model: GlobalModel | None = None
    ) -> tuple[Result, Timings]:
        model = model or self.model()
        with self._jobs(round_.description):
            sums = reduce(Sums.add, (term.content for term in self._terms_of(round_)), Sums())
            result = round_.phases(self.plan).conclude(model, SummedResults(self.plan, sums))
            return result, sums.timings

    def _terms_of(self, round_: Round[Any]) -> Iterator[Message]:
        on_replicas, on_shards, _ = round_.phases(self.plan)
        if on_replicas is None and not on_shards:
            return
        output, senders = self._stages(round_).only(Label.SENT), self.plan.workers
        self._cut_lineage("local")
        # Replicas send terms of a sum, of which the driver is to get only a few.
        while not on_shards and senders > FAN_IN:
            senders = -(-senders // FAN_IN)
            output = self._map([output.shuffle(senders, self._passing)], tasks.sum_branch)
            output.persist(self._storage_level(), self._passing)
        yield from self._fetch(output)

    def _stages(self, round_: Round[Any]) -> Blobs:
        """Chain the phases through shuffles, and give the last one's output, which is cached."""
        (on_replicas, on_shards, _), deliveries = round_.phases(self.plan), list[Blobs]()
        if on_replicas is not None:
            output, is_kept = self._on_replicas(round_, on_replicas), on_replicas.changes_local
        for index, phase in enumerate(on_shards):
            if on_replicas is not None or index > 0:
                sent = output.only(Label.SENT) if is_kept else output
                deliveries.append(sent.shuffle(self.plan.workers, self._passing))
            output, is_kept = self._on_shards(round_, index, phase, deliveries), phase.changes_shard
        return output if is_kept else output.persist(self._storage_level(), self._passing)

    def _on_replicas(self, round_: Round[Any], phase: ReplicaPhase) -> Blobs:
        owner = Cleanup() if phase.changes_local else self._passing
        published, inputs = self._for_replicas(self._model, owner)
        if phase.reads_local:
            inputs.append(self._records("local", Label.STATE))
        inputs += self._batches.of(phase.batches, self._passing)
        if phase.gathers:  # a task cannot wait for the others, so a stage of its own comes first
            first = partial(tasks.until_gather, self._attempt, published, round_)
            items = self._map([self._for_workers(inputs)], first)
            inputs.append(items.shuffle_to_all(self.plan.workers, owner))
        task = partial(tasks.on_replica, self._attempt, published, round_)
        output = self._map([self._for_workers(inputs)], task)
        return self._keep("local", output, owner) if phase.changes_local else output

    def _on_shards(
        self, round_: Round[Any], index: int, phase: ShardPhase, deliveries: Sequence[Blobs]
    ) -> Blobs:
        # The gradients come first, so that they are summed before the state takes its room.
        inputs = [*deliveries, self._records("shard", Label.STATE, Label.REST)]
        on_shard = tasks.OnShard(self._attempt, round_, index)
        # Each AllReduce, such as that of LARS's norms, is a reduceByKey whose keys are the layers.
        for done in range(1, phase.reductions + 1):
            totals = _merged(inputs).reduce_by_key(
                on_shard.by_layer, tasks.combine_rows, self.plan.workers, self._passing
            )
            inputs.append(totals)
            on_shard = replace(on_shard, reductions=done)
        output = self._map(inputs, on_shard.finish)
        return self._keep("shard", output, Cleanup()) if phase.changes_shard else output

    def _map(self, inputs: Sequence[Blobs], task: Callable[[int, Any], Output]) -> Blobs:
        return _merged(inputs).map(partial(framed, task, self._frame_bytes))

    def _for_workers(self, inputs: Sequence[Blobs]) -> Blobs:
        """The input of a stage that runs the model."""
        return _merged(inputs).with_resources(self.fit.options.resources)

    def _for_replicas(
        self, model: GlobalModel | None, owner: ExitStack
    ) -> tuple[Published | None, list[Blobs]]:
        """The driver's model as a broadcast, or else the shards' parts in every partition."""
        if model is not None:
            return Published(self._context, wire.frames(model.for_replicas()), owner), []
        return None, [self._shared_parts()]

    def _shared_parts(self) -> Blobs:
        kept = self._kept["shard"]
        if kept.shared is None:
            kept.shared = kept.output.only(Label.SHARED).shuffle_to_all(
                self.plan.workers, kept.owner
            )
        return kept.shared

    def _place(self, kind: Kind, first: Callable[[int], Output]) -> None:
        """Send each worker its first state, holding only one at a time on the driver."""
        with self._jobs("place the state"):
            size = self._frame_bytes
            states = (framed(first, size, rank) for rank in range(self.plan.workers))
            published = (Published(self._context, state, self._passing, size) for state in states)
            sources = [partial(tasks.first_state, state) for state in published]
            placed = blobs_for(self.fit.jobs.spark).of_tasks(self._context, sources, self._passing)
            self._keep(kind, placed, Cleanup())
            self._settle(kind)

    def _keep(self, kind: Kind, output: Blobs, owner: ExitStack) -> Blobs:
        """Make `output` the current state. The one before is released when the jobs end."""
        if kind in self._kept:
            self._passing.push(self._kept[kind].owner)
        self._kept[kind] = _Kept(output, owner)
        # With the global model on the driver, a second copy lets an executor be lost at no cost.
        has_spare = self._model is not None and not settings.is_local(self._context)
        return output.persist(self._storage_level(copies=1 + has_spare), owner)

    def _storage_level(self, copies: int = 1) -> StorageLevel:
        return StorageLevel(True, self._in_heap, False, self._in_heap, copies)

    def _cut_lineage(self, kind: Kind) -> bool:
        """Let the next job over this state make it stand alone. Gives whether one is needed."""
        if kind not in self._kept or not self._kept[kind].has_lineage:
            return False
        self._kept[kind].output.local_checkpoint()
        self._kept[kind].has_lineage = False
        return True

    def _settle(self, kind: Kind) -> None:
        if self._cut_lineage(kind):
            self._records(kind, Label.RESULT).count()

    def _records(self, kind: Kind, first: Label, last: Label | None = None) -> Blobs:
        return self._kept[kind].output.only(first, last)

    def _state(self, kind: Kind, rank: int) -> Any:
        with self._jobs(f"fetch the state of worker {rank}"):
            (message,) = self._fetch(self._records(kind, Label.STATE).select(range(rank, rank + 1)))
            return message.content

    def _fetch(self, cached: Blobs) -> Iterator[Message]:
        return wire.messages(cached.stream(self._frames_a_result, self._passing))

    @contextmanager
    def _jobs(self, description: str) -> Iterator[None]:
        jobs, timeout = self.fit.jobs, self.fit.options.timeout
        # Releasing what the jobs used calls the JVM too.
        with interrupts.held(jobs.cancel), self._passing, jobs.named(description, timeout=timeout):
            yield

    def _free_devices(self) -> None:
        """Spark keeps Python workers alive, and with them a replica on a GPU, or a large one."""
        if self.fit.hardware.device != "cpu" or self.plan.is_large:
            with suppress(SparkOptError), self._jobs("free the replicas"):
                # Tasks go round all the idle Python workers, which may be one for each slot.
                processes = max(self.plan.workers, status.task_slots(self._context))
                piped(self._context.range(0, numSlices=processes), self._attempt.forget).collect()


def _merged(parts: Sequence[Blobs]) -> Blobs:
    return parts[0].merge(*parts[1:])


def _check_chunk(size: float) -> None:
    if size >= 2**31:
        raise ClusterError(
            f"A worker's rows of one chunk take {size / 2**30:.1f} GiB, and Spark's records end at "
            '2 GiB; lower batch_size, raise num_workers, or use engine="barrier".'
        )
