"""A state that waits on the driver's disk, since it is needed again only after a fault."""

import tempfile
import weakref
from dataclasses import replace
from functools import partial

from torch import Tensor

from sparkopt.optim import wire
from sparkopt.worker.state import State

_FEWEST = 16_000_000  # values; a smaller model stays in memory


class Parked:
    def __init__(self, state: State) -> None:
        self._held, self._file = state, None
        if sum(own.numel() for own in state.tensors.values() if isinstance(own, Tensor)) < _FEWEST:
            return
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.writelines(wire.frames((state.tensors, state.update, state.velocity, state.ema)))
        self._held = replace(state, tensors={}, update=None, velocity={}, ema={})

    def state(self) -> State:
        if self._file is None:
            return self._held
        self._file.seek(0)
        frames = iter(partial(self._file.read, wire.FRAME_BYTES + wire.FRAME_HEADER), b"")
        tensors, update, velocity, ema = next(wire.messages(frames))
        return replace(self._held, tensors=tensors, update=update, velocity=velocity, ema=ema)
