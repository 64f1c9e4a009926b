"""LAMB (You et al., arXiv:1904.00962): Adam's direction, with a trust ratio for each tensor."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkopt.optim.checks import require_betas, require_choice, require_number
from sparkopt.optim.kernels import add_scaled, squared_norms
from sparkopt.optim.layerwise import Bucket, Group, LayerwiseOptimizer, Statistics
from sparkopt.optim.precision import reload_wide, wide


class _Options(NamedTuple):
    step: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    adapt: bool


class LAMB(LayerwiseOptimizer):
    """Adam in which every tensor moves by the fraction `lr` of its own norm.

    With m̂ and v̂ the bias-corrected moments of Adam:

        u = m̂ / (√v̂ + eps) + weight_decay·w
        r = ‖w‖ / ‖u‖, or 1 if either is zero
        w ← w − lr·r·u

    Args:
        adapt: If false, there is no trust ratio r and no weight decay, which leaves plain Adam.
            It is usually set for a group that holds the biases and the normalization layers.

    Example:
        The weights have the norm 5, so they move by 0.5, however large the gradient is.

        >>> weight = torch.tensor([3.0, 4.0])
        >>> weight.grad = torch.tensor([1000.0, 0.0])
        >>> LAMB([weight], lr=0.1, weight_decay=0).step()
        >>> weight
        tensor([2.5000, 4.0000])
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        adapt: bool = True,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "adapt": adapt},
        )

    @torch.no_grad()
    def measure(self) -> Statistics:
        """Advance the moments, and return ‖w‖² and ‖u‖² for each tensor that adapts."""
        statistics = self.new_statistics(sums=2)
        self._updates = [(bucket, _advance(bucket)) for bucket in self.buckets(self._options_of)]
        for bucket, updates in self._updates:
            if bucket.options.adapt:  # the others keep norms of zero, and so a ratio of 1
                squares = torch.stack([squared_norms(bucket.params), squared_norms(updates)], 1)
                bucket.add_to(statistics.sums, squares)
        return statistics

    @torch.no_grad()
    def apply(self, totals: Statistics) -> None:
        norms = totals.sums.sqrt()
        ratios = torch.where((norms == 0).any(1), 1, norms[:, 0] / norms[:, 1])
        for bucket, updates in self._updates:
            add_scaled(bucket.params, updates, -bucket.options.lr * bucket.read(ratios))
        del self._updates

    def check_options(self, group: Group) -> None:
        require_number("lr", group["lr"])
        require_betas(group["betas"])
        require_number("eps", group["eps"], ends="()")
        require_number("weight_decay", group["weight_decay"])
        require_choice("adapt", group["adapt"], (True, False))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        reload_wide(self, state_dict, "exp_avg")
        reload_wide(self, state_dict, "exp_avg_sq")

    def _options_of(self, group: Group, param: Tensor) -> _Options:
        step = int(self.state[param].get("step", 0)) + 1
        beta1, beta2 = group["betas"]
        decay = group["weight_decay"] if group["adapt"] else 0.0
        return _Options(step, float(group["lr"]), beta1, beta2, group["eps"], decay, group["adapt"])


def _advance(bucket: Bucket[_Options]) -> list[Tensor]:
    """Count the step, blend the gradients into the moments, and return u for each tensor."""
    options = bucket.options
    for state in bucket.states:
        state["step"] = options.step
    dtype = wide(bucket.params[0].dtype)  # a gradient's square soon leaves float16's range
    grads = [grad.to(dtype) for grad in bucket.grads]
    means, squares = bucket.moments("exp_avg", dtype), bucket.moments("exp_avg_sq", dtype)
    torch._foreach_lerp_(means, grads, 1 - options.beta1)
    torch._foreach_mul_(squares, options.beta2)
    torch._foreach_addcmul_(squares, grads, grads, 1 - options.beta2)

    # m̂ / (√v̂ + eps) = m / (c₁/√c₂·√v + c₁·eps), which is built in a single temporary.
    c1, c2 = 1 - options.beta1**options.step, 1 - options.beta2**options.step
    updates = list(torch._foreach_sqrt(squares))
    torch._foreach_mul_(updates, c1 / math.sqrt(c2))
    torch._foreach_add_(updates, c1 * options.eps)
    torch._foreach_reciprocal_(updates)
    torch._foreach_mul_(updates, means)
    add_scaled(updates, bucket.params, options.weight_decay)
    return updates
