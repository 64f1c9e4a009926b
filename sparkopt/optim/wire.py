"""Pickle for trees that hold tensors, copying each tensor once on either side.

torch's own pickling writes a view's whole storage and copies it several times. Here a tensor
carries only its elements, and arrives detached, contiguous, writable and on the CPU. Tensors that
were one object stay one object; views of one storage become independent.

As with any pickle, load only what a trusted peer wrote.
"""

import io
import math
import pickle
import struct
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

_COUNT = struct.Struct("<Q")


def dumps(obj: Any) -> bytes:
    """Serialise as: the number of frames, their lengths, the pickle, then each tensor's bytes."""
    payloads: dict[int, pickle.PickleBuffer] = {}
    stream = io.BytesIO()
    _Pickler(stream, payloads).dump(obj)
    frames = [stream.getbuffer(), *(payload.raw() for payload in payloads.values())]
    header = struct.pack(f"<{len(frames) + 1}Q", len(frames), *map(len, frames))
    return b"".join([header, *frames])


def loads(data: bytes | bytearray | memoryview) -> Any:
    """Rebuild what `dumps` wrote. The result shares no memory with `data`."""
    view = memoryview(data)
    (count,) = _COUNT.unpack_from(view)
    lengths = struct.unpack_from(f"<{count}Q", view, _COUNT.size)
    edges = list(accumulate(lengths, initial=_COUNT.size * (count + 1)))
    if edges[-1] != len(view):
        raise pickle.UnpicklingError(f"the message has {len(view)} bytes, not {edges[-1]}")
    tree, *payloads = (view[start:stop] for start, stop in pairwise(edges))
    return pickle.loads(tree, buffers=payloads)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, payloads: dict[int, pickle.PickleBuffer]) -> None:
        # Other buffers, such as numpy's, stay in the pickle: outside it they would load read-only.
        super().__init__(stream, 5, buffer_callback=lambda buffer: id(buffer) not in payloads)
        self._payloads = payloads

    def reducer_override(self, obj: Any) -> Any:
        # A Parameter reduces itself to a plain tensor, which then comes through here.
        if type(obj) is not Tensor or obj.is_quantized:
            return NotImplemented
        tensor = obj.detach().cpu()
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            shape = tuple(tensor.shape)
            return _sparse, (_positions(tensor), tensor.values(), shape, tensor.sparse_dim())
        if tensor.layout != torch.strided:
            return NotImplemented
        payload = pickle.PickleBuffer(_bytes_of(tensor.resolve_conj().resolve_neg().contiguous()))
        self._payloads[id(payload)] = payload
        return _dense, (payload, tensor.dtype, tuple(tensor.shape))


def _bytes_of(contiguous: Tensor) -> Any:
    # Not view(-1): a tensor of one element counts as contiguous whatever its stride.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy()


def _dense(payload: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    _bytes_of(tensor)[:] = np.frombuffer(payload, dtype=np.uint8)
    return tensor


def _positions(sparse: Tensor) -> Tensor:
    """One row-major position per entry, in four bytes where they suffice."""
    sizes = sparse.shape[: sparse.sparse_dim()]
    positions = torch.zeros(len(sparse.values()), dtype=torch.int64)
    for size, index in zip(sizes, sparse.indices(), strict=True):
        positions.mul_(size).add_(index)
    return positions.int() if math.prod(sizes) <= 2**31 else positions


def _sparse(positions: Tensor, values: Tensor, shape: tuple[int, ...], sparse_dim: int) -> Tensor:
    indices = torch.empty(sparse_dim, len(positions), dtype=torch.int64)
    rest = positions.long()
    for dim in reversed(range(sparse_dim)):
        indices[dim] = rest % shape[dim]
        rest = rest // shape[dim]
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=True, check_invariants=False
    )
