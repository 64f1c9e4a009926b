"""BigDL's shape: short Spark jobs over state that is partitioned across the executors.

A synchronous step broadcasts the weights, shuffles each worker's gradient to the shards, reduces
per-layer statistics by key, and updates each shard where it is cached. A block runs its local steps
inside one task per worker, and the driver aggregates and filters the result. State is never changed
in place: each step makes a new cached RDD, so a retried task cannot apply an update twice.
"""

import math
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np
import torch
from pyspark import RDD, Broadcast, SparkContext
from torch import Tensor

from sparkopt.cluster import frames, interrupts, resources
from sparkopt.data.dataset import Dataset, by_worker
from sparkopt.data.order import Slot
from sparkopt.engines import rdd_tasks as tasks
from sparkopt.engines.engine import Engine, Setting
from sparkopt.errors import ClusterError, SparkOptError
from sparkopt.optim import wire
from sparkopt.worker.block import Block, add_terms, close_block, mean_state
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.program import pack_for_workers
from sparkopt.worker.shard import Keyed, LossScale
from sparkopt.worker.state import State, cut, join
from sparkopt.worker.summary import Summary, Tally

_FAN_IN = 4  # of the aggregation tree, at whose root the driver receives at most one more


def check_cluster(context: SparkContext, plan: Plan, state_bytes: int) -> None:
    """Refuse a model that Spark's limits on a job's results or on one record would stop."""
    weights = plan.layout.size * plan.layout.exchange_dtype.itemsize
    if plan.block_filter is None:
        share = max(span.stop - span.start for span in plan.spans) / plan.layout.size
        result, record = max(weights, state_bytes * share), (weights + state_bytes) * share
    else:
        term = weights + state_bytes * plan.averages_state
        result, record = max(min(plan.workers, _FAN_IN + 1) * term, state_bytes), term + state_bytes
    _check_record(record, "weights and optimizer state", "use more workers without BMUF")
    resources.check_result_size(context, int(result))


def _check_record(size: float, what: str, cure: str) -> None:
    if size >= 2**31:
        raise ClusterError(
            f"A worker's {what} take {size / 2**30:.1f} GiB, and Spark's records end at 2 GiB; "
            f'{cure}, or use engine="barrier".'
        )


class RddEngine(Engine):
    def __init__(self, setting: Setting, plan: Plan) -> None:
        super().__init__(setting, plan)
        self._context = setting.jobs.context
        self._lasting = ExitStack()  # released at close
        self._step = ExitStack()  # released at the end of the verb
        self._kept: dict[str, tuple[RDD, ExitStack]] = {}  # the current "shard" and "local" states
        self._chunks: dict[int, RDD] = {}
        self._state_totals: Keyed = {}

    def start(self, state: State) -> None:
        plan, setting, layout = self.plan, self.setting, self.plan.layout
        self._weights = layout.flatten(state.tensors)
        self._buffers = {n: t.clone() for n, t in state.tensors.items() if n not in layout.shapes}
        self._velocity = layout.flatten(state.velocity) if state.velocity else None
        scale = LossScale(**state.update.get("loss_scale", {}))
        self._loss_scale = scale.value if plan.scales_loss else 1.0
        pickled_plan = self._broadcast(pack_for_workers(plan), self._lasting)
        self._run = tasks.Run(
            uuid.uuid4().hex, setting.training.order, setting.program, pickled_plan
        )
        self._lasting.callback(self._free_devices)

        chunk = setting.training.total_bytes / setting.training.order.chunks / plan.workers
        _check_record(chunk, "rows of one chunk", "lower batch_size, raise num_workers")
        self._store = self._deal(setting.training, by_chunk=True)
        if setting.validation is not None:
            self._validation = self._deal(setting.validation, by_chunk=False)

        local = state.locals_for(plan)
        with self._verb("place the state"):
            if plan.block_filter is not None:
                self._seed("local", lambda worker: {"state": local(worker)})
                return
            self._seed(
                "shard",
                lambda worker: {
                    "weights": self._weights[plan.spans[worker]],
                    "state": cut(state.update, plan, worker),
                },
            )
            if plan.keeps_residuals:
                self._seed("local", local)

    def _deal(self, dataset: Dataset, by_chunk: bool) -> RDD:
        """Shuffle the rows now, since that may take far longer than a step is allowed to."""
        workers = self.plan.workers
        address = partial(tasks.by_chunk, workers) if by_chunk else partial(by_worker, dataset.name)
        partitions = workers * (dataset.order.chunks if by_chunk else 1)
        dealt = self._deliver(dataset.pieces(workers), address, self._lasting, partitions)
        with self.setting.jobs.named(f"deal the {dataset.name} data"):
            frames.materialise(frames.select(dealt, [0]))
        return dealt

    def train(self, steps: Sequence[Step], slots: Sequence[Slot]) -> Tally:
        tally = Tally()
        for step, slot in zip(steps, slots, strict=True):
            with self._verb(f"step {step.number}"):
                tally.add(self._update(step, self._gradient_mail(step, slot)))
        return tally

    def _gradient_mail(self, step: Step, slot: Slot) -> RDD:
        """The shards, each with what the workers send it in this step."""
        run, rows = self._run, self._chunk(slot.chunk)
        if not step.posts_factors:
            send = partial(tasks.compute_and_send, run, self._publish(self._step), step, slot)
            return frames.merge(self._kept["shard"][0], self._deliver(rows, send, self._step))

        held = ExitStack()
        if self.plan.keeps_residuals:
            rows = frames.side_by_side(self._kept["local"][0], rows)
        compute = partial(tasks.compute_and_keep, run, self._publish(held), step, slot)
        computed = self._replace("local", frames.apply(rows, compute), held)
        factors = frames.pipe(computed, partial(tasks.key_factors, run)).reduceByKey(
            tasks.add_packed, self.plan.workers, frames.addressee
        )
        factors = frames.own_shuffle(frames.apply(factors, tasks.gather_factors), self._step)
        owners = frames.merge(self._kept["shard"][0], factors)
        fold = partial(tasks.fold_factors, run, step)
        folded = frames.keep(frames.apply(owners, fold), self._step)
        return frames.merge(
            folded,
            self._deliver(computed, partial(tasks.send_slices, run), self._step),
            self._deliver(folded, partial(tasks.send_decompositions, run), self._step),
        )

    def _update(self, step: Step, mail: RDD) -> Tally:
        known: list[tasks.LayerTotals] = []
        for _ in range(self.plan.reductions):
            partials = frames.pipe(mail, partial(tasks.measure, self._run, step, tuple(known)))
            totals = frames.own_shuffle(partials.reduceByKey(tasks.combine, 1), self._step)
            known.append(dict(totals.collect()))
        updated = frames.apply(mail, partial(tasks.update, self._run, step, known))
        shards = self._replace("shard", updated, ExitStack())
        published = [wire.loads(frame) for frame in frames.apply(shards, tasks.publish).collect()]

        self._weights = torch.cat([weights for weights, _ in published])
        report = published[0][1]
        self._loss_scale = report["loss_scale"]
        return self._absorb(
            Summary(report["summary"], len(self.plan.layout.shapes)), report["tally"]
        )

    def train_block(self, block: Block, slots: Sequence[Slot]) -> Tally:
        with self._verb(f"steps {block.steps[0].number} to {block.steps[-1].number}"):
            held = ExitStack()
            chunks = (self._chunk(chunk) for chunk, _ in groupby(slot.chunk for slot in slots))
            inputs = frames.side_by_side(self._kept["local"][0], *chunks)
            task = partial(tasks.local_steps, self._run, self._publish(held), block, slots)
            workers = self._replace("local", frames.apply(inputs, task), held)
            total = self._aggregate(frames.pipe(workers, tasks.outbox_of))
        tally = Tally()
        for activity in ("data", "compute", "exchange"):
            tally.seconds[activity] = total.pop(("seconds", activity), 0.0) / self.plan.workers
        if self._velocity is None:
            self._velocity = torch.zeros_like(self._weights)
        summary = close_block(
            self.plan, block, self._weights, self._velocity, total.pop(("message",))
        )
        self._state_totals = total
        return self._absorb(summary, tally)

    def _absorb(self, summary: Summary, tally: Tally) -> Tally:
        summary.move(list(self._buffers.values()))
        tally.loss, tally.count = summary.loss, summary.count
        return tally

    def evaluate(self, averaged: bool) -> dict[str, np.ndarray]:
        weights = self._flat_weights(averaged)
        chunks, rows = self.setting.validation_cut(self.plan.workers)
        with self._verb("validate"):
            task = partial(
                tasks.evaluate, self._run, self._publish(self._step, weights), chunks, rows
            )
            results = frames.apply(self._validation, task).collect()
        return reduce(add_terms, map(pickle.loads, results))

    def tensors(self, averaged: bool) -> dict[str, Tensor]:
        tensors = self.plan.layout.views(self._flat_weights(averaged)) | self._buffers
        return {name: tensor.clone() for name, tensor in tensors.items()}

    def _flat_weights(self, averaged: bool) -> Tensor:
        if not averaged:
            return self._weights
        with self._verb("average the weights"):
            if self.plan.block_filter is None:
                spans = frames.apply(
                    self._kept["shard"][0], partial(tasks.averaged_span, self._run)
                )
                return torch.cat([wire.loads(span) for span in spans.collect()])
            task = partial(tasks.averaged_term, self._run, self._publish(self._step))
            total = self._aggregate(frames.pipe(self._kept["local"][0], task))
            return total["weights"].to(self._weights.dtype)

    def state(self) -> State:
        plan, tensors = self.plan, self.tensors(averaged=False)
        if plan.block_filter is None:
            shards = (self._fetch("shard", worker)["state"] for worker in range(plan.workers))
            state = State(tensors, join(shards, plan))
            if plan.keeps_residuals:
                state.workers, state.local = plan.workers, partial(self._fetch, "local")
            return state

        def inner_state(worker: int) -> dict[str, Any]:
            own = self._fetch("local", worker)["state"]
            return own | {"optimizer": mean_state(self._state_totals, own.get("optimizer", {}))}

        velocity = {} if self._velocity is None else plan.layout.views(self._velocity.clone())
        return State(tensors, {}, velocity, plan.workers, inner_state)

    def close(self) -> None:
        with self._lasting, self._step:
            while self._kept:
                self._kept.popitem()[1][1].close()

    @contextmanager
    def _verb(self, description: str) -> Iterator[None]:
        jobs, timeout = self.setting.jobs, self.setting.timeout
        # Releasing the step calls the JVM too.
        with interrupts.held(jobs.cancel), self._step, jobs.named(description, timeout=timeout):
            yield

    def _seed(self, kind: str, content: Callable[[int], dict[str, Any]]) -> None:
        """Place each worker's first state, holding only one at a time on the driver."""
        parcels = []
        for worker in range(self.plan.workers):
            seed = self._broadcast(tasks.record(kind, content(worker)), self._step)
            send = partial(tasks.send_seed, seed, worker)
            parcels.append(self._deliver(self._context.parallelize([], 1), send, self._step))
        frames.materialise(self._replace(kind, frames.merge(*parcels), ExitStack()))

    def _replace(self, kind: str, state: RDD, held: ExitStack) -> RDD:
        """Make `state` the current one. `held` has what its tasks refer to, and lives as long."""
        frames.pin(state, held)
        if kind in self._kept:
            self._step.push(self._kept[kind][1])
        self._kept[kind] = (state, held)
        return state

    def _fetch(self, kind: str, worker: int) -> dict[str, Any]:
        with self._verb(f"fetch the state of worker {worker}"):
            one = frames.select(self._kept[kind][0], [worker])
            return wire.loads(frames.apply(one, tasks.lasting_state).collect()[0])

    def _chunk(self, number: int) -> RDD:
        """Each worker's sorted rows of a chunk, cached where they are first used."""
        if number not in self._chunks:
            first = number * self.plan.workers
            pieces = frames.select(self._store, range(first, first + self.plan.workers))
            chunk = frames.apply(pieces, partial(tasks.assemble_chunk, number))
            self._chunks[number] = frames.keep(chunk, self._lasting)
        return self._chunks[number]

    def _publish(self, owner: ExitStack, weights: Tensor | None = None) -> Broadcast:
        model = {
            "weights": self._weights if weights is None else weights,
            "buffers": self._buffers,
            "loss_scale": self._loss_scale,
            "state_totals": self._state_totals,
        }
        return self._broadcast(wire.dumps(model), owner)

    def _aggregate(self, terms: RDD) -> dict[Any, Any]:
        depth = max(math.ceil(math.log(self.plan.workers, _FAN_IN)), 1)
        return terms.treeAggregate({}, add_terms, add_terms, depth)

    def _broadcast(self, value: bytes, owner: ExitStack) -> Broadcast:
        broadcast = self._context.broadcast(value)
        owner.callback(broadcast.destroy)
        return broadcast

    def _deliver(
        self, source: RDD, task: frames.Task, owner: ExitStack, partitions: int | None = None
    ) -> RDD:
        return frames.own_shuffle(
            frames.deliver(source, task, partitions or self.plan.workers), owner
        )

    def _free_devices(self) -> None:
        """Spark keeps Python workers alive, and with them a replica's GPU memory."""
        if self.plan.device or self._context.getConf().get("spark.task.resource.gpu.amount"):
            with suppress(SparkOptError), self._verb("free the GPUs"):
                idle = self._context.range(0, numSlices=self.plan.workers)
                frames.apply(idle, self._run.forget).collect()
