"""Safetensors files in any folder, written and read one tensor at a time.

The library's own functions hold three copies of the tensors, or else need a local path.
"""

import hashlib
import json
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from sparkopt.comm import wire
from sparkopt.errors import CheckpointError
from sparkopt.params.state import LazyTensor
from sparkopt.storage.folders import Folder

_PIECE_BYTES, _LONGEST_HEADER = 8 << 20, 100_000_000  # the second is the format's own limit
_DTYPES = (
    "float32 float64 bfloat16 float16 int64 int32 int16 int8 uint8 bool complex64 "
    "float8_e4m3fn float8_e5m2 uint16 uint32 uint64"
)


class Damaged(CheckpointError):
    """A file of a checkpoint is missing, unreadable, or does not match its checksum."""


@dataclass(frozen=True)
class TensorsContent:
    """The pieces of a file. A lazy tensor is read when its turn comes."""

    tensors: Mapping[str, Tensor | LazyTensor]
    metadata: Mapping[str, str] | None = None

    def __iter__(self) -> Iterator[bytes | memoryview]:
        in_order = sorted(self.tensors.items(), key=lambda item: -item[1].dtype.itemsize)
        header: dict[str, Any] = {"__metadata__": self.metadata} if self.metadata else {}
        end = 0
        for name, tensor in in_order:
            extent, dtype = [end, end := end + bytes_in(tensor)], _dtype_name(tensor.dtype)
            header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": extent}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        yield len(text).to_bytes(8, "little") + text
        for _, tensor in in_order:
            values = tensor.read() if isinstance(tensor, LazyTensor) else tensor.detach().cpu()
            yield wire.bytes_of(values).data


class TensorFile:
    """Its checksum is verified before the first values are read, in each process that reads."""

    def __init__(self, folder: Folder, name: str, sha256: str | None) -> None:
        self._folder: Folder | None = folder
        self._name, self._sha256, self._shown = name, sha256, f"{folder}/{name}"
        self._is_verified = sha256 is None

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the file again, and must notice if another has taken its place."""
        self._sha256 = self._sha256 or self._checksum()
        folder = None if self._folder is None or self._folder.needs_jvm else self._folder
        state = {key: value for key, value in vars(self).items() if key != "_file"}
        return state | {"_folder": folder, "_is_verified": False}

    def contents(self) -> tuple[dict[str, "StoredTensor"], dict[str, str]]:
        """The tensors and the metadata."""
        try:
            length = int.from_bytes(self._read(0, 8), "little")
            header = json.loads(self._read(8, min(length, _LONGEST_HEADER)))
            metadata, tensors = header.pop("__metadata__", None) or {}, {}
            for name, entry in header.items():
                (start, stop), dtype = entry["data_offsets"], _dtype(entry["dtype"])
                piece = self, 8 + length + start, (stop - start) // dtype.itemsize
                tensors[name] = StoredTensor(tuple(entry["shape"]), dtype, [piece])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{self._shown} is not a safetensors file") from None
        return tensors, metadata

    def verify(self) -> None:
        if not self._is_verified:
            if self._checksum() != self._sha256:
                raise Damaged(f"{self._shown} does not match its checksum")
            self._is_verified = True

    def close(self) -> None:
        """It is opened again if values are read."""
        vars(self).pop("_file").close()

    def fill(self, target: Tensor, offset: int) -> None:
        self.verify()
        octets = wire.bytes_of(target).data
        for start in range(0, len(octets), _PIECE_BYTES):
            piece = octets[start : start + _PIECE_BYTES]
            piece[:] = self._read(offset + start, len(piece))

    def _checksum(self) -> str:
        self._file.seek(0)
        return sha256_of(iter(partial(self._file.read, _PIECE_BYTES), b""))

    def _read(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        if len(data := self._file.read(length)) < length:
            raise Damaged(f"{self._shown} was not written to the end")
        return data

    @cached_property
    def _file(self) -> BinaryIO:
        if self._folder is None:
            raise OSError(f"only the driver can open {self._shown}")
        weakref.finalize(self, (file := self._folder.open(self._name)).close)
        return file


@dataclass
class StoredTensor(LazyTensor):
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[tuple[TensorFile, int, int]]  # each with its offset and its number of values

    def read(self) -> Tensor:
        return self.read_flat(slice(0, math.prod(self.shape))).view(self.shape)

    def read_flat(self, extent: slice) -> Tensor:
        values = torch.empty(extent.stop - extent.start, dtype=self.dtype, device="cpu")
        first = 0
        for file, offset, count in self.pieces:
            start, stop = max(extent.start, first), min(extent.stop, first + count)
            if start < stop:
                target = values[start - extent.start : stop - extent.start]
                file.fill(target, offset + (start - first) * self.dtype.itemsize)
            first += count
        if first != math.prod(self.shape):
            raise Damaged(f"a stored tensor of the shape {list(self.shape)} has {first} values")
        return values


def bytes_in(tensor: Tensor | LazyTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def sha256_of(content: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for piece in content:
        digest.update(piece)
    return digest.hexdigest()


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    file = safetensors.torch.save({"one": torch.zeros(1, dtype=dtype, device="cpu")})
    return safetensors.deserialize(file)[0][1]["dtype"]


def _dtype(name: str) -> torch.dtype:
    for dtype in map(vars(torch).__getitem__, _DTYPES.split()):
        if _dtype_name(dtype) == name:
            return dtype
    raise ValueError(name)
