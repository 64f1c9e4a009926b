"""Score a DataFrame with a model, on the executors."""

import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, types
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type
from torch import Tensor, nn

from sparkopt.cluster.jobs import diagnose
from sparkopt.cluster.tasks import run_task
from sparkopt.data.columns import inspect, pack
from sparkopt.data.scan import invalid_rows
from sparkopt.data.schema import locate
from sparkopt.data.selection import Features, Selection
from sparkopt.errors import DataError, WorkerError
from sparkopt.optim.checks import require_choice, require_integer
from sparkopt.worker.device import task_device
from sparkopt.worker.pickling import pack_for_workers
from sparkopt.worker.program import PRECISIONS, Program
from sparkopt.worker.tensors import storage_floats

_loaded: dict[tuple[str, torch.device], Program] = {}  # the latest model of this Python worker


def predict(
    model: nn.Module,
    df: DataFrame,
    *,
    features: Features = "features",
    output: str = "prediction",
    batch_size: int = 1024,
    transform: Callable[..., Any] | None = None,
    pad: Mapping[str, float] | None = None,
    collate_fn: Callable[..., Any] | None = None,
    on_invalid: str = "error",
    precision: str | None = None,
    device: str | None = None,
) -> DataFrame:
    """Return `df` with the model's outputs in one more column. This works over Spark Connect.

    The column holds numbers or arrays, or a struct if the model returns a dict or a tuple. The
    model is copied as it is now, and is run on one row at once to learn the column's type. The
    other rows are scored on the executors when the result is used.

    Args:
        output: The name of the new column.
        batch_size: The most rows in one forward pass.
        on_invalid: With "error", a row with a null, NaN or infinity fails the job. With "skip", it
            is kept and its output is null.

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
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    require_integer("batch_size", batch_size, 1)
    require_choice("on_invalid", on_invalid, ("error", "skip"))
    require_choice("precision", precision, list(PRECISIONS))
    require_choice("device", device, (None, "cpu", "cuda"))
    schema, selection = df.schema, Selection.of(features, pad=pad, collated=collate_fn is not None)
    if output.lower() in (name.lower() for name in schema.names):
        raise DataError(f"The DataFrame already has a column {output!r}; pass another `output`.")
    program = Program(
        model, None, {}, transform, precision, collate_fn, on_invalid == "skip", fits=False
    )
    scorer = _Scorer(
        uuid.uuid4().hex,
        pack_for_workers(program),
        selection,
        locate(selection, schema, transform is not None),
        batch_size,
        on_invalid == "skip",
        device,
    )
    # Plain names, since Spark reads a dot as a path into a struct.
    plain = df.toDF(*(f"c{index}" for index in range(len(schema))))
    kind = _output_type(plain, scorer) or types.ArrayType(from_arrow_type(pa.float32()))
    scored = types.StructType([*plain.schema, types.StructField("output", kind)])
    arrow_kind = to_arrow_type(kind)

    def score(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            yield pa.RecordBatch.from_arrays(
                [*batch.columns, scorer.score(batch).cast(arrow_kind)], scored.names
            )

    return plain.mapInArrow(_as_task(score), scored).toDF(*schema.names, output)


def _as_task(work: Callable[[Any], Iterable[pa.RecordBatch]]) -> Callable[[Any], Any]:
    return lambda batches: run_task(lambda _, records: work(records), 0, batches)


def _output_type(plain: DataFrame, scorer: "_Scorer") -> types.DataType | None:
    """From the first valid row, on an executor: the driver may have neither the rows nor a GPU."""

    def probe(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        kinds = map(scorer.output_type, filter(len, batches))
        if (kind := next((kind for kind in kinds if kind is not None), None)) is not None:
            yield pa.record_batch([pa.array([pickle.dumps(kind)])], names=["type"])

    try:
        for sample in (plain.limit(1), plain):  # the second only if the first row is invalid
            if rows := sample.mapInArrow(_as_task(probe), "type binary").collect():
                return from_arrow_type(pickle.loads(rows[0][0]))
    except PySparkException as error:
        raise diagnose(error, reads_input=True) from None
    return None


@dataclass(frozen=True)
class _Scorer:
    name: str
    pickled_program: bytes
    selection: Selection
    indices: list[int]
    batch_size: int
    skip_invalid: bool
    device: str | None

    def output_type(self, batch: pa.RecordBatch) -> pa.DataType | None:
        return next((outputs.type for _, outputs in self._outputs(batch, 1, True)), None)

    def score(self, batch: pa.RecordBatch) -> pa.Array:
        """One output per row. Rows of one shape go through the model together."""
        parts = list(self._outputs(batch, self.batch_size, self.skip_invalid))
        if not parts:
            return pa.nulls(len(batch))
        rows = np.concatenate([rows for rows, _ in parts])
        source = np.full(len(batch), -1)
        source[rows] = np.arange(len(rows))
        outputs = pa.concat_arrays([outputs for _, outputs in parts])
        return pc.take(outputs, pa.array(source, mask=source < 0))

    def _outputs(
        self, batch: pa.RecordBatch, size: int, skip_invalid: bool
    ) -> Iterator[tuple[np.ndarray, pa.Array]]:
        device = task_device(TaskContext.get(), self.device)
        program = self._program(device)
        floats = storage_floats(program.dtype)
        columns = dict(zip(self.selection.columns, map(batch.column, self.indices), strict=True))
        found = inspect(columns, self.selection, floats)
        if found.faults and not skip_invalid:
            counts = Counter({fault: int(mask.sum()) for fault, mask in found.faults.items()})
            raise invalid_rows(f"a batch of {len(batch)} rows to score", counts)
        for shapes, alike in found.valid_rows_by_shape():
            for rows in np.split(alike, range(size, len(alike), size)):
                packed = pack(columns, rows, shapes, self.selection, floats)
                with torch.no_grad(), program.autocast(device):
                    prepared, kept, _ = program.preparation.prepare(packed, device, training=False)
                    if prepared is None:
                        continue
                    outputs = program.forward(prepared.inputs)
                yield rows if kept is None else rows[kept], _to_arrow(outputs, prepared.rows)

    def _program(self, device: torch.device) -> Program:
        if (self.name, device) not in _loaded:
            _loaded.clear()
            _loaded[self.name, device] = pickle.loads(self.pickled_program).to(device)
            _loaded[self.name, device].model.eval()
        return _loaded[self.name, device]


def _to_arrow(output: Any, rows: int) -> pa.Array:
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", [f"_{index + 1}" for index in range(len(output))])
        output = dict(zip(names, output, strict=True))
    if isinstance(output, Mapping):
        present = {str(name): value for name, value in output.items() if value is not None}
        return pa.StructArray.from_arrays(
            [_to_arrow(v, rows) for v in present.values()], list(present)
        )
    if rows == 1 and isinstance(output, Tensor) and output.shape[:1] != (1,):
        output = output.unsqueeze(0)  # the model ends in `squeeze()`
    if not isinstance(output, Tensor) or output.shape[:1] != (rows,):
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise WorkerError(
            f"The model returned {found} for {rows} rows; return tensors with one entry per row."
        )
    if output.is_floating_point():
        output = output.to(torch.promote_types(output.dtype, torch.float32))
    elif output.dtype != torch.bool:
        output = output.long()
    array = pa.array(output.cpu().numpy().reshape(-1))
    for length in reversed(output.shape[1:]):
        offsets = np.arange(0, len(array) + 1, length, dtype=np.int32)
        array = pa.ListArray.from_arrays(pa.array(offsets), array)
    return array
