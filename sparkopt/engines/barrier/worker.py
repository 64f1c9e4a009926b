"""A barrier worker: it takes in its rows, then obeys the driver until the driver hangs up."""

import ipaddress
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark import BarrierTaskContext
from torch import Tensor

from sparkopt.algorithms.base import Algorithm, Round
from sparkopt.comm.group import Group, PeerLost
from sparkopt.comm.nccl import gpu_for_nccl
from sparkopt.comm.transport import Hosts
from sparkopt.data.chunk_groups import ChunkGroups, SpooledRows
from sparkopt.data.feed import Feed
from sparkopt.data.spool import Spool, unlabelled
from sparkopt.devices.allocator import free_garbage, heap_kept
from sparkopt.devices.flags import flags_set
from sparkopt.devices.gpus import release_gpu, task_device
from sparkopt.engines.barrier.control import ControlClient, Endpoint, listen
from sparkopt.engines.barrier.rank import Rank
from sparkopt.engines.barrier.sharded_rank import ShardedRank
from sparkopt.engines.timings import Timings
from sparkopt.model.evaluation import Evaluation
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.replica import Replica
from sparkopt.params.state import LocalState, UpdateState
from sparkopt.spark.broadcasts import Published, as_file
from sparkopt.spark.tasks import explain

_STACK_SECONDS = 10.0  # between two stacks of a silent worker
_LARGEST_KEPT_IF_SHARDED = 1 << 20  # bytes; blocks of many sizes would fragment the heap


@dataclass(frozen=True)
class Launch:
    """What the barrier task is started with."""

    driver: Endpoint
    datasets: Sequence[ChunkGroups]
    program: Published
    pickled_algorithm: bytes
    timeout: float
    is_large: bool


class Introduction(NamedTuple):
    """Where a worker is, for the driver to tell the others."""

    address: str
    port: int | None  # of the rendezvous, on rank 0
    gpu: str | None  # its UUID, if NCCL can use it
    device_type: str


def serve(launch: Launch, rank: int, pieces: Iterable[bytes]) -> Iterator[None]:
    """The barrier task. It reports faults itself, as Spark would often show only a bystander's."""
    with ExitStack() as stack:
        client = ControlClient(launch.driver, rank, min(launch.timeout / 4, _STACK_SECONDS))
        driver = stack.enter_context(closing(client))
        try:
            spool = stack.enter_context(closing(Spool()))
            _take_in(pieces, spool, driver)
            BarrierWorker(launch, rank, driver, spool, stack).obey()
        except Exception as error:
            lost = isinstance(error, PeerLost)
            with suppress(OSError):
                driver.send(*(("peer lost", str(error)) if lost else ("fault", explain(error))))
    if launch.is_large:
        free_garbage()
    release_gpu()
    yield from ()


def _take_in(pieces: Iterable[bytes], spool: Spool, driver: ControlClient) -> None:
    try:
        for piece in pieces:
            spool.add(*unlabelled(piece))
            driver.heartbeat()
    except (EOFError, ConnectionError) as error:  # the JVM lost a shuffle file, and hung up
        raise PeerLost(repr(error)) from None


class BarrierWorker:
    """The public methods after `obey` are the commands that the driver sends."""

    def __init__(
        self, launch: Launch, rank: int, driver: ControlClient, spool: Spool, stack: ExitStack
    ) -> None:
        self._rank, self._driver, self._stack = rank, driver, stack
        self._algorithm: Algorithm = pickle.loads(launch.pickled_algorithm)
        self._plan, self._order = self._algorithm.plan, launch.datasets[0].order
        self._rows = {groups.name: SpooledRows(groups, spool) for groups in launch.datasets}
        task = BarrierTaskContext.get()
        executors = [info.address for info in task.getTaskInfos()]
        self._address = _own_address(executors[rank], driver)
        self._device = task_device(task, self._plan.device, rank_on_host(executors, rank))
        stack.enter_context(flags_set(self._plan.flags))
        if self._plan.shards_model:  # from the start, or the whole weights would stay in the heap
            stack.enter_context(heap_kept(_LARGEST_KEPT_IF_SHARDED))
        replica = Replica(as_file(launch.program), self._plan, self._device, task.cpus() > 1, rank)
        self._replica = stack.enter_context(closing(replica))
        self._store_socket: socket.socket | None = None

    def obey(self) -> None:
        while message := self._driver.receive():
            command, arguments = message
            self._driver.send("reply", command(self, *arguments))
            del message, arguments  # they may hold a whole model

    def introduce(self) -> Introduction:
        if self._rank == 0:
            self._store_socket = self._stack.enter_context(listen(self._address))
        port = self._store_socket.getsockname()[1] if self._store_socket else None
        return Introduction(self._address, port, gpu_for_nccl(self._device), self._device.type)

    def connect(self, store_at: tuple[str, int]) -> None:
        rank, workers, address = self._rank, self._plan.workers, self._address
        group = Group(rank, workers, address, store_at, self._store_socket, self._device)
        self._group = self._stack.enter_context(closing(group))

    def add_nccl(self) -> None:
        self._group.add_nccl(encodes=self._plan.codec is not None)

    def add_shared_memory(self, hosts: Hosts, secret: bytes) -> dict[int, str]:
        return self._group.add_shared_memory(hosts, secret)

    def load(
        self, model: GlobalModel, local: LocalState, shard: UpdateState | None, devices_agree: bool
    ) -> None:
        if not self._plan.shards_model:
            self._stack.enter_context(heap_kept())
        feed = Feed(self._order, self._rank, self._plan.workers, self._training_chunk)
        rank = (ShardedRank if self._plan.shards_model else Rank)(
            self._algorithm,
            self._replica,
            self._group,
            feed.batch,
            self._driver.heartbeat,
            devices_agree,
        )
        self._state = self._stack.enter_context(closing(rank))
        self._state.load(model, local, shard)

    def run(self, rounds: Sequence[Round[Any]]) -> tuple[list[Any], Timings] | None:
        """Only rank 0 answers, since all come to the same results."""
        answer = self._state.run(rounds)
        return None if self._rank else answer

    def evaluate(self, weights: Round[Tensor] | None) -> Evaluation:
        def batches() -> Iterator[pa.RecordBatch]:
            size = self._order.lanes(self._rank, self._plan.workers)
            for batch in self._rows["validation"].in_stored_order(size):
                self._driver.heartbeat()
                yield batch

        return self._state.evaluate(weights, batches(), self._order.batch_size)

    def model(self) -> GlobalModel:
        return self._state.model

    def local_state(self) -> LocalState:
        return self._state.local.state()

    def shard_state(self) -> UpdateState:
        return self._state.shard.state()

    def visit_local_state(self, visit: Callable[[int, LocalState], Any]) -> Any:
        return visit(self._rank, self.local_state())

    def on_rank(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return method(self._state, *arguments)

    def _training_chunk(self, number: int) -> pa.RecordBatch | None:
        return self._rows["training"].chunk(number)


def rank_on_host(executors: Sequence[str], rank: int) -> int:
    """How many workers before this one have its host, given each one's "host:port"."""
    hosts = list(map(_host, executors))
    return hosts[:rank].count(hosts[rank])


def _host(executor: str) -> str:
    return executor.rpartition(":")[0].strip("[]")


def _own_address(executor: str, driver: ControlClient) -> str:
    """The address that Spark uses for this host, never what a host name resolves to here."""
    try:
        address = str(ipaddress.ip_address(_host(executor)))
        listen(address).close()  # behind NAT it is on none of this host's interfaces
    except (ValueError, OSError):
        return driver.local_address  # the one from which this executor reaches the driver
    return address
