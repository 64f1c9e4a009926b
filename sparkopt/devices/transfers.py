"""Moving tensors between the host and a device, with the host waiting as seldom as it can.

A host that waits cannot queue more work, so the device then runs dry.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from sparkopt.compat.torch_internals import version_of

T = TypeVar("T")
_SOURCE = "sparkopt_source"  # an attribute of the storage, so that views have it too


def upload(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to(device, dtype)`, by way of pinned memory, so that the copy is only queued."""
    if device is None or device.type == "cpu" or not tensor.is_cpu or not _is_dense(tensor):
        return tensor.to(device, dtype)
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # `tensor` may be expanded
    uploaded = pinned.to(device, non_blocking=True).to(dtype)
    if uploaded.dtype == torch.int64 and not pinned.is_floating_point():
        vars(uploaded.untyped_storage())[_SOURCE] = pinned
    return uploaded


def from_source(tensor: Tensor) -> Tensor:
    """The host's own copy of integers that were uploaded and are unchanged, or else `tensor`."""
    source = vars(tensor.untyped_storage()).get(_SOURCE)
    if source is None or version_of(tensor):
        return tensor
    return source.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).long()


def forget_sources(value: Any) -> None:
    """For tensors that may be written to through `.data`, which their versions do not show."""
    for tensor in tensors_in(value):
        if not tensor.is_cpu and tensor.dtype == torch.int64 and _is_dense(tensor):
            vars(tensor.untyped_storage()).pop(_SOURCE, None)


def to_device(value: T, device: torch.device | None, dtype: torch.dtype | None = None) -> T:
    """`value` with its tensors on `device`, and the floating ones in `dtype`."""
    return map_tensors(lambda t: upload(t, device, dtype if t.is_floating_point() else None), value)


def widened(value: T, dtype: torch.dtype) -> T:
    """`value` with its floating tensors in at least `dtype`. It is itself if they all are."""

    def is_narrow(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype.itemsize < dtype.itemsize

    if not any(map(is_narrow, tensors_in(value))):
        return value
    return map_tensors(lambda tensor: tensor.to(dtype) if is_narrow(tensor) else tensor, value)


def to_host(value: T) -> T:
    """`value` with its tensors on the host, after one wait for them all."""
    source = next((tensor for tensor in tensors_in(value) if not tensor.is_cpu), None)
    if source is None:
        return value
    copies = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=_is_dense(tensor)), value)
    torch.zeros((), device=source.device).item()  # which comes after the copies in the queue
    return copies


@torch.no_grad()
def copy_each(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """`target.copy_(source)` for each pair, in a few launches however many there are."""
    by_kind = defaultdict(list)
    for target, source in pairs:
        if source.numel():
            # One pair whose strides differ would make CUDA copy all the others one by one too.
            kind = target.device, target.dtype, source.dtype, target.stride() == source.stride()
            by_kind[kind].append((target, upload(source, target.device)))
    for alike in by_kind.values():
        targets, sources = zip(*alike, strict=True)
        torch._foreach_copy_(targets, sources)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its mappings, tuples and lists."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, str | bytes):  # a batch has one for each row, and the next checks are slow
        return value
    if isinstance(value, Mapping):
        items = {key: map_tensors(function, item) for key, item in value.items()}
        # Hugging Face's outputs are dataclasses too, and are read by attribute.
        return type(value)(**items) if is_dataclass(value) else items
    if is_dataclass(value) and not isinstance(value, type):
        copied = copy.copy(value)
        vars(copied).update(map_tensors(function, vars(value)))
        return copied
    if isinstance(value, PackedSequence):  # whose batch sizes must stay on the CPU
        data, *indices = map_tensors(function, [value.data, *value[2:]])
        return PackedSequence(data, value.batch_sizes, *indices)
    if isinstance(value, tuple | list):
        mapped = [map_tensors(function, item) for item in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided
