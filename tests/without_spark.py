"""`Trainer.fit` on the local engine, with Arrow tables for DataFrames. A fit costs milliseconds."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from sparkopt.comm import wire
from sparkopt.data.columns import inspect, pack
from sparkopt.data.feed import gather
from sparkopt.data.order import Order
from sparkopt.data.scan import Fingerprint
from sparkopt.data.tensors import storage_floats
from sparkopt.engines.engine import FitContext
from sparkopt.model.pickling import pack_program
from sparkopt.spark.resources import Hardware


class Replicas:
    device = torch.device("cpu")  # the option --device changes it


def fit(trainer, table, validation=None, epochs=None, max_steps=None, validate_every=None):
    """Every epoch takes the rows in the table's order."""
    frames = (t and SimpleNamespace(table=t, sparkSession=None) for t in (table, validation))
    with (
        patch("sparkopt.trainer.startup_for", Startup),
        patch("sparkopt.engines.local.engine._device", lambda *_: Replicas.device),
    ):
        return trainer.fit(*frames, epochs, max_steps=max_steps, validate_every=validate_every)


class Startup:
    scope = ExitStack

    def __init__(self, options, program, selection, frames):
        self.options, self.workers = replace(options, engine="local"), options.num_workers
        self.selection, self.frames = selection, frames

    @cached_property
    def rows(self):
        floats, dtypes = storage_floats(self.objects.layout.dtype), self.objects.dtypes()
        read = partial(Rows, self.selection, floats, dtypes, self.options)
        return {name: read(frame.table) for name, frame in self.frames.items()}

    def on_a_worker(self, work, _):
        return wire.loads(wire.dumps(work()))

    def send_again(self, *_):
        return self.open()

    def require_barrier(self, need):
        raise need

    def open(self, *_):
        with self.objects.in_training_modes():
            program = pack_program(self.objects.program)
        rows = map(self.rows.get, ("training", "validation"))
        return FitContext(None, None, program, *rows, Hardware(Replicas.device.type))


class Rows:
    """What the loop and the engine read of a `LocalDataset`."""

    skipped_rows, input_shapes = 0, None

    def __init__(self, selection, floats, dtypes, options, table):
        columns = {name: table[name].combine_chunks() for name in selection.columns}
        found = inspect(columns, selection, floats)
        dtypes.check_integers(found.largest_integers)
        ((shapes, rows),) = found.valid_rows_by_shape()
        self.packed = pack(columns, rows, shapes, selection, max(floats, dtypes.stored))
        self.order = Order(len(rows), options.batch_size, options.seed, chunks=1)
        self.fingerprint, self.workers = Fingerprint(len(rows)), options.num_workers

    def rows_of(self, rank):
        return partial(self.share, rank)

    def in_stored_order(self, rank):
        return filter(None, map(self.rows_of(rank), self.order.batches(0)))

    def share(self, rank, batch):
        rows = batch.offset * self.order.batch_size + np.arange(rank, batch.rows, self.workers)
        return gather(self.packed, rows) if len(rows) else None
