"""The numbers that travel beside the gradient, and those that go back to the driver."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Tally:
    """Totals over all workers for a span of steps, and where a worker's time went."""

    loss: float = 0.0
    count: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, other: "Tally") -> None:
        self.loss += other.loss
        self.count += other.count
        for activity, seconds in other.seconds.items():
            self.seconds[activity] += seconds

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - start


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
