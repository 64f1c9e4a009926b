"""A barrier worker: it takes in its rows, then obeys the driver until the driver hangs up."""

import ipaddress
import os
import pickle
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark import BarrierTaskContext, Broadcast
from torch import Tensor

from sparkopt.cluster import frames
from sparkopt.cluster.tasks import explain
from sparkopt.data.feed import Feed, spooled_chunk, validation_batches
from sparkopt.data.order import Order, Slot
from sparkopt.data.spool import Spool
from sparkopt.engines.channel import Link, Ticket, listen
from sparkopt.engines.mesh import CutOff, Mesh
from sparkopt.worker.block import Block, close_block, mean_state, run_block
from sparkopt.worker.device import task_device
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.replica import Replica
from sparkopt.worker.shard import Shard, alone
from sparkopt.worker.summary import Summary, Tally


@dataclass(frozen=True)
class Assignment:
    ticket: Ticket
    order: Order
    program: Broadcast
    pickled_plan: bytes


def serve(assignment: Assignment, rank: int, pieces: Iterable[bytes]) -> Iterator[None]:
    """The barrier task. It reports faults itself, as Spark would often show only a bystander's."""
    with ExitStack() as stack:
        link = stack.enter_context(closing(Link(assignment.ticket, rank)))
        try:
            spool = stack.enter_context(closing(Spool()))
            _take_in(pieces, spool, link)
            Resident(assignment, rank, link, spool, stack).obey()
        except Exception as error:
            report = (
                ("cut off", str(error)) if isinstance(error, CutOff) else ("fault", explain(error))
            )
            with suppress(OSError):
                link.send(*report)
    torch.cuda.empty_cache()
    yield from ()


def _take_in(pieces: Iterable[bytes], spool: Spool, link: Link) -> None:
    try:
        for piece in pieces:
            spool.add(*frames.unlabelled(piece))
            link.beat()
    except (EOFError, ConnectionError) as error:  # the JVM lost a shuffle file, and hung up
        raise CutOff(repr(error)) from None


class Resident:
    """The methods after `obey` are the driver's commands, given to all workers unless they say."""

    def __init__(
        self, assignment: Assignment, rank: int, link: Link, spool: Spool, stack: ExitStack
    ) -> None:
        self._rank, self._link, self._spool, self._stack = rank, link, spool, stack
        self._plan: Plan = pickle.loads(assignment.pickled_plan)
        task = BarrierTaskContext.get()
        self._device = task_device(task, self._plan.device)
        self._address = _own_address(task.getTaskInfos()[rank].address, link)
        self._replica = Replica(pickle.loads(assignment.program.value), self._plan, self._device)
        self._feed = Feed(
            assignment.order, rank, self._plan.workers, partial(spooled_chunk, spool, "training")
        )
        self._store_socket: socket.socket | None = None

    def obey(self) -> None:
        while command := self._link.receive():
            verb, arguments = command
            self._link.send("reply", getattr(self, verb)(*arguments))

    def introduce(self) -> dict[str, Any]:
        """This worker's address and GPU; from rank 0 also the port of the rendezvous."""
        if self._rank == 0:
            self._store_socket = self._stack.enter_context(listen(self._address))
        port = self._store_socket.getsockname()[1] if self._store_socket else None
        gpu = None
        if self._device.type == "cuda" and torch.distributed.is_nccl_available():
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            index = self._device.index
            gpu = (self._address, visible[index] if visible[0] else str(index))
        return {"address": self._address, "port": port, "gpu": gpu}

    def connect(self, store_at: tuple[str, int], nccl: bool) -> None:
        workers, address = self._plan.workers, self._address
        mesh = Mesh(self._rank, workers, address, store_at, self._store_socket, self._device, nccl)
        self._mesh = self._stack.enter_context(closing(mesh))

    def load(self, shared: dict[str, Any], update: dict[str, Any], local: dict[str, Any]) -> None:
        replica, plan = self._replica, self._plan
        replica.load(shared["weights"], shared["buffers"])
        self._shard = Shard(plan, self._rank, replica.weights[plan.spans[self._rank]], update)
        self._gradient = replica.message[plan.spans[self._rank]]
        if replica.recorder is not None:
            residuals = local.get("residuals", {}).items()
            replica.recorder.residuals = {key: value.to(self._device) for key, value in residuals}
        if plan.block_filter is not None:
            self._start = replica.weights.clone()
            self._velocity = shared["velocity"].to(self._device)

    def train(self, steps: Sequence[Step], slots: Sequence[Slot]) -> Tally:
        tally = Tally()
        for step, slot in zip(steps, slots, strict=True):
            with tally.timing("data"):
                packed = self._batch(slot)
            self._step(step, packed, tally)
        return tally

    def _step(self, step: Step, packed: pa.RecordBatch | None, tally: Tally) -> None:
        plan, replica, shard, mesh = self._plan, self._replica, self._shard, self._mesh
        with tally.timing("compute"):
            replica.post_gradient(packed, step, self._rank, shard.loss_scale)
        if step.posts_factors:
            self._exchange_factors(step, tally)
        with tally.timing("exchange"):
            if plan.sharded:
                mesh.add_up_spans(replica.message, plan.spans)
            else:
                mesh.add_up(replica.message)
        with tally.timing("compute"):
            summary = Summary(replica.message[plan.layout.size :], len(plan.layout.shapes))
            shard.synchronous_update(
                self._gradient, summary, step, mesh.totals if plan.sharded else alone
            )
            replica.agree(summary)
        if plan.sharded:
            with tally.timing("exchange"):
                mesh.share_spans(replica.weights, plan.spans)
        tally.loss += summary.loss
        tally.count += summary.count

    def _exchange_factors(self, step: Step, tally: Tally) -> None:
        plan, mesh = self._plan, self._mesh
        with tally.timing("exchange"):
            totals = mesh.keyed_sums(
                self._replica.post_factors(step, self._rank), plan.factor_route
            )
        with tally.timing("compute"):
            fresh = self._shard.fold_factors(totals, step)
        with tally.timing("exchange"):
            self._shard.curvature.decompositions |= mesh.keyed_sums(fresh, plan.decomposition_route)

    def train_block(self, block: Block, slots: Sequence[Slot]) -> Tally:
        plan, replica, shard, tally = self._plan, self._replica, self._shard, Tally()
        terms = run_block(replica, shard, block, (partial(self._batch, s) for s in slots), tally)
        with tally.timing("exchange"):
            self._mesh.add_up(replica.message)
            if plan.averages_state:
                totals = self._mesh.shared_sums(terms)
                shard.load_optimizer_state(mean_state(totals, shard.state()["optimizer"]))
            summary = close_block(plan, block, self._start, self._velocity, replica.message)
            replica.weights.copy_(self._start)
            replica.agree(summary)
        tally.loss, tally.count = summary.loss, summary.count
        return tally

    def evaluate(self, averaged: bool, chunks: int, rows: int) -> dict[str, np.ndarray]:
        def batches() -> Iterator[pa.RecordBatch]:
            for batch in validation_batches(self._spool, chunks, rows):
                self._link.beat()
                yield batch

        replica = self._replica
        if not averaged:
            return replica.evaluate(batches(), self._rank)
        iterate = replica.weights.clone()
        replica.weights.copy_(self._averaged_weights())
        totals = replica.evaluate(batches(), self._rank)
        replica.weights.copy_(iterate)
        return totals

    def tensors(self, averaged: bool) -> dict[str, Tensor] | None:
        weights = self._averaged_weights() if averaged else self._replica.weights
        return None if self._rank else self._plan.layout.views(weights) | self._replica.buffers

    def update_state(self) -> dict[str, Any]:
        """Given to one worker."""
        return self._shard.state()

    def residuals(self) -> dict[str, Any]:
        """Given to one worker."""
        assert self._replica.recorder is not None
        return {"residuals": self._replica.recorder.residuals}

    def velocity(self) -> Tensor:
        """Given to one worker."""
        return self._velocity

    def _averaged_weights(self) -> Tensor:
        plan = self._plan
        weights = self._replica.weights.to(plan.layout.exchange_dtype, copy=True)
        weights[plan.spans[self._rank]] = self._shard.averaged_weights()
        if plan.sharded:
            self._mesh.share_spans(weights, plan.spans)
        elif plan.block_filter is not None:
            self._mesh.add_up(weights.div_(plan.workers))
        return weights.to(plan.layout.dtype)

    def _batch(self, slot: Slot) -> pa.RecordBatch | None:
        self._link.beat()
        return self._feed.batch(slot)


def _own_address(executor: str, link: Link) -> str:
    """The address that Spark uses for this host, never what a host name resolves to here."""
    host = executor.rpartition(":")[0].strip("[]")
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return link.local_address  # the one from which this executor reaches the driver
