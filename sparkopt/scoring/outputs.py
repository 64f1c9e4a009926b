"""From what a model returns to an Arrow array with one entry for each row."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparkopt.errors import WorkerError

Path = tuple[str, ...]  # the names that lead to a field; an output without fields has none
Fields = dict[Path, Any]


def output_names(outputs: Sequence[str] | None) -> tuple[str, ...] | None:
    """The argument `outputs`, checked."""
    if outputs is None:
        return None
    names = tuple(outputs) if isinstance(outputs, list | tuple) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f'outputs must be a list of names, like ["logits"], not {outputs!r}')
    return tuple(dict.fromkeys(names))


def fields_of(output: Any, names: Sequence[str] | None) -> Fields:
    """The innermost values under `names`, or else all of them but a key-value cache."""
    parts = _parts(output)
    if names is None:
        return dict(_flatten(output, (), keeps_caches=False))
    if parts is None:
        raise WorkerError(f"The model returned {_kind(output)}, with no fields; omit `outputs`.")
    if missing := [name for name in names if name not in parts]:
        raise WorkerError(
            f"The model's output has no field {missing[0]!r}; choose `outputs` from {list(parts)}."
        )
    return dict(_flatten({name: parts[name] for name in names}, (), keeps_caches=True))


def shared_fields(alone: Fields, twice: Fields) -> frozenset[Path]:
    """Those that belong to the batch and not to a row, going by one row and two copies of it."""
    if alone.keys() != twice.keys():
        raise WorkerError(
            "The model returned a list that grows with the rows; stack it into one tensor, or "
            "leave it out with `outputs`. Only strings may come as a list with one for each row."
        )
    plain = (path for path in alone if isinstance(alone[path], Tensor | float | int | str))
    return frozenset(path for path in plain if _shape(alone[path]) == _shape(twice[path]))


def row_shapes(fields: Fields) -> list[tuple[int, ...]]:
    """The shape that each tensor has in a batch of one row, with no dimension of length 1."""
    shapes = (value.shape for value in fields.values() if isinstance(value, Tensor))
    return [tuple(length for length in shape if length != 1) for shape in shapes]


def to_arrow(fields: Fields, rows: int, left_out: Collection[Path] = ()) -> pa.Array:
    """A struct if the output has fields. If all would be left out, the error tells of the first."""
    kept = {path: value for path, value in fields.items() if path not in left_out}
    if not kept:
        path, value = next(iter(fields.items()), ((), None))
        raise _not_by_row(path, value, "all the rows of a batch")
    return _nested({path: _column(path, value, rows) for path, value in kept.items()})


def with_row_axis(value: Any) -> Any:
    """A field of a batch of one row, which has lost that axis if the model ends in `squeeze()`."""
    return value[None] if isinstance(value, Tensor) and value.shape[:1] != (1,) else value


def _parts(output: Any) -> dict[str, Any] | None:
    if isinstance(output, tuple | list) and not _is_strings(output):
        names = getattr(output, "_fields", [f"_{index + 1}" for index in range(len(output))])
        output = dict(zip(names, output, strict=True))
    elif is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    if not isinstance(output, Mapping):
        return None
    return {str(name): value for name, value in output.items() if value is not None}


def _flatten(output: Any, path: Path, keeps_caches: bool) -> Iterator[tuple[Path, Any]]:
    parts = _parts(output)
    if parts is None:
        is_numbers = isinstance(output, np.ndarray) and output.dtype.kind in "biuf"
        yield path, torch.from_numpy(output.copy()) if is_numbers else output
        return
    for name, value in parts.items():
        is_cache = name == "past_key_values" or type(value).__name__.endswith("Cache")
        if keeps_caches or not is_cache:
            yield from _flatten(value, (*path, name), keeps_caches)


def _is_strings(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    if not (is_list or (isinstance(value, np.ndarray) and value.ndim == 1)):
        return False
    return len(value) > 0 and all(item is None or isinstance(item, str) for item in value)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _kind(value: Any) -> str:
    if _is_strings(value):
        return f"{len(value)} string{'s' * (len(value) != 1)}"
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def _not_by_row(path: Path, value: Any, rows: str) -> WorkerError:
    field = f" as {'.'.join(path)!r}" if path else ""
    cure = ", or leave that field out with `outputs`" if path else ""
    return WorkerError(
        f"The model returned {_kind(value)}{field} for {rows}; return tensors or lists of strings "
        f"with one entry per row{cure}."
    )


def _column(path: Path, value: Any, rows: int) -> pa.Array:
    if _is_strings(value) and len(value) == rows:
        return pa.array(list(value), pa.string())
    value = with_row_axis(value) if rows == 1 else value
    if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
        raise _not_by_row(path, value, f"{rows} row{'s' * (rows != 1)}")
    if value.is_floating_point():
        value = value.to(torch.promote_types(value.dtype, torch.float32))
    elif value.dtype != torch.bool:
        value = value.long()
    array = pa.array(value.numpy(force=True).reshape(-1))
    for depth in reversed(range(1, value.ndim)):
        offsets = np.arange(math.prod(value.shape[:depth]) + 1) * value.shape[depth]
        array = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array)
    return array


def _nested(columns: Mapping[Path, pa.Array]) -> pa.Array:
    if () in columns:
        return columns[()]
    groups: dict[str, dict[Path, pa.Array]] = {}
    for path, column in columns.items():
        groups.setdefault(path[0], {})[path[1:]] = column
    return pa.StructArray.from_arrays(list(map(_nested, groups.values())), list(groups))
