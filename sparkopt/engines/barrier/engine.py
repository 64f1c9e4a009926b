"""The driver's side of the barrier engine, which launches the workers and sends them commands."""

import logging
import math
import queue
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from pyspark import RDD, SparkContext
from torch import Tensor

from sparkopt.algorithms.base import Algorithm, Placement, Round
from sparkopt.comm import wire
from sparkopt.comm.group import nccl_failed
from sparkopt.comm.hosts import hosts_of
from sparkopt.comm.transport import Hosts
from sparkopt.engines.barrier.control import ControlServer, Event, Stack, stalled
from sparkopt.engines.barrier.requirements import check_cluster, driver_hosts
from sparkopt.engines.barrier.worker import BarrierWorker, Introduction, Launch, serve
from sparkopt.engines.classic import ClassicEngine
from sparkopt.engines.engine import IMPORT_SECONDS, EngineOptions, FitContext, Result
from sparkopt.engines.timings import Timings
from sparkopt.errors import ClusterError, WorkerLostError, WorkerTimeoutError, died_building
from sparkopt.model.evaluation import Evaluation
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.pickling import pack_for_workers
from sparkopt.params.state import LocalState, UpdateState
from sparkopt.spark import resources, status
from sparkopt.spark.resources import Hardware
from sparkopt.spark.supervisor import Cleanup
from sparkopt.spark.tasks import run_task

logger = logging.getLogger("sparkopt")

_CAUSE_SECONDS = 1.0  # how long a symptom waits for its cause to be reported
_NCCL_SECONDS = 60.0  # to connect, since on a wrong interface it waits for ever
_WITHOUT_NCCL = "shared memory and gloo" if sys.platform == "linux" else "gloo"
_RECHECK_SECONDS = 15  # how often Spark looks again for a barrier job's slots


class _TooFewSlotsError(WorkerLostError):
    """Spark has refused the stage for `slot_timeout` seconds, and the slots cannot be counted."""


class BarrierEngine(ClassicEngine):
    """Holds no tensors on the driver: each worker has the global model and its own state."""

    connects_workers = True

    def __init__(self, fit: FitContext, algorithm: Algorithm) -> None:
        super().__init__(fit, algorithm)
        self._context = fit.jobs.context
        self._ranks, self._timeout = range(self.plan.workers), fit.options.timeout
        self._resources = Cleanup()

    @staticmethod
    def check_cluster(
        context: SparkContext, options: EngineOptions, workers: int, model_bytes: int
    ) -> None:
        wanted = options.resources
        check_cluster(context, workers, options.allow_unencrypted, options.slot_timeout, wanted)

    @staticmethod
    def workers_after_loss(fit: FitContext, workers: int, error: Exception) -> int:
        options = fit.options
        fewest = min(options.min_workers or workers, workers)
        if isinstance(error, _TooFewSlotsError):
            slots, found = min(fewest, workers - 1), "Fewer than"
        else:
            slots = resources.await_slots(
                fit.jobs.context, workers, options.slot_timeout, options.resources
            )
            found = f"Only {slots} of"
        if slots < fewest:
            raise ClusterError(
                f"{found} {workers} task slots came back in {options.slot_timeout:g} s; "
                'lower `min_workers`, raise `slot_timeout`, or use engine="rdd".'
            )
        if slots < workers:
            logger.warning("Going on with %d of %d workers.", slots, workers)
        return min(slots, workers)

    @staticmethod
    def backend(options: EngineOptions, hardware: Hardware, workers: int) -> str:
        if options.backend or workers == 1:
            return options.backend or "gloo"
        return "nccl" if hardware.exclusive_gpus else _WITHOUT_NCCL

    def start(self, placement: Placement) -> None:
        self._launch()
        to_load = max(self._timeout, IMPORT_SECONDS)
        self._gather(self._ranks, "joined", to_load)
        workers = self._introductions(to_load)
        self._ask(self._ranks, BarrierWorker.connect, (workers[0].address, workers[0].port))
        if self._takes_nccl([worker.gpu for worker in workers]):
            self._send(self._ranks, BarrierWorker.add_nccl)
            try:
                self._gather(self._ranks, "reply", min(self._timeout, _NCCL_SECONDS))
            except WorkerTimeoutError:
                raise nccl_failed("It was still trying when its time ran out.") from None
        elif (self.fit.options.backend or _WITHOUT_NCCL) != "gloo":
            self._share_memory([worker.address for worker in workers])
        self._place(placement, len({worker.device_type for worker in workers}) == 1)

    def run(self, rounds: Sequence[Round[Result]]) -> tuple[list[Result], Timings]:
        return self._ask(self._ranks, BarrierWorker.run, rounds)[0]

    def evaluate(self, weights: Round[Tensor] | None) -> list[Evaluation]:
        return self._ask(self._ranks, BarrierWorker.evaluate, weights)

    def model(self) -> GlobalModel:
        return self._ask([0], BarrierWorker.model)[0]

    def local_state(self, rank: int) -> LocalState:
        return self._ask([rank], BarrierWorker.local_state)[0]

    def shard_state(self, rank: int) -> UpdateState:
        return self._ask([rank], BarrierWorker.shard_state)[0]

    def visit_local_states(self, visit: Callable[[int, Any], Result]) -> list[Result]:
        return self._ask(self._ranks, BarrierWorker.visit_local_state, visit)

    def close(self) -> None:
        self._resources.close()

    def _introductions(self, timeout: float) -> list[Introduction]:
        """A worker answers once it has loaded the model, or built it."""
        self._send(self._ranks, BarrierWorker.introduce)
        try:
            return self._gather(self._ranks, "reply", timeout)
        except WorkerLostError as error:
            if self.plan.checksums is None or not self._server.left:
                raise
            raise died_building(self._server.hosts[self._server.left[0]], error) from None

    def _place(self, placement: Placement, devices_agree: bool) -> None:
        model, local, shard, _ = placement
        for rank in self._ranks:
            states = (local(rank) if local else None, shard(rank) if shard else None)
            self._send([rank], BarrierWorker.load, self._for(rank, model), *states, devices_agree)
        self._gather(self._ranks, "reply")

    def _for(self, rank: int, model: GlobalModel) -> GlobalModel:
        return model

    def _takes_nccl(self, gpus: Sequence[str | None]) -> bool:
        asked = self.fit.options.backend
        if self.backend(self.fit.options, self.fit.hardware, len(gpus)) != "nccl":
            return False
        if asked == "nccl" and None in gpus:
            raise ClusterError(
                'backend="nccl" needs a whole GPU and NCCL on every worker; leave it out.'
            )
        if asked is None and (None in gpus or len(set(gpus)) < len(gpus)):
            logger.warning("Using gloo after all: NCCL needs a whole GPU for each worker.")
            return False
        return True

    def _share_memory(self, addresses: Sequence[str]) -> None:
        if len(hosts := hosts_of(addresses)) == len(addresses):
            return
        self._warn_of_futile_compression(hosts)
        secret = secrets.token_bytes(32)
        obstacles, *_ = self._ask(self._ranks, BarrierWorker.add_shared_memory, hosts, secret)
        if obstacles:
            rank = min(obstacles)
            logger.warning(
                "%d workers cannot share memory with the others on their host (at %s: %s), so they "
                'use gloo, which is slower. With backend="gloo" it is not tried.',
                *(len(obstacles), addresses[rank], obstacles[rank]),
            )

    def _warn_of_futile_compression(self, hosts: Hosts) -> None:
        """A host sends a compressed term for each worker and gets one back, or else one whole."""
        codec, layout, most = self.plan.codec, self.plan.layout, max(map(len, hosts))
        whole = layout.size * layout.exchange_dtype.itemsize
        if codec and len(hosts) > 1 and (most + 1) * codec.length(layout.size) >= 2 * whole:
            logger.warning(
                "With %d workers on a host, compression sends no less than their sum in shared "
                "memory would; leave it out, or have fewer workers with a larger spark.task.cpus.",
                most,
            )

    def _launch(self) -> None:
        fit, workers = self.fit, self.plan.workers
        datasets = list(filter(None, (fit.training, fit.validation)))
        first, *others = (dataset.dealt(workers) for dataset in datasets)
        for dataset in datasets:
            self._deal(dataset.name, dataset.dealt(workers))
        groups = [dataset.chunk_groups(workers) for dataset in datasets]
        self._server = ControlServer(*driver_hosts(self._context), self._timeout)
        with ExitStack() as unless_launched:
            unless_launched.enter_context(closing(self._server))
            algorithm = pack_for_workers(self.algorithm)
            driver, is_large = self._server.endpoint, self.plan.is_large
            launch = Launch(driver, groups, fit.program, algorithm, self._timeout, is_large)
            task = partial(run_task, partial(serve, launch))
            stage = first.merge(*others).rdd.barrier().mapPartitionsWithIndex(task)
            stage = fit.options.resources.given_to(stage)
            self._job = fit.jobs.in_background(partial(self._run_stage, stage))
            unless_launched.pop_all()
        self._listed_at = time.monotonic()
        self._resources.callback(self._dismiss)

    def _run_stage(self, stage: RDD) -> None:
        failure = None
        try:
            name = f"train on {self.plan.workers} barrier workers"
            with self.fit.jobs.named(name, timeout=math.inf):  # `_gather` sees their progress
                stage.collect()
        except Exception as error:
            failure = error
        self._server.events.put(Event(-1, "ended", failure))

    def _dismiss(self) -> None:
        self._server.close()
        self._job.join(_CAUSE_SECONDS)  # idle workers leave at once, and Spark can reuse them
        deadline = time.monotonic() + 30
        while self._job.is_alive() and time.monotonic() < deadline:
            self.fit.jobs.cancel()
            self._job.join(_CAUSE_SECONDS)

    def _ask(self, ranks: Sequence[int], command: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call a method of `BarrierWorker` on these ranks, and give their answers."""
        self._send(ranks, command, *arguments)
        return self._gather(ranks, "reply")

    def _send(self, ranks: Sequence[int], command: Callable[..., Any], *arguments: Any) -> None:
        try:
            for frame in wire.frames((command, arguments)):
                for rank in ranks:
                    self._server.send(rank, frame)
        except TimeoutError:
            raise stalled({rank: ()}, self._server.hosts, self._timeout) from None

    def _gather(self, ranks: Sequence[int], kind: str, timeout: float | None = None) -> list[Any]:
        answers: dict[int, Any] = {}
        stacks: dict[int, Stack] = {}
        timeout, heard_at = timeout or self._timeout, time.monotonic()
        while len(answers) < len(ranks):
            try:
                event = self._server.events.get(timeout=min(1.0, timeout))
            except queue.Empty:
                event = None
            if event is None:
                if kind == "joined" and not answers and self._waits_for_slots():
                    heard_at = time.monotonic()
            elif event.kind == "stalled":
                stacks[event.rank] = event.content
            elif event.kind in (kind, "heartbeat"):
                heard_at, stacks[event.rank] = time.monotonic(), ()
                answers |= {event.rank: event.content} if event.kind == kind else {}
            else:
                raise self._cause(event)
            if time.monotonic() - heard_at > timeout:
                silent = {rank: stacks.get(rank, ()) for rank in ranks if rank not in answers}
                raise stalled(silent, self._server.hosts, timeout)
        return [answers[rank] for rank in ranks]

    def _waits_for_slots(self) -> bool:
        if self.fit.jobs.runs_last_stage():
            return False
        if status.task_slots(self._context, self.fit.options.resources) < self.plan.workers:
            raise WorkerLostError("An executor was lost before the start.")
        # An estimate may be too high, but Spark lists a barrier job only once it has the slots.
        if status.counts_slots(self._context) or self.fit.jobs.running():
            self._listed_at = time.monotonic()
        elif time.monotonic() - self._listed_at > self.fit.options.slot_timeout + _RECHECK_SECONDS:
            raise _TooFewSlotsError(f"Spark has not found {self.plan.workers} task slots.")
        return True

    def _cause(self, first: Event) -> Exception:
        """One worker's fault shows up as broken connections in all the others."""
        if first.kind == "ended" and first.content is not None:
            return first.content
        event, deadline = first, time.monotonic() + _CAUSE_SECONDS
        while event.kind != "fault":
            try:
                event = self._server.events.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                return WorkerLostError(f"A worker or an executor was lost.\n{first.content or ''}")
        return event.content
