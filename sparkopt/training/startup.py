"""From a trainer's arguments and some DataFrames to a cluster that is ready for an engine."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch
from pyspark.sql import DataFrame

from sparkopt.cluster import resources
from sparkopt.cluster.jobs import Jobs
from sparkopt.data.dataset import DataOptions, Dataset
from sparkopt.data.schema import locate
from sparkopt.data.selection import Selection
from sparkopt.engines.engine import FitContext
from sparkopt.strategies.strategy import Footprint
from sparkopt.training.objects import UserObjects
from sparkopt.training.options import TrainerOptions
from sparkopt.worker.pickling import pack_for_workers
from sparkopt.worker.program import input_dtypes
from sparkopt.worker.tensors import storage_floats
from sparkopt.worker.timings import Timings

_IMPORT_SECONDS = 120  # that a cold worker may take to load torch, however short `timeout` is


class Startup:
    """Making one checks all that can be checked without a Spark job."""

    def __init__(
        self,
        options: TrainerOptions,
        objects: UserObjects,
        selection: Selection,
        frames: Mapping[str, DataFrame],
    ) -> None:
        """The keys of `frames` are "training", "validation" or both."""
        self._options, self._objects = options, objects
        self._selection, self._frames = selection, frames
        self._context, *_ = map(resources.context_of, frames.values())
        self._has_transform = objects.program.transform is not None
        for frame in frames.values():
            locate(selection, frame.schema, self._has_transform)

    @property
    def workers(self) -> int:
        if self._options.num_workers is not None:
            return self._options.num_workers
        return max(min(resources.task_slots(self._context), self._options.batch_size), 1)

    def open(self, stack: ExitStack, timings: Timings) -> FitContext:
        """Send the program and read the rows, which stay on the cluster until `stack` closes."""
        options, context = self._options, self._context
        with timings.of("startup"):
            jobs = Jobs(context)
            stack.enter_context(jobs.supervised())
            self._check_cluster()
            with self._objects.in_training_modes():
                program = context.broadcast(pack_for_workers(self._objects.program))
            stack.callback(program.destroy)
            jobs.retrying(
                partial(resources.probe_executors, context, program, self.workers),
                "check the executors",
                options.max_retries,
                timeout=max(options.timeout, _IMPORT_SECONDS),
            )
        with timings.of("data"):
            read = {name: self._read(jobs, name, stack) for name in self._frames}
        training, validation = read.get("training"), read.get("validation")
        return FitContext(jobs, options.engine_options, program, training, validation)

    def _check_cluster(self) -> None:
        options, objects = self._options, self._objects
        resources.await_executors(self._context, options.slot_timeout)
        workers, footprint = self.workers, Footprint(kept=0, fetched=0)
        if "training" in self._frames:
            strategy = objects.strategy(options.plan(objects, workers))
            footprint = strategy.footprint(objects.state_bytes())
        options.engine_class.check_cluster(
            self._context, options.engine_options, workers, footprint
        )

    def _read(self, jobs: Jobs, name: str, stack: ExitStack) -> Dataset:
        options, objects = self._options, self._objects
        data_options = DataOptions(
            self._selection,
            storage_floats(objects.layout.dtype),
            options.batch_size,
            options.seed,
            skip_invalid=options.on_invalid == "skip",
            has_transform=self._has_transform,
            exact_integers=round(2 / torch.finfo(input_dtypes(objects.model)[0]).eps),
        )
        read = partial(Dataset, self._frames[name], name, data_options, stack)
        description = f"read and check the {name} data"
        return jobs.retrying(read, description, options.max_retries, reads_input=True)
