"""Replicas in short tasks, which may each land in another Python worker."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsBytes

import pyarrow as pa
import torch
from pyspark import TaskContext

from sparkopt.algorithms.base import Algorithm, ReplicaPhase, Worker
from sparkopt.comm.collectives import Collective, run_phase
from sparkopt.data.order import BatchAddress, Order
from sparkopt.devices.allocator import free_garbage
from sparkopt.devices.flags import flags_set
from sparkopt.devices.gpus import release_gpu, task_device
from sparkopt.engines.timings import Timings
from sparkopt.model.batches import RowsOf
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.replica import Replica
from sparkopt.params.state import LocalState
from sparkopt.spark.broadcasts import as_file

ReadModel = Callable[[Replica], GlobalModel]
"""It may read the weights straight into the replica's."""

# Only caches: a task overwrites all of a replica's state before it uses it.
_algorithms: dict[str, Algorithm] = {}
_replicas: dict[tuple[str, torch.device], Replica] = {}
_CACHED_ATTEMPTS = 2


def _cached(cache: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    if key not in cache:
        while len(cache) >= _CACHED_ATTEMPTS:
            del cache[next(iter(cache))]
        cache[key] = make()
    return cache[key]


def _drop(keys: list[tuple[str, torch.device]]) -> None:
    if any([_replicas.pop(key).plan.is_large for key in keys]):  # noqa: C419
        free_garbage()
    release_gpu()


class TaskOutput(NamedTuple):
    sent: list[Collective]
    timings: Timings
    local: Any  # what the algorithm's `open_local` made


@dataclass(frozen=True)
class Attempt:
    """The handle through which a task finds what the Python worker has cached, or loads it."""

    name: str
    order: Order
    program: SupportsBytes
    pickled_algorithm: SupportsBytes

    @property
    def algorithm(self) -> Algorithm:
        return _cached(_algorithms, self.name, lambda: pickle.loads(bytes(self.pickled_algorithm)))

    def load(self, read_model: ReadModel) -> tuple[Replica, GlobalModel]:
        """A replica that holds the values of the global model."""
        plan = self.algorithm.plan
        task: Any = TaskContext.get()
        device = task_device(task, plan.device)

        def make() -> Replica:
            has_spare_core = task is not None and (task.cpus() or 1) > 1
            with flags_set(plan.flags):
                return Replica(as_file(self.program), plan, device, has_spare_core)

        key = (self.name, device)
        if (device.type != "cpu" or plan.is_large) and key not in _replicas:
            _drop(list(_replicas))  # there may be no room for the replica of another fit
        replica: Replica = _cached(_replicas, key, make)
        model = read_model(replica)
        if not replica.changes.can_load(model):
            replica = _replicas[key] = make()
        replica.load(model)
        return replica, model

    def run(
        self,
        phase: ReplicaPhase,
        rank: int,
        read_model: ReadModel,
        states: Iterator[LocalState],
        open_rows: Callable[[], RowsOf],
        read_gathered: Callable[[], list[Any]] | None = None,
    ) -> TaskOutput:
        """Its arguments are read in their order, so they may share one stream.

        Without `read_gathered`, a phase that gathers ends at its `AllGatherObject`.
        """
        algorithm, timings = self.algorithm, Timings()
        with timings.of("exchange"):
            replica, model = self.load(read_model)
            local = algorithm.open_local(rank, replica, next(states) if phase.reads_local else None)
        feed, delivered = open_rows(), set(phase.batches)
        with timings.of("exchange"):
            gathered = read_gathered() if read_gathered else None

        def rows_of(batch: BatchAddress) -> pa.RecordBatch | None:
            with timings.of("data"):
                return feed(batch) if batch in delivered else None  # a prefetcher asks for more

        with timings.of("compute"), flags_set(algorithm.plan.flags):
            running = phase.run(Worker(rank, replica, model, local, rows_of, gathered))
            with closing(running):
                sent = run_phase(running, lambda _: None)
        replica.store.release()  # this process may run another kind of task next
        return TaskOutput(sent, timings, local)

    def evaluate(
        self, replica: Replica, rank: int, batches_of: Callable[[int], Iterable[pa.RecordBatch]]
    ) -> bytes:
        """The pickled `Evaluation` of a worker's rows, which it asks for in batches of a size."""
        rows = batches_of(self.order.lanes(rank, replica.plan.workers))
        with flags_set(replica.plan.flags):
            return pickle.dumps(replica.evaluate(rows, rank, self.order.batch_size))

    def forget(self, *_: Any) -> Iterator[Any]:
        """A task that frees this process's replica."""
        _drop([key for key in _replicas if key[0] == self.name])
        yield from ()
