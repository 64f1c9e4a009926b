"""A barrier worker: it takes in its rows, then obeys the driver until the driver hangs up."""

import ipaddress
import os
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from pyspark import BarrierTaskContext
from torch import Tensor

from sparkopt.cluster import rdds
from sparkopt.cluster.broadcasts import Published
from sparkopt.cluster.tasks import explain
from sparkopt.data.feed import Feed
from sparkopt.data.order import BatchAddress
from sparkopt.data.shelves import ShelvedRows, Shelves
from sparkopt.data.spool import Spool
from sparkopt.engines.barrier.control import ControlClient, Endpoint, listen
from sparkopt.engines.barrier.exchanges import GroupExchanges
from sparkopt.engines.barrier.group import Group, PeerLost
from sparkopt.strategies.exchanges import advance
from sparkopt.strategies.strategy import ReplicaPhase, Round, Strategy, Worker
from sparkopt.worker.allocator import heap_kept
from sparkopt.worker.device import task_device
from sparkopt.worker.evaluation import Evaluation
from sparkopt.worker.model import GlobalModel
from sparkopt.worker.replica import Replica
from sparkopt.worker.state import LocalState, UpdateState
from sparkopt.worker.timings import Timings


@dataclass(frozen=True)
class Launch:
    """What the barrier task is started with."""

    driver: Endpoint
    datasets: Sequence[Shelves]
    program: Published
    pickled_strategy: bytes


class Introduction(NamedTuple):
    """Where a worker is, for the driver to tell the others."""

    address: str
    port: int | None  # of the rendezvous, on rank 0
    gpu: tuple[str, str] | None  # its host and its name there, if NCCL can use it


def serve(launch: Launch, rank: int, pieces: Iterable[bytes]) -> Iterator[None]:
    """The barrier task. It reports faults itself, as Spark would often show only a bystander's."""
    with ExitStack() as stack:
        driver = stack.enter_context(closing(ControlClient(launch.driver, rank)))
        try:
            spool = stack.enter_context(closing(Spool()))
            _take_in(pieces, spool, driver)
            BarrierWorker(launch, rank, driver, spool, stack).obey()
        except Exception as error:
            lost = isinstance(error, PeerLost)
            with suppress(OSError):
                driver.send(*(("peer lost", str(error)) if lost else ("fault", explain(error))))
    torch.cuda.empty_cache()
    yield from ()


def _take_in(pieces: Iterable[bytes], spool: Spool, driver: ControlClient) -> None:
    try:
        for piece in pieces:
            spool.add(*rdds.unlabelled(piece))
            driver.heartbeat()
    except (EOFError, ConnectionError) as error:  # the JVM lost a shuffle file, and hung up
        raise PeerLost(repr(error)) from None


class BarrierWorker:
    """The public methods after `obey` are the commands that the driver sends."""

    def __init__(
        self, launch: Launch, rank: int, driver: ControlClient, spool: Spool, stack: ExitStack
    ) -> None:
        self._rank, self._driver, self._stack = rank, driver, stack
        self._strategy: Strategy = pickle.loads(launch.pickled_strategy)
        self._plan, self._order = self._strategy.plan, launch.datasets[0].order
        self._rows = {own.name: ShelvedRows(own, spool) for own in launch.datasets}
        task = BarrierTaskContext.get()
        self._device = task_device(task, self._plan.device)
        self._address = _own_address(task.getTaskInfos()[rank].address, driver)
        replica = Replica(bytes(launch.program), self._plan, self._device, task.cpus() > 1)
        self._replica = stack.enter_context(closing(replica))
        self._feed = Feed(self._order, rank, self._plan.workers, self._training_chunk)
        self._store_socket: socket.socket | None = None
        self._timings = Timings()

    def obey(self) -> None:
        while message := self._driver.receive():
            command, arguments = message
            self._driver.send("reply", command(self, *arguments))
            del message, arguments  # they may hold a whole model

    def introduce(self) -> Introduction:
        if self._rank == 0:
            self._store_socket = self._stack.enter_context(listen(self._address))
        port = self._store_socket.getsockname()[1] if self._store_socket else None
        gpu = None
        if self._device.type == "cuda" and torch.distributed.is_nccl_available():
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            index = self._device.index
            gpu = (self._address, visible[index] if visible[0] else str(index))
        return Introduction(self._address, port, gpu)

    def connect(self, store_at: tuple[str, int], nccl: bool) -> None:
        rank, workers, address = self._rank, self._plan.workers, self._address
        group = Group(rank, workers, address, store_at, self._store_socket, self._device, nccl)
        self._group = self._stack.enter_context(closing(group))
        self._replica.peers.connect(rank, self._all_to_all)

    def load(self, model: GlobalModel, local: LocalState, shard: UpdateState | None) -> None:
        self._stack.enter_context(heap_kept())
        self._model = model.beside(self._replica.weights)
        self._local = self._strategy.open_local(self._rank, self._replica, local)
        if shard is not None:
            segments = self._plan.segments(self._model.weights, self._rank)
            self._shard = self._strategy.open_shard(self._rank, segments, shard)

    def run(self, rounds: Sequence[Round[Any]]) -> tuple[list[Any], Timings] | None:
        """Only rank 0 answers, since all come to the same results."""
        self._timings = Timings()
        with self._timings.of("compute"):
            results = [self._run(round_) for round_ in rounds]
        return None if self._rank else (results, self._timings)

    def evaluate(self, weights: Round[Tensor] | None) -> Evaluation:
        def batches() -> Iterator[pa.RecordBatch]:
            size = self._order.lanes(self._rank, self._plan.workers)
            for batch in self._rows["validation"].in_stored_order(size):
                self._driver.heartbeat()
                yield batch

        model, replica = self._model, self._replica
        if weights is None:
            replica.load(model)
            return replica.evaluate(batches(), self._rank, self._order.batch_size)
        trained = model.weights.clone()  # they may be the replica's own memory
        replica.load(replace(model, weights=self._run(weights)))
        found = replica.evaluate(batches(), self._rank, self._order.batch_size)
        model.weights.copy_(trained)
        return found

    def model(self) -> GlobalModel:
        return self._model

    def local_state(self) -> LocalState:
        return self._local.state()

    def shard_state(self) -> UpdateState:
        return self._shard.state()

    def visit_local_state(self, visit: Callable[[int, LocalState], Any]) -> Any:
        return visit(self._rank, self._local.state())

    def _run(self, round_: Round[Any]) -> Any:
        exchanges = GroupExchanges(self._group, self._plan, self._timings)
        for phase in round_.phases(self._plan):
            if isinstance(phase, ReplicaPhase):
                self._replica.load(self._model)
                worker = Worker(self._rank, self._replica, self._model, self._local, self._rows_of)
                running = phase.run(worker)
            else:
                running = phase.run(self._shard, exchanges)
            exchanges.sent += advance(running, exchanges.totals)
        return round_.conclude(self._plan, self._model, exchanges)

    def _all_to_all(self, objects: Sequence[Any]) -> list[Any]:
        with self._timings.of("exchange"):
            return self._group.all_to_all(objects)

    def _training_chunk(self, number: int) -> pa.RecordBatch | None:
        return self._rows["training"].chunk(number)

    def _rows_of(self, batch: BatchAddress) -> pa.RecordBatch | None:
        with self._timings.of("data"):
            self._driver.heartbeat()
            return self._feed.batch(batch)


def _own_address(executor: str, driver: ControlClient) -> str:
    """The address that Spark uses for this host, never what a host name resolves to here."""
    host = executor.rpartition(":")[0].strip("[]")
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return driver.local_address  # the one from which this executor reaches the driver
