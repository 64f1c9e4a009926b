"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, arXiv:1708.03888), as in BigDL."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sparkopt.optim.checks import require_choice, require_number
from sparkopt.optim.kernels import momentum_update, squared_norms
from sparkopt.optim.layerwise import Group, LayerwiseOptimizer, Statistics


class _Options(NamedTuple):
    rate: float
    momentum: float
    weight_decay: float
    zero_weight_scale: float
    adapt: bool


class LARS(LayerwiseOptimizer):
    """SGD with momentum in which every layer moves in proportion to its own norm.

        s = (‖g‖ + weight_decay·‖w‖) / ‖w‖
        u ← momentum·u + (trust·lr / s)·(g + weight_decay·w)
        w ← w − u

    The rate is inside the velocity, unlike in `torch.optim.SGD`. A parameter group with the option
    `adapt=False` has neither the ratio nor decay: u ← momentum·u + lr·g.

    Args:
        trust: The fraction of its norm that a layer moves at `lr` 1, in (0, 1].
        shared_norm: Treat each parameter group as one layer, not each tensor.
        zero_weight_scale: The s of a layer that is all zeros. BigDL's 1e4 nearly freezes it.

    Example:
        At the rate 0.1 a layer moves by a tenth of its norm, however large its gradient is.

        >>> weight = torch.tensor([3.0, 4.0])
        >>> weight.grad = torch.tensor([600.0, 800.0])
        >>> LARS([weight], lr=0.1, weight_decay=0).step()
        >>> weight
        tensor([2.7000, 3.6000])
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
    def for_module(
        cls,
        model: nn.Module,
        lr: float = 1e-3,
        *,
        exclude_bias_and_norm: bool = False,
        **options: Any,
    ) -> Self:
        """Make LARS with one layer for each module, so that a weight and its bias share a norm.

        This is BigDL's grouping. Each group carries the name of its module, and a tied parameter
        goes to the first module that owns it. With `exclude_bias_and_norm`, the parameters of fewer
        than two dimensions form a last group with `adapt=False`.

        Example:
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
            >>> optimizer = LARS.for_module(model, lr=0.02)
            >>> [(group["name"], len(group["params"])) for group in optimizer.param_groups]
            [('0', 2), ('2', 2)]
        """
        if not isinstance(model, nn.Module):
            raise ValueError(f"for_module takes the model itself, not a {type(model).__name__}")
        owned: dict[str, list[Tensor]] = {}
        excluded: list[Tensor] = []
        for name, param in model.named_parameters():
            if exclude_bias_and_norm and param.dim() < 2:
                excluded.append(param)
            else:
                owned.setdefault(name.rpartition(".")[0], []).append(param)
        groups: list[Group] = [{"params": params, "name": name} for name, params in owned.items()]
        if excluded:
            groups.append({"params": excluded, "name": "biases and norms", "adapt": False})
        return cls(groups, lr, **{"shared_norm": True, **options})

    @torch.no_grad()
    def measure(self) -> Statistics:
        """Return two sums for each layer: ‖g‖² and ‖w‖²."""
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
            scale = scale.masked_fill(scale == 0, 1e-4) if options.adapt else torch.ones_like(scale)
            rate = options.rate / scale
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
        require_choice("adapt", group.get("adapt", True), (True, False))

    def _options_of(self, group: Group, param: Tensor) -> _Options:
        rate, momentum = float(group["lr"]), group["momentum"]
        if not group.get("adapt", True):
            return _Options(rate, momentum, 0.0, 1.0, adapt=False)
        decay, scale = group["weight_decay"], group["zero_weight_scale"]
        return _Options(group["trust"] * rate, momentum, decay, scale, adapt=True)
