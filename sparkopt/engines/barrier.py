"""One barrier stage whose workers stay resident and exchange tensors directly."""

import queue
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from pyspark import RDD, SparkContext
from torch import Tensor

from sparkopt.cluster import frames, resources
from sparkopt.cluster.jobs import timed_out
from sparkopt.cluster.tasks import run_task
from sparkopt.data.dataset import by_worker
from sparkopt.data.order import Slot
from sparkopt.engines.channel import Event, Hub, listen
from sparkopt.engines.engine import Engine, Setting
from sparkopt.engines.resident import Assignment, serve
from sparkopt.errors import ClusterError, WorkerLostError
from sparkopt.optim import wire
from sparkopt.worker.block import Block, add_terms
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.program import pack_for_workers
from sparkopt.worker.state import State, cut, join
from sparkopt.worker.summary import Tally

_ENCRYPTION = (
    "spark.ssl.enabled",
    "spark.ssl.rpc.enabled",
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
    "spark.io.encryption.enabled",
)
_CAUSE_SECONDS = 1.0  # how long a symptom waits for its cause to be reported


def driver_hosts(context: SparkContext) -> tuple[str, str]:
    """The host that the driver binds, never a wildcard, and the one that workers connect to."""
    conf = context.getConf()
    host = str(conf.get("spark.driver.host")).strip("[]")
    bound = str(conf.get("spark.driver.bindAddress", host)).strip("[]")
    return host if bound in ("0.0.0.0", "::") else bound, host


def check_cluster(context: SparkContext, workers: int, allow_unencrypted: bool) -> None:
    """Refuse at once what Spark would refuse after ten minutes, or should not be done silently."""
    if resources.is_enabled(context, resources.DYNAMIC_ALLOCATION):
        raise ClusterError(
            'engine="barrier" cannot run under dynamic allocation; use engine="rdd", or set '
            "spark.dynamicAllocation.enabled=false."
        )
    for key in _ENCRYPTION:
        if resources.is_enabled(context, key) and not allow_unencrypted:
            raise ClusterError(
                f'{key} is on, but engine="barrier" sends weights and spools rows unencrypted; use '
                'engine="rdd", or pass allow_unencrypted=True.'
            )
    try:
        listen(driver_hosts(context)[0]).close()
    except OSError as error:
        raise ClusterError(
            f"The driver cannot listen on {driver_hosts(context)[0]} ({error}); set "
            'spark.driver.bindAddress to one of its own addresses, or use engine="rdd".'
        ) from None
    if (slots := resources.await_slots(context, workers)) < workers:
        raise ClusterError(
            f'engine="barrier" needs {workers} task slots at once, and the cluster has {slots}; '
            'lower num_workers, add executors, or use engine="rdd".'
        )


class BarrierEngine(Engine):
    def __init__(self, setting: Setting, plan: Plan) -> None:
        super().__init__(setting, plan)
        self._context = setting.jobs.context
        self._ranks = range(plan.workers)
        self._resources = ExitStack()

    def start(self, state: State) -> None:
        plan, layout = self.plan, self.plan.layout
        self._launch()
        self._gather(self._ranks, "joined")
        workers = self._ask(self._ranks, "introduce")
        gpus = [worker["gpu"] for worker in workers]
        nccl = None not in gpus and len(set(gpus)) == len(gpus)  # NCCL needs a GPU per rank
        self._ask(self._ranks, "connect", (workers[0]["address"], workers[0]["port"]), nccl)

        weights = layout.flatten(state.tensors)
        buffers = {name: t for name, t in state.tensors.items() if name not in layout.shapes}
        shared: dict[str, Any] = {"weights": weights, "buffers": buffers}
        if plan.block_filter is not None:
            moved = bool(state.velocity)
            shared["velocity"] = (
                layout.flatten(state.velocity) if moved else torch.zeros_like(weights)
            )
        local = state.locals_for(plan)
        for rank in self._ranks:
            if plan.block_filter is None:
                arguments = (shared, cut(state.update, plan, rank), local(rank))
            else:
                arguments = (shared, local(rank), {})
            self._hub.send(rank, wire.dumps(("load", arguments)))
        self._gather(self._ranks, "reply")

    def train(self, steps: Sequence[Step], slots: Sequence[Slot]) -> Tally:
        return self._ask(self._ranks, "train", steps, slots)[0]

    def train_block(self, block: Block, slots: Sequence[Slot]) -> Tally:
        return self._ask(self._ranks, "train_block", block, slots)[0]

    def evaluate(self, averaged: bool) -> dict[str, np.ndarray]:
        chunks, rows = self.setting.validation_cut(self.plan.workers)
        return reduce(add_terms, self._ask(self._ranks, "evaluate", averaged, chunks, rows))

    def tensors(self, averaged: bool) -> dict[str, Tensor]:
        return self._ask(self._ranks, "tensors", averaged)[0]

    def state(self) -> State:
        plan, tensors = self.plan, self.tensors(averaged=False)

        def fetch(verb: str, rank: int) -> Any:
            return self._ask([rank], verb)[0]

        if plan.block_filter is not None:
            velocity = plan.layout.views(fetch("velocity", 0))
            return State(tensors, {}, velocity, plan.workers, partial(fetch, "update_state"))
        holders = self._ranks if plan.sharded or plan.layers else [0]
        state = State(tensors, join((fetch("update_state", rank) for rank in holders), plan))
        if plan.keeps_residuals:
            state.workers, state.local = plan.workers, partial(fetch, "residuals")
        return state

    def close(self) -> None:
        self._resources.close()

    def _launch(self) -> None:
        setting = self.setting
        deliveries = []
        for dataset in filter(None, (setting.training, setting.validation)):
            label = partial(by_worker, dataset.name)
            delivery = frames.deliver(dataset.pieces(self.plan.workers), label, self.plan.workers)
            deliveries.append(frames.own_shuffle(delivery, self._resources))
        self._hub = Hub(*driver_hosts(self._context))
        with ExitStack() as unless_launched:
            unless_launched.enter_context(closing(self._hub))
            assignment = Assignment(
                self._hub.ticket,
                setting.training.order,
                setting.program,
                pack_for_workers(self.plan),
            )
            task = partial(run_task, partial(serve, assignment))
            stage = frames.merge(*deliveries).barrier().mapPartitionsWithIndex(task)
            self._job = setting.jobs.in_background(partial(self._run_stage, stage))
            unless_launched.pop_all()
        self._resources.callback(self._dismiss)

    def _run_stage(self, stage: RDD) -> None:
        failure = None
        try:
            with self.setting.jobs.named(f"train on {self.plan.workers} resident workers"):
                stage.collect()
        except Exception as error:
            failure = error
        self._hub.events.put(Event(-1, "ended", failure))

    def _dismiss(self) -> None:
        self._hub.close()
        self._job.join(_CAUSE_SECONDS)  # idle workers leave at once, and Spark can reuse them
        deadline = time.monotonic() + 30
        while self._job.is_alive() and time.monotonic() < deadline:
            self.setting.jobs.cancel()
            self._job.join(_CAUSE_SECONDS)

    def _ask(self, ranks: Sequence[int], verb: str, *arguments: Any) -> list[Any]:
        message = wire.dumps((verb, arguments))
        for rank in ranks:
            self._hub.send(rank, message)
        return self._gather(ranks, "reply")

    def _gather(self, ranks: Iterable[int], kind: str) -> list[Any]:
        answers: dict[int, Any] = {}
        ranks, heard_at = list(ranks), time.monotonic()
        while len(answers) < len(ranks):
            try:
                event = self._hub.events.get(timeout=min(1.0, self.setting.timeout))
            except queue.Empty:
                if kind == "joined" and not answers:
                    heard_at = time.monotonic()  # waiting for busy slots is not a hang
                    if resources.task_slots(self._context) < self.plan.workers:
                        raise WorkerLostError("An executor was lost before the start.") from None
                elif time.monotonic() - heard_at > self.setting.timeout:
                    raise timed_out("A worker", self.setting.timeout) from None
                continue
            heard_at = time.monotonic()
            if event.kind == kind:
                answers[event.rank] = event.content
            elif event.kind != "beat":
                raise self._cause(event)
        return [answers[rank] for rank in ranks]

    def _cause(self, first: Event) -> Exception:
        """One worker's fault shows up as broken connections in all the others."""
        if first.kind == "ended" and first.content is not None:
            return first.content
        event, deadline = first, time.monotonic() + _CAUSE_SECONDS
        while event.kind != "fault":
            try:
                event = self._hub.events.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                return WorkerLostError(f"A worker or an executor was lost.\n{first.content or ''}")
        return event.content
