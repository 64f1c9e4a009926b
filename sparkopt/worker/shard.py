"""A contiguous span of the flat weights, its optimizer state, and the one update rule."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from sparkopt.errors import NonFiniteError
from sparkopt.optim import NTASGD
from sparkopt.optim.kfac import Curvature, kl_scale
from sparkopt.optim.layerwise import LayerwiseOptimizer, Statistics
from sparkopt.worker.blueprint import GroupOptions, group_options, set_group_options
from sparkopt.worker.plan import TALLY_KEY, Plan, Step
from sparkopt.worker.summary import Summary

# Turns one shard's statistics into the totals over all shards. The engine's part of an update.
Reduce = Callable[[Statistics], Statistics]
Keyed = dict[tuple[Any, ...], Tensor]


def alone(statistics: Statistics) -> Statistics:
    """The reduction of a shard that holds everything."""
    return statistics


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16, with the constants of torch's GradScaler."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value /= 2
        elif self.good_steps % 2000 == 0:
            self.value *= 2


class Shard:
    def __init__(self, plan: Plan, worker: int, weights: Tensor, state: Mapping[str, Any]) -> None:
        """`weights` is the worker's span, updated in place; `state` is as `state()` gives it."""
        self.plan, self.worker, self.weights = plan, worker, weights
        self.pieces = list(plan.layout.pieces(plan.spans[worker]))
        self.held = {piece.name: piece.of_shard(weights).requires_grad_() for piece in self.pieces}
        self.optimizer = plan.blueprint.build(self.held, state["options"], weights)
        self.load_optimizer_state(state.get("optimizer", {}))
        # Entries that the optimizer itself writes into its groups, such as a step count.
        self._own_options: GroupOptions = state.get("own_options") or [{} for _ in state["options"]]
        self._scale = LossScale(**state.get("loss_scale", {}))
        self._cut: tuple[Tensor | None, dict[str, Tensor]] = None, {}
        self.curvature = Curvature(plan.layers)
        self.curvature.factors = on_device(weights.device, state.get("factors", {}))
        self.curvature.decompositions = on_device(weights.device, state.get("decompositions", {}))

    @property
    def loss_scale(self) -> float:
        return self._scale.value if self.plan.scales_loss else 1.0

    def state(self) -> dict[str, Any]:
        held = self.held.items()
        return {
            "options": group_options(self.optimizer),
            "own_options": self._own_options,
            "optimizer": {name: s for name, p in held if (s := self.optimizer.state.get(p))},
            "loss_scale": asdict(self._scale),
            "factors": self.curvature.factors,
            "decompositions": self.curvature.decompositions,
        }

    def load_optimizer_state(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        self.optimizer.state.clear()
        for group, names in zip(
            self.optimizer.param_groups, self.plan.blueprint.groups, strict=True
        ):
            for name in filter(states.__contains__, names):
                self.optimizer.state[self.held[name]] = on_device(
                    self.weights.device, states[name], group
                )

    def averaged_weights(self) -> Tensor:
        """The running average of this shard's weights."""
        assert isinstance(self.optimizer, NTASGD)
        with self.optimizer.averaged():
            return self.weights.clone()

    def fold_factors(self, totals: Keyed, step: Step) -> Keyed:
        """Update the factors that this worker owns; give any fresh decompositions of them."""
        options = step.curvature
        assert options is not None
        # The workers took δ of a mean over rows, which the loss's own count now replaces.
        count = float(totals.pop(TALLY_KEY))
        if options.updates_factors and count > 0:
            self.curvature.fold(totals, options, (step.rows / count) ** 2)
        if not options.decomposes:
            return {}
        owned = [key for key, owner in self.plan.factor_owners.items() if owner == self.worker]
        if options.skips("CommunicateInverse"):
            self.curvature.decompositions |= self.curvature.decompose(owned, options)
            return {}
        return self.curvature.decompose(owned, options)

    def synchronous_update(
        self, gradient: Tensor, summary: Summary, step: Step, reduce: Reduce
    ) -> None:
        """Step from this span of the workers' summed messages."""
        if summary.count not in (0, step.rows):
            gradient *= step.rows / summary.count
        if gradient is not self._cut[0]:  # a resident worker passes the same buffer at each step
            self._cut = gradient, {piece.name: piece.of_shard(gradient) for piece in self.pieces}
        used = (piece for piece in self.pieces if summary.used[piece.position] and summary.count)
        gradients = {piece.name: self._cut[1][piece.name] for piece in used}
        suspect = not self.plan.scales_loss and not math.isfinite(gradient.sum())
        if suspect or not math.isfinite(summary.loss):
            check_finite(step.number, summary.loss, peaks(gradients))
        self.update(gradients, step, reduce)

    @torch.no_grad()
    def update(self, gradients: dict[str, Tensor], step: Step, reduce: Reduce) -> None:
        """Unscale, clip, precondition and step. Calls `reduce` exactly `plan.reductions` times."""
        plan, optimizer = self.plan, self.optimizer
        set_group_options(optimizer, step.options)
        set_group_options(optimizer, self._own_options)
        if plan.scales_loss:
            gradients = self._unscaled(gradients, step, reduce)
        if plan.clip_value is not None:
            for gradient in gradients.values():
                gradient.clamp_(-plan.clip_value, plan.clip_value)
        if plan.clip_norm is not None:
            squares = [torch.linalg.vector_norm(g) ** 2 for g in gradients.values()]
            norm = self._total(squares, reduce).sqrt()
            _scale(list(gradients.values()), (plan.clip_norm / (norm + 1e-6)).clamp(max=1.0))
        if plan.layers:
            self._precondition(gradients, step, reduce)
        for name, gradient in gradients.items():
            self.held[name].grad = gradient.to(self.weights.dtype).contiguous()
        if isinstance(optimizer, LayerwiseOptimizer):
            optimizer.apply(reduce(optimizer.measure()))
        elif self.held:
            optimizer.step()
        for name in gradients:
            self.held[name].grad = None
        if not plan.blueprint.sliceable:
            self._own_options = [
                {key: value for key, value in now.items() if not _same(value, given.get(key))}
                for now, given in zip(group_options(optimizer), step.options, strict=True)
            ]

    def _unscaled(
        self, gradients: dict[str, Tensor], step: Step, reduce: Reduce
    ) -> dict[str, Tensor]:
        """The gradients without the loss scale, or none if any shard's overflowed."""
        flags = [(~peak.isfinite()).float() for peak in peaks(gradients).values()]
        overflowed = bool(self._total(flags, reduce))
        if overflowed and self._scale.value < 2.0**-16:  # no scale will mend these
            check_finite(step.number, 0.0, peaks(gradients))
        _scale(list(gradients.values()), 1 / self._scale.value)
        self._scale.update(overflowed)
        return {} if overflowed else gradients

    def _precondition(self, gradients: dict[str, Tensor], step: Step, reduce: Reduce) -> None:
        assert step.curvature is not None
        products = self.curvature.precondition(self.held, gradients, step.curvature)
        groups = zip(self.plan.blueprint.groups, step.options, strict=True)
        rates = {name: options["lr"] for names, options in groups for name in names}
        layers = [layer for layer in self.plan.layers if layer.name in products]
        terms = [products[layer.name] * rates[layer.weight] ** 2 for layer in layers]
        names = [name for layer in layers for name in (layer.weight, layer.bias)]
        scaled = [gradients[name] for name in names if name is not None and name in gradients]
        _scale(scaled, kl_scale(self._total(terms, reduce), step.curvature))

    def _total(self, terms: list[Tensor], reduce: Reduce) -> Tensor:
        """The sum of these scalars over all shards."""
        sums = self.weights.new_zeros(1, 1, dtype=self.plan.layout.exchange_dtype)
        if terms:
            sums += torch.stack(terms).sum()
        return reduce(Statistics(sums, sums[:, :0])).sums[0, 0]


def peaks(gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: gradient.abs().max() for name, gradient in gradients.items()}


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


def _scale(tensors: list[Tensor], factor: Tensor | float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def _same(first: Any, second: Any) -> bool:
    return first is second or (not isinstance(first, Tensor) and first == second)


def on_device(
    device: torch.device, entries: Mapping[Any, Any], group: Mapping[str, Any] | None = None
) -> dict[Any, Any]:
    """State moved beside its parameters. torch keeps step counts on the host, unless fused."""
    fused = group is not None and (group.get("fused") or group.get("capturable"))
    return {
        key: value.to(device) if isinstance(value, Tensor) and (fused or key != "step") else value
        for key, value in entries.items()
    }
