"""From a packed Arrow batch (see `sparkopt.data.columns`) to the tensors of one step."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparkopt.data.timestamps import to_pylist
from sparkopt.devices.transfers import to_device, upload
from sparkopt.errors import DataError


class Batch(NamedTuple):
    """Some rows as the model and the loss take them."""

    inputs: Any  # a tensor, a list of bytes or strings, or a dict of those
    target: Any
    weight: Tensor | None
    rows: int
    fraction: float = 1.0  # of a step's rows, by which a summed loss is weighed
    lanes: Sequence[int] = ()  # the place of each row in its batch, over all workers
    lengths: tuple[np.ndarray, ...] = ()  # of the rows, in each column that `pad` has filled up
    seed: int | None = None  # of a pass by length, so that it draws alike on any worker


class Dtypes(NamedTuple):
    """What floating values become for a program."""

    inputs: torch.dtype
    labels: torch.dtype  # and weights
    layers: tuple[torch.dtype, ...]  # the model's own, widest first

    @property
    def stored(self) -> str:
        return storage_floats(torch.promote_types(self.inputs, self.labels))

    def check_integers(self, largest: Mapping[tuple[str, str], int]) -> None:
        """Refuse those that the model may get rounded. `largest` is by role and column."""
        for (role, column), value in largest.items():
            dtype = self.labels if role == "label" else self.layers[-1]
            if value > (limit := round(2 / torch.finfo(dtype).eps)):
                form = f"features={{{column!r}: {column!r}, ...}}"
                ids = f" If they are ids, use the dict form: {form}." if role == "input" else ""
                raise DataError(
                    f"Column {column!r} is joined into a tensor of floats, and {dtype} rounds "
                    f"integers above {limit} (it has {value}). If they are amounts or times, cast "
                    f"the column to double.{ids}"
                )


def storage_floats(dtype: torch.dtype) -> str:
    """The numpy dtype that holds this one's values."""
    return "float64" if dtype == torch.float64 else "float32"


_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_layout = lru_cache(maxsize=256)(json.loads)


def to_batch(
    packed: pa.RecordBatch,
    dtype: torch.dtype,
    device: torch.device,
    label_dtype: torch.dtype | None = None,
) -> Batch:
    """Floating inputs take `dtype`. Labels and weights take `label_dtype`, if it is another."""

    def dtype_of(role: str, keyword: str | None) -> torch.dtype:
        return dtype if role == "input" and keyword != "labels" else label_dtype or dtype

    parts, cells, lengths = defaultdict(list), {}, []
    for field, array in zip(packed.schema, packed.columns, strict=True):
        layout = _layout(field.metadata[b""])
        role, keyword = layout["role"], layout["keyword"]
        if role == "cell":
            cells[keyword] = _python_values(array)
        else:
            parts[role, keyword].append(_decode(array, layout, dtype_of(role, keyword), device))
        if "pad" in layout:
            lengths.append(array.value_lengths().to_numpy() // math.prod(layout["shape"][1:]))
    joined: dict[tuple[str, str | None], Any] = {
        key: run[0] if len(run) == 1 else _join(run, dtype_of(*key)) for key, run in parts.items()
    }
    target = joined.pop(("label", None), None)
    weight = joined.pop(("weight", None), None)
    if cells:
        rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
        return Batch(rows, None, weight, len(packed))
    inputs = {keyword: value for (_, keyword), value in joined.items()}
    return Batch(inputs.get(None, inputs), target, weight, len(packed), lengths=tuple(lengths))


def with_labels_as_target(batch: Batch, dtype: torch.dtype) -> Batch:
    """A batch of keyword arguments that has no label column has its target in "labels"."""
    if batch.target is None and isinstance(batch.inputs, Mapping):
        return batch._replace(target=to_device(batch.inputs.get("labels"), None, dtype))
    return batch


def _decode(
    array: pa.Array, layout: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> Tensor | list[Any]:
    if pa.types.is_struct(array.type):
        values = _densify(array, layout["shape"][0])
    elif "pad" in layout:
        values = _padded(array, layout)
    elif "dtype" in layout:
        shape, offset = (len(array), *layout["shape"]), array.offset * array.type.byte_width
        values = np.ndarray(shape, layout["dtype"], array.buffers()[1], offset)
    else:
        return array.to_pylist()
    tensor = torch.from_numpy(values if values.flags.writeable else values.copy())
    kind = dtype if tensor.is_floating_point() else torch.int64
    return tensor.to(kind) if device.type == "cpu" else upload(tensor, device, kind)


def _padded(lists: pa.ListArray, layout: dict[str, Any]) -> np.ndarray:
    """Each row holds its values flat, and is filled up to the longest."""
    lengths, inner = lists.value_lengths().to_numpy(), layout["shape"][1:]
    kind = "int64" if "int" in layout["dtype"] else layout["dtype"]
    values = np.full((len(lists), lengths.max()), layout["pad"], kind)
    values[np.arange(lengths.max()) < lengths[:, None]] = lists.flatten().to_numpy()
    return values.reshape(len(lists), lengths.max() // math.prod(inner), *inner)


def _python_values(array: pa.Array) -> list[Any]:
    """For `collate_fn`, which gets an ML vector as a list of numbers and a map as a dict."""
    kind = array.type
    if _are_numbers(array):  # numpy makes Python's numbers many times faster than pyarrow
        return array.to_numpy().tolist()
    if pa.types.is_list(kind) and not array.null_count and _are_numbers(array.values):
        flat, offsets = array.flatten().to_numpy().tolist(), array.offsets.to_numpy()
        return [flat[start:stop] for start, stop in pairwise((offsets - offsets[0]).tolist())]
    if pa.types.is_map(kind):
        return list(map(dict, to_pylist(array)))
    if not (pa.types.is_struct(kind) and [field.name for field in kind] == _VECTOR_FIELDS):
        return to_pylist(array)
    sizes = enumerate(array.field("size").to_pylist())
    values = array.field("values").to_pylist()
    return [values[i] if n is None else _densify(array[i : i + 1], n)[0].tolist() for i, n in sizes]


def _are_numbers(array: pa.Array) -> bool:
    is_numeric = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    return is_numeric and not array.null_count


def _densify(vectors: pa.StructArray, size: int) -> np.ndarray:
    sparse = vectors.field("type").to_numpy() == 0
    values = vectors.field("values").flatten().to_numpy()
    if not sparse.any():
        return values.reshape(len(vectors), size)
    lengths = vectors.field("values").value_lengths().to_numpy()
    rows = np.repeat(np.arange(len(vectors)), lengths)
    of_sparse = sparse[rows]
    dense = np.zeros((len(vectors), size), values.dtype)
    dense[~sparse] = values[~of_sparse].reshape(-1, size)
    indices = vectors.field("indices").flatten().to_numpy()
    dense[rows[of_sparse], indices] = values[of_sparse]
    return dense


def _join(parts: list[Any], dtype: torch.dtype) -> Tensor:
    return torch.cat([part.reshape(len(part), -1).to(dtype) for part in parts], dim=1)
