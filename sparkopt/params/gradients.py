"""Gradients by parameter, dense or sparse: scaling them, and finding those that are not finite."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from sparkopt.errors import NonFiniteError

Gradients = dict[str, Tensor]
"""By parameter. A table's is sparse and coalesced."""


def values_of(gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The numbers in each gradient, to read or to change in place."""
    return {name: grad.values() if grad.is_sparse else grad for name, grad in gradients.items()}


def scale(gradients: list[Tensor], factor: Tensor | float) -> None:
    if dense := [grad for grad in gradients if not grad.is_sparse]:
        torch._foreach_mul_(dense, factor)
    for grad in gradients:
        if grad.is_sparse:  # which torch 2.3's foreach refuses
            grad.mul_(factor)


def peaks(gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: grad.abs().max() for name, grad in values_of(gradients).items() if grad.numel()}


def write_probes(values: Mapping[str, Tensor], names: Collection[str], out: Tensor) -> None:
    """A number for each name, which is finite if its gradient is. A GPU takes two launches."""
    gradients = list(values.values())
    if out.is_cpu or any(grad.dtype == torch.float16 or not grad.numel() for grad in gradients):
        sums: Sequence[Tensor] = [grad.sum(dtype=out.dtype) for grad in gradients]
    else:
        sums = torch._foreach_norm(gradients, 1) if gradients else ()
    probes = dict(zip(values, sums, strict=True))
    if len(probes) < len(names):
        probes = dict.fromkeys(names, out.new_zeros(())) | probes
    torch.stack([probes[name] for name in names], out=out)


def check_finite(step: int, loss: float, probes: Mapping[str, Tensor | float]) -> None:
    """Raise if the loss, or any parameter's probe of its gradient, is not finite."""
    faults = [] if math.isfinite(loss) else [f"the loss is {loss}"]
    if layer := next((name for name, probe in probes.items() if not math.isfinite(probe)), None):
        faults.append(f"the gradient of {layer!r} is not finite")
    if faults:
        raise NonFiniteError(
            f"At step {step} {' and '.join(faults)}; lower the learning rate, set "
            "`clip_grad_norm`, or scale the features."
        )
