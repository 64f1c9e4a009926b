"""The moving average of the weights, between the fits of one trainer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sparkopt.worker.named_state import detached, same


class Ema:
    """A fit leaves the average in the model, and the next goes on from the weights behind it."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.average: dict[str, Tensor] = {}
        self._trained: dict[str, Tensor] = {}  # while the model holds the average

    def begin_fit(self, parameters: Mapping[str, Tensor]) -> None:
        """If the model has been given other weights since, the average starts again from those."""
        trained, self._trained = self._trained, {}
        held = ((parameters.get(name), self.average[name]) for name in trained)
        if all(own is not None and same(own, average.to(own.dtype)) for own, average in held):
            _load(parameters, trained)
        else:
            self.average = {}

    def end_fit(self, parameters: Mapping[str, Tensor]) -> None:
        self._trained = {name: detached(parameters[name]) for name in self.average}
        _load(parameters, self.average)


@torch.no_grad()
def _load(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        parameters[name].copy_(value)
