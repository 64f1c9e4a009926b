"""The start of a fit on RDDs, with a SparkContext to ask about the cluster."""

import logging
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial

from pyspark import SparkContext, StorageLevel
from pyspark.sql import DataFrame
from torch import nn

from sparkopt.comm import wire
from sparkopt.data.dataset import DataOptions, Dataset
from sparkopt.data.shuffled import ShuffledDataset
from sparkopt.engines.barrier import requirements as barrier
from sparkopt.engines.classic import ClassicEngine
from sparkopt.engines.engine import FitContext
from sparkopt.engines.timings import Timings
from sparkopt.errors import ClusterError, NeedsBarrier
from sparkopt.spark import resources, settings, status
from sparkopt.spark.broadcasts import Published
from sparkopt.spark.jobs import Jobs
from sparkopt.spark.jvm_rdds import blobs_for
from sparkopt.spark.rdds import key
from sparkopt.spark.resources import Hardware
from sparkopt.training.options import TrainerOptions
from sparkopt.training.startup import memory
from sparkopt.training.startup.base import Startup, T

logger = logging.getLogger("sparkopt")


class ClassicStartup(Startup):
    @cached_property
    def workers(self) -> int:
        given, context = self._given, self._context
        resources.await_executors(context, given.slot_timeout)
        workers = super().workers
        # The barrier engine is about to be refused.
        if settings.scales(context) and given.num_workers is None and given.engine != "barrier":
            logger.warning(
                "Under dynamic allocation or autoscaling the cluster grows only for the tasks that "
                "wait, so this run keeps the %d worker(s) that it has slots for now; set "
                "num_workers to as many as you want.",
                workers,
            )
        return workers

    @cached_property
    def options(self) -> TrainerOptions:
        """Those given, with the engine that the program needs, or for "auto" the fastest."""
        given = self._given
        if given.shard_model:
            if given.engine is None:
                logger.warning('Using engine="barrier", since shard_model=True needs it.')
            return replace(given, engine="barrier")
        if given.engine is None:
            if self._program.build is not None:
                with suppress(ClusterError):
                    self._check_barrier()
                    logger.warning('Using engine="barrier", on which a worker builds only once.')
                    return replace(given, engine="barrier")
            elif self._trains_sync_batch_norm():
                with suppress(NeedsBarrier):  # only a pass that does call it is refused
                    self.require_barrier(NeedsBarrier.of("SyncBatchNorm"))
                    return replace(given, engine="barrier")
            return replace(given, engine="rdd")
        if given.engine != "auto":
            return given
        try:
            self._check_barrier()
        except ClusterError as obstacle:
            logger.warning('Using engine="rdd", since %s.', str(obstacle).partition(";")[0])
            return replace(given, engine="rdd", shard_optimizer=None, backend=None)
        logger.info('Using engine="barrier", since it has its %d task slots.', self.workers)
        return replace(given, engine="barrier")

    def open(self, stack: ExitStack, timings: Timings) -> FitContext:
        with timings.of("startup"):
            self._check_cluster()
        return super().open(stack, timings)

    def require_barrier(self, need: NeedsBarrier) -> None:
        if (given := self._given).engine == "rdd":
            raise need
        try:
            self._check_barrier(given.slot_timeout)
        except ClusterError as obstacle:
            cure = _without_rdd(obstacle)
            raise NeedsBarrier(
                f"{need.reason}, and {cure} Or else use num_workers=1, or BMUF."
            ) from None
        logger.warning('Using engine="barrier", since %s.', need.reason)

    def on_a_worker(self, work: Callable[[], T], stack: ExitStack) -> T:
        self._check_engine(model_bytes=0)  # since building may take minutes
        return super().on_a_worker(work, stack)

    def _check_barrier(self, slot_timeout: float = 0) -> None:
        given = self._given
        barrier.check_cluster(
            self._context, self.workers, given.allow_unencrypted, slot_timeout, given.resources
        )

    def _check_resources(self) -> None:
        resources.check_task_resources(self._context, self._given.resources)

    def _frames_from_a_worker(
        self, task: Callable[[], Iterable[bytes]], stack: ExitStack
    ) -> Iterable[bytes]:
        context, kind = self._context, blobs_for(self._spark)
        one = kind.of_tasks(context, [lambda *_: ()], stack).with_resources(self._given.resources)
        frames = one.map(lambda *_: ((key(1), frame) for frame in task()))
        most = max(int(resources.safe_result_size(context) / wire.FRAME_BYTES), 1)
        return frames.persist(StorageLevel.DISK_ONLY, stack).stream(most, stack)

    def _trains_sync_batch_norm(self) -> bool:
        """Known before the start, it spares the fit an attempt on rdd."""
        objects = self.objects
        if not (objects.synchronous and "training" in self._frames and self.workers > 1):
            return False
        with objects.in_training_modes():
            return any(
                isinstance(m, nn.SyncBatchNorm) and m.training for m in objects.model.modules()
            )

    @property
    def _context(self) -> SparkContext:
        return self._spark.sparkContext

    def _count_slots(self) -> int:
        return status.task_slots(self._context, self._given.resources)

    def _count_gpus(self) -> int:
        return resources.count_gpus(self._context, self._given.resources)

    def _send_program(self, stack: ExitStack) -> Published:
        return Published.of_bytes(self._context, self._pickled_program(), stack)

    def _probing(self, program: Published) -> AbstractContextManager[Callable[[], Hardware]]:
        """The executors import torch while the driver plans the query of the rows."""
        context, device = self._context, self.options.device
        wanted = self._given.resources
        probe = partial(resources.probe_executors, context, program, self.workers, device, wanted)

        def check(jobs: Jobs) -> Hardware:
            gpus = self._ask_executors(probe, "check the executors", jobs)
            return resources.expected_hardware(gpus, device, wanted.gpus_in(context))

        assert isinstance(self._jobs, Jobs)
        return self._jobs.meanwhile(check)

    def _dataset(self, df: DataFrame, name: str, options: DataOptions, stack: ExitStack) -> Dataset:
        return ShuffledDataset(df, name, options, stack)

    def _check_engine(self, model_bytes: int) -> None:
        options, engine = self.options, self.options.engine_class
        assert issubclass(engine, ClassicEngine)
        try:
            engine.check_cluster(self._context, options.engine_options, self.workers, model_bytes)
        except ClusterError as obstacle:
            raise (
                ClusterError(_without_rdd(obstacle)) if options.shard_model else obstacle
            ) from None

    def _check_cluster(self) -> None:
        options, objects, context = self.options, self.objects, self._context
        frozen, workers = objects.frozen_bytes(), self.workers
        model = frozen + objects.trained_bytes()
        self._check_engine(model)
        shares, on_driver = workers if options.shard_model else 1, objects.built is None
        needs = memory.Needs(worker=model // shares, driver=on_driver * model)
        if "training" in self._frames:
            algorithm = objects.algorithm(options.plan(objects, workers))
            least = algorithm.footprint(objects.state_bytes())
            on_gpu = options.device == "cuda" or options.resources.gpus_in(context) > 0
            worker = needs.worker if on_gpu else frozen // shares + least.worker
            needs = memory.Needs(worker, on_driver * frozen + least.driver)
        at_once = min(workers, max(self._count_slots(), 1))
        memory.check(context.getConf(), needs, at_once, options.cpus_per_worker)


def _without_rdd(obstacle: ClusterError) -> str:
    """The way out that it offers other programs is closed to this one."""
    return re.sub(r',? or use engine="rdd"|use engine="rdd", or ', "", str(obstacle))
