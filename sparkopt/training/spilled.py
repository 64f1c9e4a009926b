"""A state that waits on the driver's disk, since it is needed again only after a fault."""

import tempfile
import weakref
from dataclasses import replace
from functools import partial

from torch import Tensor

from sparkopt.comm import wire
from sparkopt.params.state import State

_FEWEST = 16_000_000  # values; a smaller model stays in memory
_SPILLED = ("tensors", "update", "velocity", "ema", "residual")


class SpilledState:
    def __init__(self, state: State) -> None:
        self._held, self._file = state, None
        if sum(t.numel() for t in state.tensors.values() if isinstance(t, Tensor)) < _FEWEST:
            return
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.writelines(wire.frames({name: getattr(state, name) for name in _SPILLED}))
        self._held = State({}, workers=state.workers, local=state.local, stored=state.stored)

    def state(self) -> State:
        if self._file is None:
            return self._held
        self._file.seek(0)
        frames = iter(partial(self._file.read, wire.FRAME_BYTES + wire.FRAME_HEADER), b"")
        return replace(self._held, **next(wire.messages(frames)))
