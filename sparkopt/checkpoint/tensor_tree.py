"""Nested containers of tensors and plain values, as one JSON and one safetensors file."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from sparkopt.checkpoint.tensor_files import TensorsContent
from sparkopt.params.state import LazyTensor, read_all

Buffers = Iterable[bytes | memoryview]
"""The pieces of a file's content, in order. They can be gone through more than once."""


def encode(tree: Any) -> tuple[bytes, bytes]:
    structure, tensors = map(b"".join, buffers(tree))
    return structure, tensors


def buffers(tree: Any) -> tuple[Buffers, Buffers]:
    """Both files' content, without copying tensors. Raises TypeError for what needs pickle."""
    tensors: dict[str, Any] = {}
    structure = _to_json(tree, "", tensors)
    return [json.dumps(structure).encode()], TensorsContent(tensors)


def _to_json(value: Any, path: str, tensors: dict[str, Any]) -> Any:
    """Moves tensors to `tensors`. A recursive closure would keep them alive in a cycle."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray):
        return {"array": _to_json(torch.from_numpy(value.copy()), path, tensors)}
    if isinstance(value, Tensor) and not value.numel():  # which safetensors 0.4 cannot load
        return {"empty": [str(value.dtype).removeprefix("torch."), *value.shape]}
    if isinstance(value, Tensor | LazyTensor):
        while path in tensors:
            path += "'"
        tensors[path] = value.detach().to_dense() if isinstance(value, Tensor) else value
        return {"tensor": path}
    if isinstance(value, list | tuple):
        items = [_to_json(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [
            [_to_json(k, path, tensors), _to_json(v, f"{path}/{k}", tensors)]
            for k, v in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise TypeError(f"{path} is a {type(value).__name__}, which is neither a tensor nor plain data")


def decode(structure: bytes, tensor_file: bytes) -> Any:
    return with_tensors(structure, safetensors.torch.load(tensor_file))


def with_tensors(structure: bytes, tensors: Mapping[str, Any]) -> Any:
    """The tree, from its JSON and its tensors, which may be lazy."""
    return _from_json(json.loads(structure), tensors)


def _from_json(value: Any, tensors: Mapping[str, Any]) -> Any:
    match value:
        case list():
            return [_from_json(item, tensors) for item in value]
        case {"float": text}:
            return float(text)
        case {"tensor": name}:
            return tensors[name]
        case {"empty": [dtype, *shape]}:
            return torch.empty(shape, dtype=getattr(torch, dtype))
        case {"array": tensor}:
            return read_all(_from_json(tensor, tensors)).numpy()
        case {"tuple": items}:
            return tuple(_from_json(items, tensors))
        case {"dict": pairs}:
            return dict(_from_json(pairs, tensors))
        case {"counter": pairs}:
            return Counter(dict(_from_json(pairs, tensors)))
    return value
