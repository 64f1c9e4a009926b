"""The few numbers that travel behind a worker's gradient or weights, and are summed with them."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Summary:
    """A vector that workers add up: [loss, count, a flag per parameter, drift of the buffers]."""

    def __init__(self, vector: Tensor, parameters: int) -> None:
        self.loss, self.count, *used = vector[: 2 + parameters].tolist()
        self.used = [flag > 0 for flag in used]
        self.drift = vector[2 + parameters :]

    @staticmethod
    def length(parameters: int, buffers: Sequence[Tensor]) -> int:
        return 2 + parameters + sum(buffer.numel() for buffer in buffers)

    def move(self, buffers: Sequence[Tensor]) -> None:
        """Add the mean drift. Averaging changes, not values, leaves a constant buffer exact."""
        drifts = self.drift.split([buffer.numel() for buffer in buffers]) if buffers else ()
        for buffer, drift in zip(buffers, drifts, strict=True):
            drift = drift.view(buffer.shape)
            if buffer.is_floating_point():
                buffer.add_(drift)
            else:
                buffer.copy_(buffer + drift.round().long())


def drift_of(buffer: Tensor, before: Tensor, dtype: torch.dtype) -> Tensor:
    change = buffer - before if buffer.is_floating_point() else buffer.long() - before.long()
    return torch.where(buffer == before, 0, change).to(dtype).reshape(-1)  # inf - inf is NaN
