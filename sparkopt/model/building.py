"""Calling the user's `build` function on a worker, and telling whether it made the same weights."""

import random
import socket
import traceback
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from sparkopt.comm import wire
from sparkopt.devices.rng import fork_rng
from sparkopt.errors import WorkerError
from sparkopt.model.changes.fingerprints import checksum
from sparkopt.model.named_state import NamedState, address_of
from sparkopt.model.program import Program


def built(program: Program, seed: int, expected: Mapping[str, str] | None = None) -> Program:
    """With the model that `build` makes here, which must have the `expected` checksums."""
    assert program.build is not None
    host = socket.gethostname()
    with fork_rng():
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            model = program.build()
        except Exception as error:
            raise WorkerError(
                f"Building the model failed on {host}, with {type(error).__name__}: {error}\n"
                "Every executor needs its files, its packages, and memory for all its weights."
                f"\n\nIn a worker:\n{traceback.format_exc()}"
            ) from None
    if not isinstance(model, nn.Module):
        raise WorkerError(
            f"The function that builds the model must return a torch.nn.Module, not {model!r:.80}."
        )
    if expected is not None and (name := first_difference(checksums_of(model), expected)):
        raise WorkerError(
            f"The model that was built on {host} differs from another worker's in {name!r}; give "
            "every executor the same files, and draw only from the global generators of torch, "
            "numpy and Python."
        )
    return replace(program, model=model)


def checksums_of(model: nn.Module) -> dict[str, str]:
    """A dtype and a CRC for each parameter and persistent buffer. Checkpoints store them."""
    state = NamedState({"": model})
    tensors = state.parameters | state.persistent_buffers()
    return {name: f"{tensor.dtype} {_crc(tensor):08x}" for name, tensor in tensors.items()}


def first_difference(first: Mapping[str, object], second: Mapping[str, object]) -> str | None:
    return next((name for name in (*first, *second) if first.get(name) != second.get(name)), None)


def _crc(tensor: Tensor) -> int:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise WorkerError(
            "The function that builds the model left weights without values, in lazy modules or on "
            "the meta device; call the model on one batch in it, or load all of its weights."
        )
    if type(tensor := tensor.data) is not Tensor or tensor.is_quantized or not address_of(tensor):
        return checksum(tensor) if tensor.numel() else 0
    return zlib.crc32(wire.bytes_of(tensor.cpu()).data)
