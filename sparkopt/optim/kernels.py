"""Norms and updates that the layer-wise optimizers share. None makes the host wait for a GPU.

Each takes tensors of one device and dtype. On a GPU they use `foreach` operations, to launch few
kernels. On a CPU they finish one tensor at a time, in place, while it is still in the cache.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from operator import not_

import torch
from torch import Tensor

from sparkopt.compat.torch_internals import fused_sgd_, unflatten
from sparkopt.optim.precision import wide

Scale = float | Tensor
"""One number for all the tensors, or a vector with an entry for each."""

CPU_HAS_FUSED_STEPS = torch.__version__ >= "2.4"  # torch compares this as a version, not as text
_LARGE = 1 << 18  # values, from which copies of a scale would cost more than a launch


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    dtype = wide(tensors[0].dtype)
    if tensors[0].is_cpu:
        flats = (t.flatten() if t.dtype == dtype else t.flatten().to(dtype) for t in tensors)
        return torch.stack([flat.dot(flat) for flat in flats])  # faster and closer than norm()
    if tensors[0].dtype == dtype:
        return torch.stack(torch._foreach_norm(_non_empty(tensors))).square_()
    return torch.stack([torch.linalg.vector_norm(t, dtype=dtype) for t in tensors]).square_()


def largest_magnitudes(tensors: Sequence[Tensor]) -> Tensor:
    non_empty = _non_empty(tensors)
    if non_empty[0].is_cpu:
        # The CPU's infinity norm is not vectorised, and takes twenty times as long.
        extremes = torch.stack([bound for tensor in non_empty for bound in torch.aminmax(tensor)])
        largest = extremes.view(-1, 2).abs().amax(1)
    else:
        largest = torch.stack(torch._foreach_norm(non_empty, math.inf))
    return largest.to(wide(largest.dtype))


def _non_empty(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Zeros replace empty tensors, which have no maximum and break CUDA's norm before torch 2.6."""
    return [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]


def add_scaled(targets: list[Tensor], sources: list[Tensor], scale: Scale) -> None:
    """target ← target + scale·source."""
    if not isinstance(scale, Tensor):
        if scale:
            torch._foreach_add_(targets, sources, alpha=scale)
        return
    # CUDA launches a kernel for each tensor that meets a single number, so small ones get copies.
    # The others have the size 0 here.
    may_copy = not scale.is_cpu and scale.dtype == targets[0].dtype
    sizes = tuple(t.numel() if may_copy and t.numel() < _LARGE else 0 for t in targets)
    if small := list(compress(targets, sizes)):
        copies = scale.repeat_interleave(integers(sizes, scale.device), output_size=sum(sizes))
        torch._foreach_addcmul_(small, list(compress(sources, sizes)), unflatten(copies, small))
    if not all(sizes):
        # With a dimension, a float32 scale promotes the product. Without one it would be rounded
        # to the tensor's dtype, where 1e5 is infinite in float16 and 1e-8 is zero.
        lists = torch.atleast_1d(targets), sources, scale.split(1)
        large, factors, numbers = (list(compress(each, map(not_, sizes))) for each in lists)
        torch._foreach_addcmul_(large, factors, numbers)


@lru_cache(maxsize=256)
def integers(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, because the host has to wait for each copy to a GPU."""
    return torch.tensor(values, device=device)


def momentum_update(
    params: list[Tensor],
    grads: list[Tensor],
    moments: list[Tensor],
    *,
    momentum: float,
    grad_scale: Scale,
    weight_scale: Scale = 0.0,
    shrink: float = 1.0,
    step_scale: Scale = -1.0,
) -> None:
    """m ← momentum·m + grad_scale·g + weight_scale·w, then w ← shrink·w + step_scale·m."""
    if params[0].is_cpu and params[0].dtype == wide(params[0].dtype):
        scales = (_as_list(scale, len(params)) for scale in (grad_scale, weight_scale, step_scale))
        for w, g, m, of_grad, of_weight, of_moment in zip(
            params, grads, moments, *scales, strict=True
        ):
            _update_on_cpu(w, g, m, momentum, of_grad, of_weight, shrink, of_moment)
        return

    torch._foreach_mul_(moments, momentum)
    add_scaled(moments, grads, grad_scale)
    add_scaled(moments, params, weight_scale)
    if shrink != 1:
        torch._foreach_mul_(params, shrink)
    add_scaled(params, moments, step_scale)


def _update_on_cpu(
    w: Tensor,
    g: Tensor,
    m: Tensor,
    momentum: float,
    grad_scale: float,
    weight_scale: float,
    shrink: float,
    step_scale: float,
) -> None:
    # torch's fused SGD does it all in one pass, if 1 − dampening stands in for grad_scale. That
    # subtraction is exact enough only for float32, and for a scale that is not tiny.
    if (
        CPU_HAS_FUSED_STEPS
        and w.dtype == m.dtype == g.dtype == torch.float32
        and 1e-8 < grad_scale < math.inf
        and momentum > 0
        and (shrink == 1 or not weight_scale)
        and all(tensor.is_contiguous() and tensor.numel() == w.numel() for tensor in (w, g, m))
    ):
        fused_sgd_(
            [w if shrink == 1 else w.mul_(shrink)],
            [g],
            [m],
            weight_decay=weight_scale / grad_scale,
            momentum=momentum,
            lr=-step_scale,
            dampening=1 - grad_scale,
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )
        return
    m.mul_(momentum).add_(g, alpha=grad_scale)
    if weight_scale:
        m.add_(w, alpha=weight_scale)
    if shrink != 1:
        w.mul_(shrink)
    w.add_(m, alpha=step_scale)


def _as_list(scale: Scale, count: int) -> list[float]:
    return scale.tolist() if isinstance(scale, Tensor) else [scale] * count
