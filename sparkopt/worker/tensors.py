"""From a packed Arrow batch (see `sparkopt.data.columns`) to the tensors of one step."""

import json
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor


class Batch(NamedTuple):
    inputs: Any  # a tensor, a list of bytes or strings, or a dict of those
    target: Any
    weight: Tensor | None
    rows: int


def storage_floats(dtype: torch.dtype) -> str:
    """The numpy dtype in which rows are kept for a model of this dtype."""
    return "float64" if dtype == torch.float64 else "float32"


_layout = lru_cache(maxsize=256)(json.loads)


def to_batch(packed: pa.RecordBatch, dtype: torch.dtype, device: torch.device) -> Batch:
    parts = defaultdict(list)
    for field, array in zip(packed.schema, packed.columns, strict=True):
        layout = _layout(field.metadata[b""])
        parts[layout["role"], layout["keyword"]].append(_decode(array, layout, dtype, device))
    joined: dict[tuple[str, str | None], Any] = {
        key: run[0] if len(run) == 1 else _join(run, dtype) for key, run in parts.items()
    }
    target = joined.pop(("label", None), None)
    weight = joined.pop(("weight", None), None)
    inputs = {keyword: value for (_, keyword), value in joined.items()}
    return Batch(inputs.get(None, inputs), target, weight, len(packed))


def _decode(
    array: pa.Array, layout: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> Tensor | list[Any]:
    if pa.types.is_struct(array.type):
        values = _densify(array, layout["shape"][0])
    elif "dtype" in layout:
        shape, offset = (len(array), *layout["shape"]), array.offset * array.type.byte_width
        values = np.ndarray(shape, layout["dtype"], array.buffers()[1], offset)
    else:
        return array.to_pylist()
    tensor = torch.from_numpy(values if values.flags.writeable else values.copy())
    kind = dtype if tensor.is_floating_point() else torch.int64
    return tensor.to(device, kind, non_blocking=True)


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
