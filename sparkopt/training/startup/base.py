"""The part of a fit's start that is the same on every engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from pyspark.sql import DataFrame, SparkSession

from sparkopt.algorithms.objects import UserObjects
from sparkopt.comm import wire
from sparkopt.data.dataset import DataOptions, Dataset
from sparkopt.data.schema import locate
from sparkopt.data.selection import Selection
from sparkopt.data.tensors import storage_floats
from sparkopt.engines.engine import IMPORT_SECONDS, FitContext
from sparkopt.engines.timings import Timings
from sparkopt.errors import NeedsBarrier, WorkerLostError, died_building
from sparkopt.model.pickling import pack_program
from sparkopt.model.program import Program
from sparkopt.spark.diagnosis import host_in
from sparkopt.spark.resources import Hardware
from sparkopt.spark.sessions import supervisor_of
from sparkopt.spark.supervisor import Supervisor
from sparkopt.training.options import TrainerOptions

T = TypeVar("T")


class Startup(ABC):
    """Making one checks all that can be checked without a Spark job.

    Attributes:
        objects: Set them before `open`. Until then, `on_a_worker` can ask for those of `build`.
    """

    objects: UserObjects

    def __init__(
        self,
        spark: SparkSession,
        options: TrainerOptions,
        program: Program,
        selection: Selection,
        frames: Mapping[str, DataFrame],
    ) -> None:
        self._spark, self._given, self._program = spark, options, program
        self._selection, self._frames = selection, frames
        self._has_transform = program.transform is not None
        self._timeout = options.engine_options.timeout
        self._jobs = supervisor_of(spark, patience=max(self._timeout, options.slot_timeout))
        with self._jobs.named("read the schema", timeout=options.timeout, reads_input=True):
            for frame in frames.values():
                locate(selection, frame.schema, self._has_transform)
        if options.resources:
            self._check_resources()

    @cached_property
    def workers(self) -> int:
        given = self._given
        if given.num_workers is not None:
            return given.num_workers
        workers = max(min(self._count_slots(), given.batch_size), 1)
        if given.device == "cuda":
            workers = max(min(workers, self._ask_executors(self._count_gpus, "count the GPUs")), 1)
        return workers

    @cached_property
    def options(self) -> TrainerOptions:
        """With the name of the engine that will run."""
        return self._given

    @contextmanager
    def scope(self) -> Iterator[ExitStack]:
        """The stack to give to `open`."""
        with self._jobs.scope() as stack:
            stack.enter_context(self._jobs.supervised())
            yield stack

    def open(self, stack: ExitStack, timings: Timings) -> FitContext:
        """Send the program and read the rows, which stay on the cluster until `stack` closes."""
        with timings.of("startup"):
            program = self._send_program(stack)
            with self._probing(program) as hardware, timings.of("data"):
                read = {name: self._read(name, stack) for name in self._frames}
        training, validation = read.get("training"), read.get("validation")
        options = self.options.engine_options
        return FitContext(self._jobs, options, program, training, validation, hardware())

    def on_a_worker(self, work: Callable[[], T], stack: ExitStack) -> T:
        """Its answer may be as large as a model."""
        frames = partial(self._frames_from_a_worker, lambda: wire.frames(work()), stack)
        try:
            return self._ask_executors(lambda: next(wire.messages(frames())), "build the model")
        except WorkerLostError as error:
            raise died_building(host_in(str(error)), error) from None

    def send_again(self, fit: FitContext, stack: ExitStack) -> FitContext:
        """With the program as it is now."""
        return replace(fit, program=self._send_program(stack))

    def require_barrier(self, need: NeedsBarrier) -> None:
        """Refuse, unless what `open` gave can serve the barrier engine from now on."""
        raise need

    def _check_resources(self) -> None:
        raise self._given.resources.refusal('Only "rdd" and "barrier" can ask for resources')

    @abstractmethod
    def _frames_from_a_worker(
        self, task: Callable[[], Iterable[bytes]], stack: ExitStack
    ) -> Iterable[bytes]: ...

    @abstractmethod
    def _count_slots(self) -> int: ...

    @abstractmethod
    def _count_gpus(self) -> int: ...

    @abstractmethod
    def _send_program(self, stack: ExitStack) -> Any:
        """Once the cluster has been checked."""

    @abstractmethod
    def _probing(self, program: Any) -> AbstractContextManager[Callable[[], Hardware]]:
        """Have the executors load the program, by the end of the block at the latest."""

    @abstractmethod
    def _dataset(
        self, df: DataFrame, name: str, options: DataOptions, stack: ExitStack
    ) -> Dataset: ...

    def _pickled_program(self) -> bytes:
        with self.objects.in_training_modes():
            return pack_program(self._program)

    def _ask_executors(
        self, work: Callable[[], T], description: str, jobs: Supervisor | None = None
    ) -> T:
        timeout, retries = max(self._timeout, IMPORT_SECONDS), self._given.max_retries
        return (jobs or self._jobs).retrying(work, description, retries, timeout=timeout)

    def _read(self, name: str, stack: ExitStack) -> Dataset:
        options, objects = self.options, self.objects
        dtypes = objects.dtypes()
        labels = torch.promote_types(dtypes.labels, objects.layout.dtype)
        data_options = DataOptions(
            self._selection,
            storage_floats(objects.layout.dtype),
            options.batch_size,
            options.seed,
            skip_invalid=options.on_invalid == "skip",
            has_transform=self._has_transform,
            dtypes=dtypes._replace(labels=labels),
        )
        read = partial(self._dataset, self._frames[name], name, data_options, stack)
        description = f"read and check the {name} data"
        return self._jobs.retrying(
            read, description, options.max_retries, timeout=options.timeout, reads_input=True
        )
