"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, arXiv:1708.03888), as in BigDL."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sparkopt.optim.checks import require_number
from sparkopt.optim.kernels import momentum_update, squared_norms
from sparkopt.optim.layerwise import Group, LayerwiseOptimizer, Statistics


class _Options(NamedTuple):
    rate: float
    momentum: float
    weight_decay: float
    zero_weight_scale: float


class LARS(LayerwiseOptimizer):
    """SGD with momentum in which every layer moves in proportion to its own norm.

        s = (‖g‖ + weight_decay·‖w‖) / ‖w‖
        u ← momentum·u + (trust·lr / s)·(g + weight_decay·w)
        w ← w − u

    The rate is inside the velocity, unlike in `torch.optim.SGD`.

    Args:
        trust: The fraction of its norm that a layer moves at `lr` 1, in (0, 1].
        shared_norm: Treat each parameter group as one layer, not each tensor.
        zero_weight_scale: s for a layer that is all zeros. BigDL's 1e4 all but freezes it.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        *,
        trust: float = 1.0,
        momentum: float = 0.5,
        weight_decay: float = 5e-4,
        shared_norm: bool = False,
        zero_weight_scale: float = 1.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "trust": trust,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "shared_norm": shared_norm,
            "zero_weight_scale": zero_weight_scale,
        }
        super().__init__(params, defaults)

    @classmethod
    def for_module(cls, model: nn.Module, lr: float = 1e-3, **options: Any) -> Self:
        """One group per module that directly owns parameters, which share a norm as in BigDL.

        A group's "name" is its module's. A tied parameter goes to its first owner.
        """
        if not isinstance(model, nn.Module):
            raise ValueError(f"for_module takes the model itself, not a {type(model).__name__}")
        owned: dict[str, list[Tensor]] = {}
        for name, param in model.named_parameters():
            owned.setdefault(name.rpartition(".")[0], []).append(param)
        groups = [{"params": params, "name": name} for name, params in owned.items()]
        return cls(groups, lr, **{"shared_norm": True, **options})

    @torch.no_grad()
    def measure(self) -> Statistics:
        """Two sums for each layer: ‖g‖² and ‖w‖²."""
        statistics = self.new_statistics(sums=2)
        for bucket in self.buckets(self._options_of):
            squares = torch.stack([squared_norms(bucket.grads), squared_norms(bucket.params)], 1)
            bucket.add_to(statistics.sums, squares)
        return statistics

    @torch.no_grad()
    def apply(self, totals: Statistics) -> None:
        norms = totals.sums.sqrt()
        for bucket in self.buckets(self._options_of):
            options = bucket.options
            grad_norm, weight_norm = bucket.read(norms).unbind(1)
            scale = (grad_norm + options.weight_decay * weight_norm) / weight_norm
            scale = scale.nan_to_num(nan=1.0, posinf=options.zero_weight_scale)
            rate = options.rate / scale.masked_fill(scale == 0, 1e-4)
            momentum_update(
                bucket.params,
                bucket.grads,
                bucket.moments("momentum_buffer"),
                momentum=options.momentum,
                grad_scale=rate,
                weight_scale=rate * options.weight_decay if options.weight_decay else 0.0,
            )

    def check_options(self, group: Group) -> None:
        for name in ("lr", "momentum", "weight_decay"):
            require_number(name, group[name])
        require_number("trust", group["trust"], 0, 1, "(]")
        require_number("zero_weight_scale", group["zero_weight_scale"], ends="()")

    def _options_of(self, group: Group, param: Tensor) -> _Options:
        rate = group["trust"] * float(group["lr"])
        return _Options(rate, group["momentum"], group["weight_decay"], group["zero_weight_scale"])
