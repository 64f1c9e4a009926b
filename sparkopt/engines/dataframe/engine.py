"""The client's side of the dataframe engine, which turns rounds into queries.

The client holds the global model and any shards. A query brings each worker the model, its rows and
its own state, runs the replicas' phase, and sums what they sent. State is never changed in place,
so Spark may run a task twice.
"""

import pickle
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, cycle
from typing import Any

from pyspark.sql import DataFrame

from sparkopt.algorithms.base import Algorithm, Placement, ReplicaPhase, Round
from sparkopt.comm import wire
from sparkopt.engines.dataframe import tasks
from sparkopt.engines.dataframe.dataset import DealtDataset
from sparkopt.engines.dataframe.program import ShippedProgram
from sparkopt.engines.dataframe.router import SMALL_BYTES, Label
from sparkopt.engines.engine import FitContext, Result
from sparkopt.engines.on_driver import DriverEngine
from sparkopt.engines.replicas import Attempt
from sparkopt.engines.sums import Sums
from sparkopt.errors import SparkOptError, not_shared
from sparkopt.model.evaluation import Evaluation
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.pickling import pack_for_workers
from sparkopt.params.state import LocalState
from sparkopt.spark.records import Task, contents, framed, records_from
from sparkopt.spark.supervisor import Supervisor


class DataFrameEngine(DriverEngine):
    fit: FitContext[Supervisor, ShippedProgram, DealtDataset]

    def __init__(self, fit: FitContext, algorithm: Algorithm) -> None:
        super().__init__(fit, algorithm)
        self._router, self._ranks = self.fit.program.router, range(self.plan.workers)
        self._attempt = Attempt(uuid.uuid4().hex, fit.order, b"", pack_for_workers(algorithm))
        self._places = cycle(["even", "odd"])  # a round reads from one, and writes to the other
        self._states: DataFrame

    def start(self, placement: Placement) -> None:
        super().start(placement)
        if (local := placement.local) is not None:
            with self._queries("place the state"):
                first = (framed(Label.STATE, rank, local(rank)) for rank in self._ranks)
                self._states = self._router.upload("first_state", chain.from_iterable(first))

    def _evaluate(self, model: GlobalModel) -> list[Evaluation]:
        dataset = self.fit.validation
        assert dataset is not None
        with self._queries("validate"):
            on_replica, inputs = self._for_replicas(model)
            inputs += [self.fit.program.records, dataset.chunks(None)]
            found = self._router.send_to_workers(
                inputs, partial(on_replica.evaluate, dataset.order)
            )
            return list(map(pickle.loads, self._from_each(found)))

    def local_state(self, rank: int) -> LocalState:
        with self._queries(f"fetch the state of worker {rank}"):
            for state in wire.messages(contents(self._states.where(f"receiver = {rank}"))):
                return state
        raise not_shared()

    def visit_local_states(self, visit: Callable[[int, Any], Result]) -> list[Result]:
        with self._queries("store the workers' state"):
            frames = list(wire.frames(visit))
            if sum(map(len, frames)) > SMALL_BYTES:
                return [visit(rank, self.local_state(rank)) for rank in self._ranks]
            task = partial(tasks.visit_state, frames)
            return self._from_each(self._router.send_to_workers([self._states], task))

    def close(self) -> None:
        vars(self).pop("_states", None)
        self.fit.program.forget()  # it may have been lost with an executor
        # Spark keeps its Python workers, and so their replicas.
        is_large = self.plan.is_large or self.fit.program.is_large
        if (is_large or self.fit.hardware.device != "cpu") and self.fit.jobs.is_answering():
            with suppress(SparkOptError), self._queries("free the replicas"):
                idle = self._router.spark.range(0, len(self._ranks), numPartitions=len(self._ranks))
                records_from(idle, self._attempt.forget).count()

    def _on_replicas(self, round_: Round[Any], phase: ReplicaPhase) -> Sums:
        with self._queries(round_.description):
            return self._until_complete(round_, phase)

    def _until_complete(self, round_: Round[Any], phase: ReplicaPhase) -> Sums:
        on_replica, inputs = self._for_replicas(self._model)
        if phase.reads_local:
            inputs.append(self._states)
        if phase.batches:
            assert self.fit.training is not None
            inputs.append(self.fit.training.chunks_of(phase.batches))
        place = next(self._places) if phase.changes_local else None
        for program in self.fit.program.tries():
            arriving, task = [*inputs, *program], partial(on_replica.run, round_)
            if phase.gathers:
                arriving.append(self._router.to_all(self._router.send_to_workers(arriving, task)))
                task = partial(replace(on_replica, has_gathered=True).run, round_)
            total, states = self._query(arriving, task, place)
            is_complete = total.pieces == self.plan.workers**2
            self.fit.program.note(total.was_cold, is_complete)
            if is_complete:
                if states is not None:
                    self._states = states
                return Sums().add(total)
        raise not_shared()

    def _query(
        self, inputs: list[DataFrame], task: Task, place: str | None
    ) -> tuple[tasks.CountedSums, DataFrame | None]:
        """The total of what the tasks sent, and with a `place` for them their new states."""
        router, states = self._router, None
        sent = router.send_to_workers(inputs, task)
        if place is not None:
            output = router.scratch.put(place, sent)
            sent, states = (output.where(f"label = {label}") for label in (Label.SENT, Label.STATE))
        if self._is_smaller_summed():
            sent = router.send_to_workers([sent], tasks.add_up)
        parts = wire.messages(contents(sent))
        return reduce(tasks.CountedSums.add, parts, tasks.CountedSums()), states

    def _is_smaller_summed(self) -> bool:
        """Whether the sum has fewer bytes than the workers' terms, which may be compressed."""
        codec, layout = self.plan.codec, self.plan.layout
        term = codec.length(layout.size) if codec else layout.exchange_bytes
        return self.plan.workers * term > layout.exchange_bytes

    def _for_replicas(self, model: GlobalModel) -> tuple[tasks.OnReplica, list[DataFrame]]:
        """A small model travels in the plan, which Spark broadcasts."""
        router, frames = self._router, list(wire.frames(model.for_replicas()))
        if sum(map(len, frames)) <= SMALL_BYTES:
            return tasks.OnReplica(self._attempt, frames), []
        uploaded = router.upload("model", ((Label.MODEL, 0, frame) for frame in frames))
        return tasks.OnReplica(self._attempt, ()), [router.to_all(uploaded)]

    def _from_each(self, records: DataFrame) -> list[Any]:
        answers = list(wire.messages(contents(records)))
        if len(answers) != self.plan.workers:
            raise not_shared()
        return answers

    def _queries(self, description: str) -> AbstractContextManager[None]:
        return self.fit.jobs.named(description, timeout=self.fit.options.timeout)
