"""Score a DataFrame with a model, on the executors."""

import os
import pickle
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, SupportsBytes

import pyarrow as pa
import torch
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from torch import nn

from sparkopt.checkpoint.loading import can_be_read, fit_one_batch, in_batches, load_into
from sparkopt.checkpoint.weights import Weights, load_weights
from sparkopt.comm import wire
from sparkopt.data.schema import locate
from sparkopt.data.selection import Features, Selection
from sparkopt.devices.allocator import LARGE_MODEL_BYTES, free_garbage
from sparkopt.devices.flags import Flags, current_flags, flags_set
from sparkopt.devices.gpus import release_gpu, task_device
from sparkopt.errors import CheckpointError, DataError
from sparkopt.model.building import built, checksums_of
from sparkopt.model.pickling import pack_program
from sparkopt.model.program import Program
from sparkopt.optim.checks import require_number
from sparkopt.scoring.scorer import Form, Scorer, ScoringOptions
from sparkopt.spark.broadcasts import as_file, for_closure
from sparkopt.spark.records import Batches, contents, framed, records_from
from sparkopt.spark.sessions import session_of, supervisor_of
from sparkopt.spark.tasks import run_task
from sparkopt.spark.udfs import with_column

_SAMPLE_ROWS = 32  # of padded data, whose first row may be too short for the model on its own


class _Loaded(NamedTuple):
    scorer: Scorer
    checksums: dict[str, str] | None
    is_large: bool


_loaded: dict[tuple[str, torch.device], _Loaded] = {}  # the latest model of this Python worker


def predict(
    model: nn.Module | Callable[[], nn.Module],
    df: DataFrame,
    weights: str | os.PathLike[str] | Weights | None = None,
    *,
    features: Features = "features",
    output: str = "prediction",
    outputs: Sequence[str] | None = None,
    batch_size: int = 1024,
    transform: Callable[..., Any] | None = None,
    pad: Mapping[str, float] | None = None,
    collate_fn: Callable[..., Any] | None = None,
    split_by_length: bool = True,
    on_invalid: str = "error",
    precision: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
) -> DataFrame:
    """Return `df` with the model's outputs in one more column. This works over Spark Connect.

    The column holds numbers, arrays or strings, or a struct if the model returns a dict or a tuple.
    The model is copied as it is now, and is run on one row at once to learn the column's type. The
    other rows are scored on the executors when the result is used. docs/predict.md says more.

    Args:
        model: A module, or a function of no arguments that builds one in each Python worker.
        weights: What `load_weights` takes or returns. They are loaded over the workers' copies.
        output: The name of the new column.
        outputs: The fields of the model's output to keep. None keeps all but a key-value cache and
            what belongs to the whole batch, such as a loss.
        batch_size: The most rows in one forward pass.
        on_invalid: With "error", a row with a null, NaN or infinity fails the job. With "skip", it
            is kept and its output is null.
        timeout: The seconds for which reading that one row may make no progress.

    The other arguments mean what they do for `Trainer`.

    Example:
        >>> df = spark.sql("VALUES (array(1f, 2f)), (array(9f, -99f)) AS rows(features)")
        >>> predict(nn.ReLU(), df).show()
        +------------+----------+
        |    features|prediction|
        +------------+----------+
        |  [1.0, 2.0]|[1.0, 2.0]|
        |[9.0, -99.0]|[9.0, 0.0]|
        +------------+----------+
    """
    if not callable(model):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not (weights is None or isinstance(weights, str | os.PathLike | Weights)):
        raise ValueError(f"weights must be a path or a URI, not {type(weights).__name__}")
    stored = weights if weights is None or isinstance(weights, Weights) else load_weights(weights)
    options = ScoringOptions(outputs, batch_size, on_invalid, precision, device, split_by_length)
    if timeout is not None:
        require_number("timeout", timeout, ends="()")
    spark = session_of(df)
    selection = Selection.of(features, pad=pad, collated=collate_fn is not None)
    program = pack_program(options.program(model, transform, collate_fn))
    with supervisor_of(spark).named("read a row to score", timeout=timeout, reads_input=True):
        schema = df.schema
        if output.lower() in (name.lower() for name in schema.names):
            raise DataError(
                f"The DataFrame already has a column {output!r}; pass another `output`."
            )
        # Plain names, since Spark reads a dot as a path into a struct.
        plain = df.toDF(*(f"c{index}" for index in range(len(schema))))
        used = [f"c{index}" for index in locate(selection, schema, transform is not None)]
        sent, flags = for_closure(spark, program), current_flags()
        model_copy = _ModelCopy(uuid.uuid4().hex, sent, selection, used, options, flags, stored)
        del program
        needed = list(dict.fromkeys(used))
        if stored is not None and (fit_one_batch(stored) or not _workers_can_read(spark, stored)):
            batches = [for_closure(spark, wire.dumps(batch)) for batch in in_batches(stored)]
            model_copy = replace(model_copy, sent_weights=batches)
        sample_rows = _SAMPLE_ROWS if pad or collate_fn else 1
        form, checksums = _form(plain.select(needed), model_copy, sample_rows)
        model_copy = replace(model_copy, checksums=checksums)

        def score(batches: Batches) -> Iterator[pa.Array]:
            for batch in filter(len, batches):
                yield from model_copy.scorer().score(model_copy.columns(batch), form)

        kind = form.type if form else pa.list_(pa.float32())
        scored = with_column(plain, "output", kind, _as_task(score, model_copy.flags), needed)
        return scored.toDF(*schema.names, output)


def _as_task(work: Callable[[Batches], Iterable[Any]], flags: Flags) -> Callable[[Batches], Any]:
    def task(_: int, batches: Batches) -> Iterator[Any]:
        with flags_set(flags):
            yield from work(batches)

    return lambda batches: run_task(task, 0, batches)


def _workers_can_read(spark: SparkSession, weights: Weights) -> bool:
    one_task = spark.range(0, 1, numPartitions=1)
    answer = records_from(one_task, lambda _: framed(0, 0, can_be_read(weights)))
    return next(wire.messages(contents(answer)))


def _form(
    df: DataFrame, model_copy: "_ModelCopy", sample_rows: int
) -> tuple[Form | None, dict[str, str] | None]:
    """From one valid row, on an executor: the driver may have neither the rows nor a GPU.

    It also gives the checksums of a model that was built there.
    """

    def probe(batches: Batches) -> Iterator[pa.RecordBatch]:
        forms = (model_copy.scorer().form(model_copy.columns(b)) for b in filter(len, batches))
        if form := next(filter(None, forms), None):
            answer = pickle.dumps((form, model_copy.loaded().checksums))
            yield pa.record_batch([pa.array([answer])], names=["form"])

    for sample in (df.limit(sample_rows), df):  # the second only if those are invalid
        if rows := sample.mapInArrow(_as_task(probe, model_copy.flags), "form binary").collect():
            return pickle.loads(rows[0][0])
    return None, None


@dataclass(frozen=True)
class _ModelCopy:
    """What travels with each task. A Python worker opens it once."""

    name: str
    pickled_program: SupportsBytes
    selection: Selection
    used: list[str]  # the plain name of each selected column
    options: ScoringOptions
    flags: Flags
    weights: Weights | None
    sent_weights: Sequence[SupportsBytes] = ()  # if the workers do not read their files
    checksums: dict[str, str] | None = None  # of what `build` made on the first worker

    def columns(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        return dict(zip(self.selection.columns, map(batch.column, self.used), strict=True))

    def scorer(self) -> Scorer:
        return self.loaded().scorer

    def loaded(self) -> _Loaded:
        device = task_device(TaskContext.get(), self.options.device)
        if (self.name, device) not in _loaded:
            if _loaded and _loaded.popitem()[1].is_large:
                free_garbage()
            release_gpu()
            program, checksums = self._program()
            scorer = Scorer(program, self.selection, self.options, device)
            size = sum(p.numel() * p.element_size() for p in program.model.parameters())
            _loaded[self.name, device] = _Loaded(scorer, checksums, size >= LARGE_MODEL_BYTES)
        return _loaded[self.name, device]

    def _program(self) -> tuple[Program, dict[str, str] | None]:
        program, checksums, weights = pickle.load(as_file(self.pickled_program)), None, self.weights
        if program.build is not None:
            seed = weights.built["seed"] if weights is not None and weights.built else 0
            program = built(program, seed % 2**64, self.checksums)
            checksums = self.checksums or checksums_of(program.model)
        if weights is not None:
            if not (self.sent_weights or can_be_read(weights)):
                raise CheckpointError(
                    f"The files of the weights cannot be read on {socket.gethostname()}; keep them "
                    "in storage that all executors share, until the result has been used."
                )
            sent = (wire.loads(bytes(batch)) for batch in self.sent_weights)
            load_into(program, weights, sent if self.sent_weights else in_batches(weights))
        return program, checksums
