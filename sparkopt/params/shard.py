"""One worker's part of the flat weights, its optimizer state, and the one update rule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparkopt.comm.collectives import AllGather, AllReduce, AllReduces, Scattered, ShardResults
from sparkopt.comm.compression import Encoded, add_term
from sparkopt.compat.torch_internals import skip_capture_checks
from sparkopt.optim.kernels import CPU_HAS_FUSED_STEPS, largest_magnitudes
from sparkopt.optim.layerwise import Statistics
from sparkopt.optim.precision import wide
from sparkopt.optim.several import members_of
from sparkopt.params import sparse
from sparkopt.params.gradients import Gradients, check_finite, peaks, scale, values_of
from sparkopt.params.optimizer_spec import (
    MemberSpec,
    group_options,
    load_attributes,
    to_evaluation_weights,
    to_training_weights,
)
from sparkopt.params.plan import Plan, Segments, Step
from sparkopt.params.state import UpdateState, on_device

Precondition = Callable[[Any, Gradients], AllReduces[None]]
"""Changes a shard's gradients in place, after clipping and before the optimizer's step."""

_ONLY_ON_GPUS = ("capturable",) if CPU_HAS_FUSED_STEPS else ("capturable", "fused")
_LONGEST_OPERAND = 1 << 30  # before torch 2.8, CUDA's foreach kernels count in 32 bits


class Shard:
    """The user's optimizer, built again over slices. Without sharding, they are everything.

    Attributes:
        parameters: The slices, by the name of the parameter that each is a part of.
        grad_norm: Of the latest update before clipping, if the plan clips by norm.
    """

    def __init__(self, plan: Plan, rank: int, segments: Segments, state: UpdateState) -> None:
        """`segments` are updated in place."""
        self.plan, self.rank, self._segments = plan, rank, segments
        self._dense, self.device = segments[: len(plan.cuts)], segments[0].device
        views, narrow = plan.layout.views_of(plan.slices(rank), segments), plan.layout.narrow
        # The optimizer steps a narrow parameter in its own dtype, so it gets a copy.
        self.parameters = {n: view.to(narrow.get(n)).requires_grad_() for n, view in views.items()}
        self._widened = {name: view for name, view in views.items() if name in narrow}
        self.optimizer = plan.optimizer.build(
            self.parameters, state.options, lambda n: segments[0].new_empty(0, dtype=narrow.get(n))
        )
        members = zip(plan.optimizer.members, members_of(self.optimizer), strict=True)
        self._members: list[tuple[MemberSpec, Any]] = list(members)
        load_attributes(self.optimizer, state.attributes)
        for _, member in self._members if self.device.type == "cpu" else ():
            skip_capture_checks(member)
        groups = zip(self.optimizer.param_groups, plan.optimizer.groups, strict=True)
        self._groups = {name: group for group, names in groups for name in names}
        self.load_optimizer_state(state.optimizer)
        self._written_options = state.own_options or [{} for _ in state.options]
        self._scale = replace(state.loss_scale)
        self._gradient_views: tuple[list[int], Gradients] = [], {}
        self._moved_rows: dict[str, Tensor | slice] = {}
        self._rounded_updates: list[Encoded] | None = None
        self.grad_norm: Tensor | None = None

    @property
    def loss_scale(self) -> float:
        return self._scale.value if self.plan.scales_loss else 1.0

    def state(self) -> UpdateState:
        entries = self.optimizer.state
        states = {name: state for name, p in self.parameters.items() if (state := entries.get(p))}
        options = group_options(self.optimizer)
        stepped = self._members if self.parameters else ()
        attributes = [spec.attributes_of(member) for spec, member in stepped]
        return UpdateState(
            options, states, self._written_options, self._scale, attributes=attributes
        )

    def load_optimizer_state(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        entries = self.optimizer.state
        entries.clear()
        for name, parameter in self.parameters.items():
            if name in states:
                entries[parameter] = on_device(self.device, states[name], self._groups[name])

    def receive(self, results: ShardResults) -> tuple[Gradients, list[Tensor], Scattered]:
        """The sums of what `ParameterStore.reduce_scatter` sent to this shard.

        It gives the gradients, the same memory as a few long vectors, and the sums with their tail.
        """
        sums = results.reduce_scatter()
        gradients = self.by_parameter(sums.slices)
        vectors = [piece for vector in sums.slices for piece in vector.split(_LONGEST_OPERAND)]
        if not self.plan.layout.tables:
            return gradients, vectors, sums
        tables = sparse.receive_rows(results, self.plan, self.rank, like=self._dense[0])
        held = {name: rows for name, rows in tables.items() if name in self.parameters}
        return gradients | held, [*vectors, *values_of(tables).values()], sums

    def by_parameter(self, dense: Sequence[Tensor]) -> Gradients:
        """Views of one vector for each bucket. They are kept, since the same buffer comes again."""
        addresses = [vector.data_ptr() for vector in dense]
        if self._gradient_views[0] != addresses:
            slices = self.plan.dense_slices(self.rank)
            self._gradient_views = addresses, self.plan.layout.views_of(slices, dense)
        return self._gradient_views[1]

    def update(
        self,
        gradients: Gradients,
        step: Step,
        overflowed: bool = False,
        precondition: Precondition | None = None,
    ) -> AllReduces[None]:
        """Unscale, clip, precondition and step. Every shard yields at the same places."""
        plan, groups = self.plan, self.optimizer.param_groups
        for group, given, written in zip(groups, step.options, self._written_options, strict=True):
            group.update(given | written)
        if plan.scales_loss:
            self._unscale(gradients, step, overflowed)
        if overflowed:
            gradients = {}
        if plan.clip_value is not None:
            for values in values_of(gradients).values():
                values.clamp_(-plan.clip_value, plan.clip_value)
        if plan.clip_norm is not None:
            clipped = list(values_of(gradients).values())
            norm = (yield from self.total(_squared_norm(clipped))).sqrt()
            scale(clipped, (plan.clip_norm / (norm + 1e-6)).clamp(max=1.0))
            self.grad_norm = norm + torch.inf if overflowed else norm
        if precondition is not None:
            yield from precondition(self, gradients)
        before = [vector.clone() for vector in self._dense] if plan.rounds_updates else None
        yield from self._step(gradients)
        if before is not None:
            self._rounded_updates = list(map(self._round_update, self._dense, before))
        if not plan.optimizer.sliceable:
            self._written_options = [
                {key: value for key, value in now.items() if not _same(value, scheduled.get(key))}
                for now, scheduled in zip(group_options(self.optimizer), step.options, strict=True)
            ]

    def overflows(self, gradients: Iterable[Tensor]) -> AllReduces[Tensor]:
        """Under a loss scale this precedes `update`. It is zero if all shards' are finite."""
        filled = [gradient for gradient in gradients if gradient.numel()]
        flags = [(~largest_magnitudes(filled).isfinite()).sum()] if filled else []
        return (yield from self.total(flags))

    def total(self, terms: list[Tensor]) -> AllReduces[Tensor]:
        """The sum of these scalars over all shards."""
        sums = self._dense[0].new_zeros(1, 1, dtype=self.plan.layout.exchange_dtype)
        if terms:
            sums += torch.stack(terms).sum()
        return (yield AllReduce(sums, sums[:, :0])).sums[0, 0]

    def all_gather(self, common: Any, whole: bool) -> AllGather:
        """What to yield after `update`. A codec may shorten it, unless `whole` is asked for."""
        moved = self._moved_rows if self.plan.cuts_tables else {}
        rows = [*sparse.select_rows(self.plan, self.rank, self._segments, moved)] if moved else []
        updates, self._rounded_updates = self._rounded_updates, None
        return AllGather(self._dense, rows, common, None if whole else updates)

    @torch.no_grad()
    def evaluation_weights(self) -> Segments:
        """The weights that the optimizer wants evaluated in place of those that it trains."""
        trained = [segment.clone() for segment in self._segments]
        self._narrow()
        to_evaluation_weights(self.optimizer)
        self._widen()
        evaluated = tuple(segment.clone() for segment in self._segments)
        to_training_weights(self.optimizer)
        for segment, values in zip(self._segments, trained, strict=True):
            segment.copy_(values)  # which rounding would not quite bring back
        return evaluated

    def all_gather_evaluation_weights(self) -> AllGather:
        segments = self.evaluation_weights()
        every_row = dict.fromkeys(self.plan.layout.tables, slice(None))
        rows = sparse.select_rows(self.plan, self.rank, segments, every_row)
        return AllGather(segments[: len(self._dense)], list(rows))

    def _step(self, gradients: Gradients) -> AllReduces[None]:
        self._moved_rows = {}
        for name, gradient in gradients.items():
            parameter = self.parameters[name]
            if not gradient.is_sparse:
                # Before torch 2.5 CUDA's fused kernels compare the strides of unit dimensions too.
                if gradient.stride() != parameter.stride():
                    gradient = gradient.contiguous().view(-1).view(parameter.shape)
            elif sparse.steps_by_row(self._groups[name]):
                self._moved_rows[name] = gradient.indices()[0]
            else:
                gradient, self._moved_rows[name] = gradient.to_dense(), slice(None)
            parameter.grad = gradient.to(parameter.dtype)
        self._narrow()
        for spec, optimizer in self._members:
            if spec.layerwise:
                with torch.no_grad():
                    statistics = optimizer.measure()
                totals = yield AllReduce(*statistics)
                with torch.no_grad():
                    optimizer.apply(Statistics(*totals))
            elif self.parameters:
                self._plain_step(optimizer)
        self._widen()
        for name in gradients:
            self.parameters[name].grad = None

    @torch.no_grad()
    def _plain_step(self, optimizer: Optimizer) -> None:
        """A shard may be on the CPU although the user's optimizer was made for a GPU."""
        lacking = _ONLY_ON_GPUS if self.device.type == "cpu" else ()
        asked = [(group, k) for group in optimizer.param_groups for k in lacking if group.get(k)]
        for group, key in asked:
            group[key] = False
        optimizer.step()
        for group, key in asked:
            group[key] = True

    def _narrow(self) -> None:
        for name, view in self._widened.items():
            self.parameters[name].detach().copy_(view)

    def _widen(self) -> None:
        for name, view in self._widened.items():
            view.copy_(self.parameters[name].detach())

    def _unscale(self, gradients: Gradients, step: Step, overflowed: bool) -> None:
        if overflowed and self._scale.value < 2.0**-16:  # no scale will mend these
            check_finite(step.number, 0.0, peaks(gradients))
        scale(list(values_of(gradients).values()), 1 / self._scale.value)
        self._scale.update(overflowed)

    def _round_update(self, weights: Tensor, before: Tensor) -> Encoded:
        """Leave the shard with what the others will decode. Rounded weights would lose updates."""
        assert self.plan.codec is not None
        update = Encoded.of(self.plan.codec, weights.sub_(before))
        add_term(weights.copy_(before), update)
        return update


def _squared_norm(tensors: list[Tensor]) -> list[Tensor]:
    """As one term, or none. Before torch 2.6 an empty tensor misleads CUDA's kernel."""
    if not (filled := [tensor for tensor in tensors if tensor.numel()]):
        return []
    norms = torch.stack(torch._foreach_norm(filled))
    return [norms.to(wide(norms.dtype)).square().sum()]


def _same(first: Any, second: Any) -> bool:
    return first is second or (not isinstance(first, Tensor) and first == second)
