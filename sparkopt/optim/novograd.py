"""NovoGrad (Ginsburg et al., arXiv:1905.11286), with the arguments of apex's FusedNovoGrad."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkopt.optim.checks import require_betas, require_choice, require_number
from sparkopt.optim.kernels import largest_magnitudes, momentum_update, squared_norms
from sparkopt.optim.layerwise import Bucket, Group, LayerwiseOptimizer, Statistics
from sparkopt.optim.precision import reload_wide, wide, wide_copy


class _Options(NamedTuple):
    step: int
    beta1: float
    beta2: float
    lr: float
    eps: float
    weight_decay: float
    bias_correction: bool
    reg_inside_moment: bool
    grad_averaging: bool
    norm_type: int
    init_zero: bool


class NovoGrad(LayerwiseOptimizer):
    """Momentum on gradients divided by d, a running norm of each tensor's gradient.

        reg_inside_moment on:   m ← β₁·m + β₃·(g/d + weight_decay·w);  w ← w − lr·m/c₁
        reg_inside_moment off:  m ← β₁·m + β₃·g;  w ← w − lr·(m/(c₁·d) + weight_decay·w)

    The first rule is the paper's. For apex's defaults, pass `reg_inside_moment=False` and
    `betas=(0.9, 0.999)`.

    Args:
        bias_correction: Use c₁ = 1 − β₁ᵗ, and divide the running norm by sqrt(1 − β₂ᵗ).
        amsgrad: It must be false, as in apex.
        reg_inside_moment: Which of the two rules above applies.
        grad_averaging: β₃ is 1 − β₁ rather than 1.
        norm_type: 2 for the Euclidean norm, 0 for the largest magnitude.
        init_zero: Start the running norm at zero rather than at the first gradient's.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.

    Example:
        Two gradients that differ a hundredfold give the same step.

        >>> steep, flat = torch.zeros(2), torch.zeros(2)
        >>> steep.grad, flat.grad = torch.tensor([30.0, 40.0]), torch.tensor([0.3, 0.4])
        >>> NovoGrad([steep, flat], lr=1, bias_correction=False, grad_averaging=False).step()
        >>> steep, flat
        (tensor([-0.6000, -0.8000]), tensor([-0.6000, -0.8000]))
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.9),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = True,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "reg_inside_moment": reg_inside_moment,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
            "set_grad_none": set_grad_none,
        }
        self.check_options({**defaults, "amsgrad": amsgrad})
        super().__init__(params, defaults)

    @torch.no_grad()
    def measure(self) -> Statistics:
        """Return for each tensor the sum ‖g‖² or the maximum |g|, as its `norm_type` asks."""
        statistics = self.new_statistics(sums=1, maxima=1)
        for bucket in self.buckets(self._options_of):
            if bucket.options.norm_type == 2:
                bucket.add_to(statistics.sums, squared_norms(bucket.grads)[:, None])
            else:
                bucket.add_to(statistics.maxima, largest_magnitudes(bucket.grads)[:, None])
        return statistics

    @torch.no_grad()
    def apply(self, totals: Statistics) -> None:
        for bucket in self.buckets(self._options_of):
            options = bucket.options
            norm = self._advance_norms(bucket, totals)
            lr = options.lr
            if options.bias_correction:
                lr /= 1 - options.beta1**options.step
                norm = norm / math.sqrt(1 - options.beta2**options.step)
            divisor = norm + options.eps
            inverse = divisor.reciprocal().masked_fill_(divisor == 0, 0)  # possible when eps is 0
            beta3 = 1 - options.beta1 if options.grad_averaging else 1.0

            moments = bucket.moments("exp_avg")
            update = partial(
                momentum_update, bucket.params, bucket.grads, moments, momentum=options.beta1
            )
            if options.reg_inside_moment:
                decay = beta3 * options.weight_decay
                update(grad_scale=beta3 * inverse, weight_scale=decay, step_scale=-lr)
            else:
                shrink = 1 - options.lr * options.weight_decay
                update(grad_scale=beta3, shrink=shrink, step_scale=-lr * inverse)

    def check_options(self, group: Group) -> None:
        if group.get("amsgrad"):
            raise ValueError("NovoGrad has no AMSGrad variant: leave amsgrad off")
        for name in ("lr", "eps", "weight_decay"):
            require_number(name, group[name])
        require_betas(group["betas"])
        require_choice("norm_type", group["norm_type"], (2, 0))

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if set_to_none is None:
            set_to_none = self.param_groups[0]["set_grad_none"]
        super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        reload_wide(self, state_dict, "grad_norm")

    def _advance_norms(self, bucket: Bucket[_Options], totals: Statistics) -> Tensor:
        """Count the step, blend this step's norms into the running ones, and return those."""
        options = bucket.options
        euclidean = options.norm_type == 2
        current = bucket.read(totals.sums if euclidean else totals.maxima)[:, 0]
        current = current.to(wide(bucket.params[0].dtype))
        states = bucket.states
        if options.step == 1:
            blend = current * (1 - options.beta2) if options.init_zero else current
        else:
            previous = torch.stack([state["grad_norm"] for state in states]).to(current)
            # Weighted by 1 − β₂, which float32 holds far better than a β₂ close to 1.
            blend = (previous.square() if euclidean else previous).lerp(current, 1 - options.beta2)
        norms = blend.sqrt() if euclidean else blend

        if options.step == 1:
            for param, state, norm in zip(bucket.params, states, norms, strict=True):
                state["grad_norm"] = wide_copy(norm, like=param)
        else:
            torch._foreach_copy_([state["grad_norm"] for state in states], norms.unbind())
        for state in states:
            state["step"] = options.step
        return norms

    def _options_of(self, group: Group, param: Tensor) -> _Options:
        step = int(self.state[param].get("step", 0)) + 1
        beta1, beta2 = group["betas"]
        rest = (group[name] for name in _Options._fields[4:])
        return _Options(step, beta1, beta2, float(group["lr"]), *rest)
