"""Check Arrow columns and pack them for training, with no Python loop over rows.

A packed batch describes itself in its field metadata. Numbers of one shape become fixed-size
binary values, which Arrow gathers with one copy per row. Vectors stay sparse, and bytes and
strings stay as they are. `sparkopt.data.tensors` reads the result.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkopt.data.selection import Selection, Source

Shapes = tuple[tuple[int, ...], ...]  # one shape per selected column
InputShapes = dict[str | None, tuple[tuple[int, ...], str]]
Fault = tuple[str, str]  # a column, and what is wrong with its value

RAGGED = "a ragged array"
ANY_LENGTH = -1  # the first dimension of a column that is padded


@dataclass
class Inspection:
    """What each row of a batch holds."""

    faults: dict[Fault, np.ndarray]  # row masks
    dimensions: list[np.ndarray]  # per column, [rows, depth]
    row_bytes: np.ndarray
    # By role and column, of those that become floats.
    largest_integers: dict[tuple[str, str], int] = field(default_factory=dict)

    def valid_rows_by_shape(self) -> Iterator[tuple[Shapes, np.ndarray]]:
        valid = np.ones(len(self.row_bytes), bool)
        for mask in self.faults.values():
            valid &= ~mask
        rows = np.flatnonzero(valid)
        if not len(rows):
            return
        table = np.hstack(self.dimensions)[rows]
        groups = [rows]
        if (table != table[0]).any():
            kinds = np.unique(table, axis=0, return_inverse=True)[1].ravel()
            groups = [rows[members] for _, members in group_indices(kinds)]
        for group in groups:
            yield tuple(tuple(column[group[0]].tolist()) for column in self.dimensions), group


def group_indices(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key, a small whole number, with the ascending indices at which it stands."""
    counts = np.bincount(keys)
    # numpy sorts keys of up to 16 bits by radix, which is several times faster.
    order = np.argsort(keys.astype(np.min_scalar_type(len(counts))), kind="stable")
    distinct = np.flatnonzero(counts)
    return zip(distinct.tolist(), np.split(order, counts[distinct].cumsum()[:-1]), strict=False)


def inspect(columns: dict[str, pa.Array], selection: Selection, floats: str) -> Inspection:
    """Find the faults and the shape of every row. Numbers must be finite in `floats`."""
    rows = len(next(iter(columns.values())))
    result = Inspection({}, [], np.zeros(rows, np.int64))
    for name in selection.columns:
        array, sources = columns[name], [s for s in selection.sources if name in s.columns]
        roles = {source.role for source in sources}
        walk = _Walk(array, floats, non_negative="weight" in roles, as_it_is=roles == {"cell"})
        if any(source.pad is not None for source in sources):
            walk.dimensions[0] = np.full(rows, ANY_LENGTH)
        result.faults.update({(name, fault): mask for fault, mask in walk.faults.items()})
        result.dimensions.append(np.array(walk.dimensions, np.int64).reshape(-1, rows).T)
        result.row_bytes += walk.row_bytes
        for source in sources:
            if _becomes_float(source, columns):
                result.largest_integers[source.role, name] = walk.largest_integer()
    return result


def _becomes_float(source: Source, columns: dict[str, pa.Array]) -> bool:
    kept = all(_stays_integer(columns[name].type, source) for name in source.columns)
    return source.role in ("input", "label") and not kept


def _sizes(array: pa.Array) -> np.ndarray:
    """About how many bytes each value takes, whatever its type and however it is stored."""
    if _is_opaque(array.type):
        return pc.binary_length(array).fill_null(0).to_numpy()
    if pa.types.is_struct(array.type):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if _is_list(array.type) or pa.types.is_map(array.type):
        ends = np.append(0, np.cumsum(_sizes(array.values)))
        return np.diff(ends[array.offsets.to_numpy()]) if len(array) else ends[:0]
    return np.full(len(array), 8)


class _Walk:
    """Descends through the list levels of a column, tracking which elements each row owns."""

    def __init__(self, array: pa.Array, floats: str, non_negative: bool, as_it_is: bool) -> None:
        self.faults: dict[str, np.ndarray] = {}
        self.dimensions: list[np.ndarray] = []
        self._bounds = np.arange(len(array) + 1)
        self._faulty = np.zeros(len(array), bool)
        self._flag_nulls(array)
        self._leaves = array
        if as_it_is or _is_opaque(array.type):
            self.row_bytes = _sizes(array)
            return
        vector = array if pa.types.is_struct(array.type) else None
        array = array if vector is None else vector.field("values")
        while _is_list(array.type):
            array = self._descend(array)
            self._flag_nulls(array)
        self._leaves = array
        if vector is not None:
            sizes = vector.field("size").fill_null(-1).to_numpy()
            self.dimensions[0] = np.where(sizes < 0, self.dimensions[0], sizes)
        if not pa.types.is_integer(array.type) or non_negative:
            values = _numbers(array, floats)
            finite = np.isfinite(values)
            if not finite.all():
                self._flag("NaN", np.isnan(values))
                self._flag(f"a value that is infinite in {floats}", ~finite)
            if non_negative:
                self._flag("a negative weight", values < 0)
        self.row_bytes = np.diff(self._bounds) * np.dtype(floats).itemsize

    def largest_integer(self) -> int:
        """In magnitude, or 0 if the column holds no integers."""
        if not pa.types.is_integer(self._leaves.type):
            return 0
        return max(abs(bound or 0) for bound in pc.min_max(self._leaves).as_py().values())

    def _descend(self, lists: pa.Array) -> pa.Array:
        offsets = lists.offsets.to_numpy().astype(np.int64) if len(lists) else np.zeros(1, np.int64)
        lengths = np.diff(offsets)
        owned = np.diff(self._bounds)
        first = np.where(owned > 0, np.append(lengths, 0)[self._bounds[:-1]], 0)
        self._flag(RAGGED, lengths != np.repeat(first, owned))
        self.dimensions.append(first)
        self._bounds = offsets[self._bounds] - offsets[0]
        return lists.values.slice(offsets[0], offsets[-1] - offsets[0])

    def _flag_nulls(self, array: pa.Array) -> None:
        if array.null_count:
            self._flag("a null", array.is_null().to_numpy(zero_copy_only=False))

    def _flag(self, fault: str, elements: np.ndarray) -> None:
        """Blame the rows that own these elements, unless they already have a fault."""
        rows = np.zeros_like(self._faulty)
        rows[np.searchsorted(self._bounds, np.flatnonzero(elements), side="right") - 1] = True
        rows &= ~self._faulty
        if rows.any():
            self._faulty |= rows
            self.faults[fault] = self.faults.get(fault, False) | rows


def pack(
    columns: dict[str, pa.Array],
    rows: np.ndarray,
    shapes: Shapes,
    selection: Selection,
    floats: str,
) -> pa.RecordBatch:
    """Pack the given valid rows, which all have these shapes."""
    shape_of = dict(zip(selection.columns, shapes, strict=True))
    kept = {
        name: columns[name] if len(rows) == len(columns[name]) else columns[name].take(rows)
        for name in selection.columns
    }
    arrays: list[pa.Array] = []
    fields: list[pa.Field] = []
    for source in selection.sources:
        for array, layout in _pack_source(source, kept, shape_of, floats):
            layout |= {"role": source.role, "keyword": source.keyword}
            fields.append(pa.field(str(len(fields)), array.type, metadata={"": json.dumps(layout)}))
            arrays.append(array)
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def input_shapes(packed: pa.Schema, floats: str) -> InputShapes:
    """The shape of one row and the dtype of each input, before any transform."""
    found: InputShapes = {}
    for column in packed:
        layout = json.loads((column.metadata or {}).get(b"", "{}"))
        if layout.get("role") == "input":
            shape, dtype = tuple(layout["shape"]), layout.get("dtype", floats)
            if layout["keyword"] in found:
                shape = (math.prod(found[layout["keyword"]][0]) + math.prod(shape),)
            dtype = "object" if _is_opaque(column.type) else "int64" if "int" in dtype else dtype
            found[layout["keyword"]] = (shape, dtype)
    return found


def _pack_source(
    source: Source, columns: dict[str, pa.Array], shapes: dict[str, tuple[int, ...]], floats: str
) -> Iterator[tuple[pa.Array, dict[str, Any]]]:
    def is_dense(name: str) -> bool:
        kind = columns[name].type
        return not (source.role == "cell" or _is_opaque(kind) or pa.types.is_struct(kind))

    integers = all(_stays_integer(columns[name].type, source) for name in source.columns)
    for dense, run in groupby(source.columns, is_dense):
        if not dense:
            yield from ((columns[name], {"shape": shapes[name]}) for name in run)
            continue
        names = list(run)
        rows = len(columns[names[0]])
        parts = [_numbers(columns[name], None if integers else floats) for name in names]
        if source.pad is not None:
            shape = shapes[names[0]]
            ends = np.cumsum(columns[names[0]].value_lengths().to_numpy()) * math.prod(shape[1:])
            lists = pa.ListArray.from_arrays(np.append(0, ends).astype(np.int32), parts[0])
            yield lists, {"shape": shape, "dtype": parts[0].dtype.name, "pad": source.pad}
            continue
        parts = [part.reshape(rows, -1) for part in parts]
        values = np.ascontiguousarray(parts[0] if len(parts) == 1 else np.hstack(parts))
        shape = shapes[names[0]] if len(source.columns) == 1 else values.shape[1:]
        if not shape and (source.joined or (source.role == "input" and not integers)):
            shape = (1,)
        width = pa.binary(values.shape[1] * values.itemsize)
        packed = pa.Array.from_buffers(width, rows, [None, pa.py_buffer(values)])
        yield packed, {"shape": shape, "dtype": values.dtype.name}


def _stays_integer(kind: pa.DataType, source: Source) -> bool:
    scalar = not _is_list(kind)
    while _is_list(kind):
        kind = kind.value_type
    if source.role == "label":
        return pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return source.role == "input" and pa.types.is_integer(kind) and not (scalar and source.joined)


def _numbers(array: pa.Array, dtype: str | None) -> np.ndarray:
    while _is_list(array.type):
        array = array.flatten()
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.float64())
    elif pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    values = array.to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):  # reported as a fault
        return values if dtype is None else values.astype(dtype, copy=False)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _is_opaque(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.string(), pa.large_string())
