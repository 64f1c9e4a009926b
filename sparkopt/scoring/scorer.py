"""Scoring Arrow columns with a model, for `predict` and for MLflow. It needs no Spark."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import nn

from sparkopt.data.columns import inspect, pack
from sparkopt.data.scan import invalid_rows
from sparkopt.data.selection import Selection
from sparkopt.data.tensors import Batch, storage_floats
from sparkopt.devices.rng import fork_rng
from sparkopt.devices.transfers import tensors_in
from sparkopt.errors import WorkerError
from sparkopt.model.forward import Forward
from sparkopt.model.lengths.check import are_close, check
from sparkopt.model.lengths.passes import by_length
from sparkopt.model.named_state import same
from sparkopt.model.program import PRECISIONS, Program
from sparkopt.optim.checks import require_choice, require_integer
from sparkopt.params.plan import WHOLE
from sparkopt.scoring.outputs import (
    Fields,
    Path,
    fields_of,
    output_names,
    row_shapes,
    shared_fields,
    to_arrow,
    with_row_axis,
)
from sparkopt.scoring.unlabelled import Unlabelled

Columns = Mapping[str, pa.Array]
Shapes = tuple[tuple[int, ...], ...]

_OUTPUT_BYTES = 64 << 20  # held at once; a language model gives megabytes for each row


@dataclass(frozen=True)
class ScoringOptions:
    """The arguments of `predict` that do not depend on how the model was trained."""

    outputs: Sequence[str] | None = None
    batch_size: int = 1024
    on_invalid: str = "error"
    precision: str | None = None
    device: str | None = None
    split_by_length: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "outputs", output_names(self.outputs))
        require_integer("batch_size", self.batch_size, 1)
        require_choice("on_invalid", self.on_invalid, ("error", "skip"))
        require_choice("precision", self.precision, list(PRECISIONS))
        require_choice("device", self.device, (None, "cpu", "cuda"))
        require_choice("split_by_length", self.split_by_length, (False, True))

    def program(
        self,
        model: nn.Module | Callable[[], nn.Module],
        transform: Callable[..., Any] | None,
        collate_fn: Callable[..., Any] | None,
    ) -> Program:
        skips = self.on_invalid == "skip"
        program = Program.of(model, None, {}, transform, self.precision, collate_fn, skips, False)
        program.check()
        return program


class Form(NamedTuple):
    """What one row has shown of the model's output. It holds for all the others."""

    type: pa.DataType
    left_out: frozenset[Path]
    rows_at_once: int


class _Alike(NamedTuple):
    """Valid rows whose columns have the same shapes, but for what `pad` or `collate_fn` fills."""

    pack: Callable[[np.ndarray], pa.RecordBatch]
    rows: np.ndarray
    sizes: np.ndarray  # in bytes


class Scorer:
    """A model on its device, with all that comes before it."""

    def __init__(
        self, program: Program, selection: Selection, options: ScoringOptions, device: torch.device
    ) -> None:
        if program.collate_fn is not None:
            program = replace(program, collate_fn=Unlabelled(program.collate_fn))
        program.to(device).model.eval()
        self._program, self._selection = program, selection
        self._forward = Forward(program)
        self._options, self._device = options, device
        self._output_follows_length = False
        may_trim = options.split_by_length and device.type == "cpu"
        self._trimming = None if may_trim and not self._forward.is_compiled else WHOLE

    def form(self, columns: Columns) -> Form | None:
        """None if no row is valid. Long rows come first, since a model may need some padding."""
        for alike in self._valid(columns, skips=True):
            for row in alike.rows[np.argsort(-alike.sizes, kind="stable")]:
                if alone := self._run(alike, np.array([row])):
                    return self._form(alike, row, alone[1])
        return None

    def score(self, columns: Columns, form: Form | None) -> Iterator[pa.Array]:
        """One output for each row, in order, in pieces that fit in memory."""
        rows = len(next(iter(columns.values())))
        length = form.rows_at_once if form else max(rows, 1)
        for start in range(0, rows, length):
            piece = {name: column[start : start + length] for name, column in columns.items()}
            yield self._score(piece, min(length, rows - start), form)

    def _form(self, alike: _Alike, row: int, alone: Fields) -> Form:
        left_out: frozenset[Path] = frozenset()
        has_fields = () not in alone and self._options.batch_size > 1
        if has_fields and (twice := self._run(alike, np.array([row, row]))):
            if self._options.outputs is None:
                left_out = shared_fields(alone, twice[1])
            to_arrow(twice[1], 2, left_out)  # so that a field that is not by row is refused now
        outputs = to_arrow(alone, 1, left_out)
        return Form(outputs.type, left_out, max(_OUTPUT_BYTES // max(outputs.nbytes, 1), 1))

    def _score(self, columns: Columns, count: int, form: Form | None) -> pa.Array:
        source, parts, done = np.full(count, -1), [], 0
        size = self._options.batch_size
        for alike in self._valid(columns, self._program.skips_invalid):
            for group in self._groups(alike):
                for rows in np.split(group, range(size, len(group), size)):
                    for kept, fields in self._passes(alike, rows, form):
                        parts.append(_checked(fields, len(kept), form))
                        source[kept], done = done + np.arange(len(kept)), done + len(kept)
        if not parts:
            return pa.nulls(count, form.type if form else None)
        outputs, is_in_order = pa.concat_arrays(parts), (source == np.arange(count)).all()
        return outputs if is_in_order else pc.take(outputs, pa.array(source, mask=source < 0))

    def _valid(self, columns: Columns, skips: bool) -> Iterator[_Alike]:
        arrays, dtypes = dict(columns), self._program.preparation.dtypes
        found = inspect(arrays, self._selection, storage_floats(dtypes.layers[0]))
        dtypes.check_integers(found.largest_integers)
        if found.faults and not skips:
            counts = Counter({fault: int(mask.sum()) for fault, mask in found.faults.items()})
            raise invalid_rows(f"a batch of {len(found.row_bytes)} rows to score", counts)
        for shapes, rows in found.valid_rows_by_shape():

            def packed(chosen: np.ndarray, shapes: Shapes = shapes) -> pa.RecordBatch:
                taken = {name: _rows_of(array, chosen) for name, array in arrays.items()}
                return pack(taken, np.arange(len(chosen)), shapes, self._selection, dtypes.stored)

            yield _Alike(packed, rows, found.row_bytes[rows])

    def _run(self, alike: _Alike, rows: np.ndarray) -> tuple[Sequence[int], Fields] | None:
        """The rows that were not skipped, and their outputs, from one pass."""
        batch = self._batch(alike, rows)
        return batch and (batch.lanes, self._fields(batch))

    def _passes(
        self, alike: _Alike, rows: np.ndarray, form: Form | None
    ) -> Iterator[tuple[Sequence[int], Fields]]:
        """The same from a few passes by length, if that changes no output."""
        if batch := self._batch(alike, rows):
            if self._trimming is None:
                agree = partial(self._agree, form.left_out if form else frozenset())
                self._trimming = check(batch, self._program, self._fields, agree, fork_rng)
            for part in by_length(batch, self._trimming, training=False):
                yield part.lanes, self._fields(part)

    def _batch(self, alike: _Alike, rows: np.ndarray) -> Batch | None:
        program, device = self._program, self._device
        with torch.no_grad(), program.autocast(device):
            batch, kept, _ = program.preparation.prepare(alike.pack(rows), device, training=False)
        lanes: Any = rows if kept is None else rows[kept]
        return batch and batch._replace(target=None, lanes=lanes)

    def _fields(self, batch: Batch) -> Fields:
        with torch.no_grad(), self._program.autocast(self._device):
            return fields_of(self._forward.predict(batch.inputs), self._options.outputs)

    def _agree(
        self, left_out: frozenset[Path], batch: Batch, passes: list[Batch], tolerance: float
    ) -> bool:
        """Classes and strings may agree by chance, so some output must be of floats."""

        def by_row(part: Batch) -> dict[tuple[int, Path], Any]:
            fields = {k: v for k, v in self._fields(part).items() if k not in left_out}
            if part.rows == 1:
                fields = {path: with_row_axis(value) for path, value in fields.items()}
            rows = enumerate(part.lanes)
            return {(row, path): value[at] for at, row in rows for path, value in fields.items()}

        whole, split = by_row(batch), {k: v for part in passes for k, v in by_row(part).items()}
        floats = {key for key, v in whole.items() if torch.is_tensor(v) and v.is_floating_point()}
        return bool(floats) and all(
            are_close(value, split[key], tolerance) if key in floats else same(value, split[key])
            for key, value in whole.items()
        )

    # An output with an entry for each token would hold the padding that longer rows cause. Rows
    # then go through the model only with others of their length, and need none.

    def _groups(self, alike: _Alike) -> list[np.ndarray]:
        if len(alike.rows) == 1 or self._options.batch_size == 1 or not self._may_pad(alike):
            return [alike.rows]
        if not (self._output_follows_length or self._may_follow_length(alike)):
            return [alike.rows]
        groups = defaultdict(list)
        for row, length in zip(alike.rows, self._lengths(alike), strict=True):
            groups[length].append(row)
        if len(groups) > 1 and not self._output_follows_length:
            examples = np.array([rows[0] for rows in groups.values()])
            found = (shapes for _, shapes in self._output_shapes(alike, examples))
            first = next(found, None)
            if all(shapes == first for shapes in found):
                return [alike.rows]
            self._output_follows_length = True
        return list(map(np.array, groups.values()))

    def _lengths(self, alike: _Alike) -> Iterable[Hashable]:
        if self._program.preparation.is_custom:
            return (self._input_shapes(alike, row) for row in alike.rows)
        padded = (c for c in alike.pack(alike.rows).columns if pa.types.is_list(c.type))
        return zip(*(column.value_lengths().to_pylist() for column in padded), strict=True)

    def _may_pad(self, alike: _Alike) -> bool:
        if self._program.preparation.is_custom:
            kinds = alike.pack(alike.rows[:1]).schema.types
            return not all(map(pa.types.is_fixed_size_binary, kinds))
        return any(source.pad is not None for source in self._selection.sources)

    def _may_follow_length(self, alike: _Alike) -> bool:
        """Going by the smallest row and the largest, which spares most models a look at each."""
        by_size = alike.rows[np.unique(alike.sizes, return_index=True)[1]]
        ends = [next(self._output_shapes(alike, rows), None) for rows in (by_size, by_size[::-1])]
        if ends[0] is None or ends[1] is None:
            return False
        (small, outputs), (large, others) = ends[0], ends[1]
        if outputs != others:
            return True
        inputs = self._input_shapes(alike, small)
        if inputs is None or inputs != self._input_shapes(alike, large):
            return False
        lengths = {length for shape in inputs for length in shape[1:]}
        return any(lengths.intersection(shape or [1]) for shape in outputs)

    def _input_shapes(self, alike: _Alike, row: int) -> Shapes | None:
        """Of a batch that holds only this row. None if it cannot be made."""
        try:
            with torch.no_grad():
                packed = alike.pack(np.array([row]))
                batch = self._program.preparation.prepare(packed, self._device, False).batch
        except Exception:  # it is reported when the row is scored
            return None
        return batch and tuple(tuple(tensor.shape) for tensor in tensors_in(batch.inputs))

    def _output_shapes(self, alike: _Alike, rows: np.ndarray) -> Iterator[tuple[int, Shapes]]:
        """For each of these rows on which the model runs without padding."""
        for row in rows:
            try:
                found = self._run(alike, np.array([row]))
            except Exception:
                continue
            if found:
                yield row, tuple(row_shapes(found[1]))


def _rows_of(array: pa.Array, rows: np.ndarray) -> pa.Array:
    """Usually they are adjacent, and need no copy."""
    return array.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else array.take(rows)


def _checked(fields: Fields, rows: int, form: Form | None) -> pa.Array:
    outputs = to_arrow(fields, rows, form.left_out if form else ())
    if form and _outline(outputs.type) != _outline(form.type):
        raise WorkerError(
            f"The model returned {outputs.type} for some rows and {form.type} for others; return "
            "the same fields and dimensions for all, or choose some with `outputs`."
        )
    return outputs.cast(form.type) if form and outputs.type != form.type else outputs


def _outline(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return [(field.name, _outline(field.type)) for field in kind]
    return (_outline(kind.value_type),) if pa.types.is_list(kind) else None
