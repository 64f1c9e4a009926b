"""One barrier worker's state, and its rounds in a process group. It needs no Spark."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from torch import Tensor

from sparkopt.algorithms.base import Algorithm, Round, Worker
from sparkopt.comm.collectives import run_phase
from sparkopt.comm.group import Group, PeerLost
from sparkopt.data.order import BatchAddress
from sparkopt.devices.transfers import to_host
from sparkopt.engines.barrier.collectives import GroupCollectives
from sparkopt.engines.timings import Timings
from sparkopt.model.batches import RowsOf
from sparkopt.model.evaluation import Evaluation
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.replica import Replica
from sparkopt.params.state import LocalState, UpdateState


class Rank:
    """It holds a copy of the global model and its own state, all on the replica's device."""

    _collectives_class = GroupCollectives

    def __init__(
        self,
        algorithm: Algorithm,
        replica: Replica,
        group: Group,
        rows_of: RowsOf,
        heartbeat: Callable[[], None] = lambda: None,
        devices_agree: bool = True,
    ) -> None:
        self._algorithm, self._plan, self._replica = algorithm, algorithm.plan, replica
        self._rank, self._rows, self._heartbeat = group.rank, rows_of, heartbeat
        self._collectives = self._collectives_class(group, self._plan, replica.store)
        self._data_seconds = 0.0
        replica.connect(group.rank, self._collectives.all_to_all, devices_agree)

    def load(self, model: GlobalModel, local: LocalState, shard: UpdateState | None) -> None:
        self.model = model.beside(self._replica.store.weights)
        self.local = self._algorithm.open_local(self._rank, self._replica, local)
        if shard is not None:
            segments = self._plan.segments(self.model.weights, self._rank)
            self.shard = self._algorithm.open_shard(self._rank, segments, shard)

    def run(self, rounds: Sequence[Round[Any]]) -> tuple[list[Any], Timings]:
        timings, self._data_seconds, self._collectives.seconds = Timings(), 0.0, 0.0
        with timings.of("compute"):
            results = self._run_and_read(rounds)
            timings.count("data", self._data_seconds)
            timings.count("exchange", self._collectives.seconds)
        return results, timings

    def evaluate(
        self, weights: Round[Tensor] | None, batches: Iterable[pa.RecordBatch], batch_size: int
    ) -> Evaluation:
        model, replica = self.model, self._replica
        if weights is None:
            replica.load(model)
            return replica.evaluate(batches, self._rank, batch_size)
        trained = model.weights.clone()  # they may be the replica's own memory
        replica.load(replace(model, weights=self._run(weights)))
        evaluation = replica.evaluate(batches, self._rank, batch_size)
        model.weights.copy_(trained)
        return evaluation

    def close(self) -> None:
        self._collectives.close()

    def _run_and_read(self, rounds: Sequence[Round[Any]]) -> list[Any]:
        results: list[Any] = []

        def read() -> list[Any]:
            finished = zip(rounds, to_host(results), strict=False)
            return [round_.read(result, self._plan) for round_, result in finished]

        try:
            results.extend(map(self._run, rounds))
        except PeerLost:  # after which a GPU may never finish its queue
            raise
        except Exception:
            read()  # which raises if the cause was a NaN in an earlier round
            raise
        return read()

    def _run(self, round_: Round[Any]) -> Any:
        on_replicas, on_shards, conclude = round_.phases(self._plan)
        collectives = self._collectives
        if on_replicas is not None:
            self._replica.load(self.model)
            worker = Worker(self._rank, self._replica, self.model, self.local, self._rows_of)
            collectives.sent += run_phase(on_replicas.run(worker), collectives.all_gather_object)
        for phase in on_shards:
            running = phase.run(self.shard, collectives)
            collectives.sent += run_phase(running, collectives.all_reduce)
        result = conclude(self.model, collectives)
        collectives.sent.clear()
        return result

    def _rows_of(self, batch: BatchAddress) -> pa.RecordBatch | None:
        self._heartbeat()
        began_at = time.perf_counter()
        rows = self._rows(batch)
        self._data_seconds += time.perf_counter() - began_at
        return rows
