"""A contiguous slice of the flat weights, its optimizer state, and the one update rule."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparkopt.optim import NTASGD
from sparkopt.optim.layerwise import LayerwiseOptimizer, Statistics
from sparkopt.worker.finite import check_finite, peaks
from sparkopt.worker.optimizer_spec import group_options, set_group_options
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.state import UpdateState, on_device

T = TypeVar("T")
Gradients = dict[str, Tensor]
Reducing = Generator[Statistics, Statistics, T]
"""Work that yields one shard's statistics, and is resumed with their totals over all shards."""


class Shard:
    """One worker's part of the update. Without sharding, that part is everything."""

    def __init__(self, plan: Plan, rank: int, weights: Tensor, state: UpdateState) -> None:
        """`weights` is the worker's slice of the flat vector, which is updated in place."""
        self.plan, self.rank, self.weights = plan, rank, weights
        self.parts = list(plan.layout.parts(plan.cut[rank]))
        self.held = {part.name: part.of_shard(weights).requires_grad_() for part in self.parts}
        self.optimizer = plan.optimizer.build(self.held, state.options, weights)
        self.load_optimizer_state(state.optimizer)
        self._own_options = state.own_options or [{} for _ in state.options]
        self._scale = replace(state.loss_scale)
        self._views: tuple[Tensor, Gradients] | None = None

    @staticmethod
    def reductions(plan: Plan) -> int:
        """How many times `update` yields, apart from its `precondition`."""
        return plan.scales_loss + (plan.clip_norm is not None) + plan.optimizer.layerwise

    @property
    def loss_scale(self) -> float:
        return self._scale.value if self.plan.scales_loss else 1.0

    def state(self) -> UpdateState:
        states = {name: s for name, p in self.held.items() if (s := self.optimizer.state.get(p))}
        return UpdateState(group_options(self.optimizer), states, self._own_options, self._scale)

    def load_optimizer_state(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        self.optimizer.state.clear()
        groups = zip(self.optimizer.param_groups, self.plan.optimizer.groups, strict=True)
        for group, names in groups:
            for name in filter(states.__contains__, names):
                entries = on_device(self.weights.device, states[name], group)
                self.optimizer.state[self.held[name]] = entries

    def views(self, flat: Tensor) -> Gradients:
        """A vector as long as the shard, by parameter. A buffer that comes again is cut once."""
        if self._views is None or self._views[0].data_ptr() != flat.data_ptr():
            self._views = flat, {part.name: part.of_shard(flat) for part in self.parts}
        return self._views[1]

    def evaluation_weights(self) -> Tensor:
        """The weights that the optimizer wants evaluated in place of those that it trains."""
        optimizer: Any = self.optimizer
        if isinstance(optimizer, NTASGD):
            with optimizer.averaged():
                return self.weights.clone()
        trained = self.weights.clone()
        optimizer.eval()  # as schedule-free optimizers have it
        evaluated = self.weights.clone()
        optimizer.train()
        self.weights.copy_(trained)  # which rounding would not quite bring back
        return evaluated

    def update(
        self,
        gradients: Gradients,
        step: Step,
        precondition: Callable[[Gradients], Reducing[None]] | None = None,
    ) -> Reducing[None]:
        """Unscale, clip, precondition and step. Every shard yields at the same places."""
        plan = self.plan
        set_group_options(self.optimizer, step.options)
        set_group_options(self.optimizer, self._own_options)
        if plan.scales_loss:
            gradients = yield from self._unscaled(gradients, step)
        if plan.clip_value is not None:
            for gradient in gradients.values():
                gradient.clamp_(-plan.clip_value, plan.clip_value)
        if plan.clip_norm is not None:
            squares = [torch.linalg.vector_norm(g) ** 2 for g in gradients.values()]
            norm = (yield from self.total(squares)).sqrt()
            scale(list(gradients.values()), (plan.clip_norm / (norm + 1e-6)).clamp(max=1.0))
        if precondition is not None:
            yield from precondition(gradients)
        yield from self._step(gradients)
        if not plan.optimizer.sliceable:
            self._own_options = [
                {key: value for key, value in now.items() if not _same(value, given.get(key))}
                for now, given in zip(group_options(self.optimizer), step.options, strict=True)
            ]

    def total(self, terms: list[Tensor]) -> Reducing[Tensor]:
        """The sum of these scalars over all shards."""
        sums = self.weights.new_zeros(1, 1, dtype=self.plan.layout.exchange_dtype)
        if terms:
            sums += torch.stack(terms).sum()
        return (yield Statistics(sums, sums[:, :0])).sums[0, 0]

    def _step(self, gradients: Gradients) -> Reducing[None]:
        optimizer = self.optimizer
        for name, gradient in gradients.items():
            self.held[name].grad = gradient.to(self.weights.dtype).contiguous()
        if isinstance(optimizer, LayerwiseOptimizer):
            with torch.no_grad():
                statistics = optimizer.measure()
            totals = yield statistics
            with torch.no_grad():
                optimizer.apply(totals)
        elif self.held:
            with torch.no_grad():
                optimizer.step()
        for name in gradients:
            self.held[name].grad = None

    def _unscaled(self, gradients: Gradients, step: Step) -> Reducing[Gradients]:
        """The gradients without the loss scale, or none if any shard's overflowed."""
        flags = [(~peak.isfinite()).float() for peak in peaks(gradients).values()]
        overflowed = bool((yield from self.total(flags)))
        if overflowed and self._scale.value < 2.0**-16:  # no scale will mend these
            check_finite(step.number, 0.0, peaks(gradients))
        scale(list(gradients.values()), 1 / self._scale.value)
        self._scale.update(overflowed)
        return {} if overflowed else gradients


def scale(tensors: list[Tensor], factor: Tensor | float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def _same(first: Any, second: Any) -> bool:
    return first is second or (not isinstance(first, Tensor) and first == second)
