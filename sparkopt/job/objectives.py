"""The job's losses and metrics. Each gives one value a row, so that rows can be weighted."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F


def cross_entropy(scores: Tensor, target: Tensor) -> Tensor:
    """The mean over a row's positions, where its label is a sequence."""
    return F.cross_entropy(scores, target, reduction="none").reshape(len(target), -1).mean(dim=1)


def squared_error(output: Tensor, target: Tensor, scale: float = 1.0) -> Tensor:
    """`scale` undoes the label's standardising."""
    return (scale * (output.reshape(len(target)) - target.reshape(len(target)))).square()
