"""The model that all workers agree on between two rounds, and how their changes to it merge."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from sparkopt.comm.collectives import DriverResults
from sparkopt.compat.torch_internals import unflatten
from sparkopt.devices.transfers import copy_each, upload
from sparkopt.errors import WorkerError
from sparkopt.model.named_state import COUNTER, detached, is_extra_state, path_and_key, same
from sparkopt.model.totals import UNSHARED, SideEffects, Totals
from sparkopt.params.layout import Layout
from sparkopt.params.plan import WHOLE, Plan, Trimming
from sparkopt.params.state import ATTRIBUTE, State

_LARGEST_DRIFTING = 1e6  # beside a larger value, such as a sentinel, a change is lost to rounding


@dataclass
class GlobalModel:
    """The rdd engine's shards each hold a `part`, or else its driver. Barrier workers hold copies.

    Beside the trained weights it has all that the forward pass changes. Ordinary floating `buffers`
    move by the workers' mean drift, which is summed with their gradients. The `extras`, such as
    integers, sentinels, extra state and plain attributes, are sent whole by a worker that changed
    them.
    """

    weights: Tensor  # the flat vector, which is empty on the driver if it stays with the workers
    buffers: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    loss_scale: float = 1.0
    ema: Tensor | None = None  # of the flat vector
    just_changed: frozenset[str] = frozenset()  # the extras that the last round changed
    caches: frozenset[str] = frozenset()  # plain attributes that each worker keeps for itself
    trimming: Trimming | None = None  # once a round of this attempt has checked

    @classmethod
    def of(cls, state: State, layout: Layout) -> Self:
        has_weights = layout.shapes.keys() <= state.tensors.keys()
        model = cls(layout.flatten(state.tensors) if has_weights else torch.empty(0, device="cpu"))
        if state.ema:
            model.ema = layout.flatten(state.ema).to(layout.exchange_dtype)
        for name, value in state.tensors.items():
            if name not in layout.shapes:
                model._put(name, detached(value))
        return model

    def tensors(self, layout: Layout) -> dict[str, Any]:
        """A copy of the trained parameters and of the rest of the state, by name."""
        views = layout.views(self.weights) if len(self.weights) else {}
        narrow = {name: views[name].to(dtype) for name, dtype in layout.narrow.items()}
        return detached(views | narrow | self.buffers | self.extras)

    def state(self, layout: Layout) -> State:
        """A copy by name, for the algorithm to add its own state to."""
        ema = {} if self.ema is None else detached(layout.views(self.ema))
        return State(self.tensors(layout), ema=ema)

    def for_replicas(self) -> Self:
        """The part that a replica's phase reads, for an engine that has to send it."""
        return replace(self, ema=None)

    def beside(self, weights: Tensor) -> Self:
        """A copy on the device of a replica's `weights`, whose memory it may share."""
        buffers = {name: _placed(buffer, weights) for name, buffer in self.buffers.items()}
        ema = None if self.ema is None else self.ema.to(weights.device)
        return replace(self, weights=weights.copy_(self.weights), buffers=buffers, ema=ema)

    def part(self, plan: Plan, rank: int) -> Self:
        """A shard's segments of the vectors. The first shard has all that is not a vector too."""

        def of_rank(flat: Tensor) -> Tensor:
            first, *more = plan.segments(flat, rank)
            return torch.cat([first, *more]) if more else first

        ema = None if self.ema is None else of_rank(self.ema)
        part = replace(self, weights=of_rank(self.weights), ema=ema)
        return replace(part, buffers={}, extras={}) if rank else part

    @classmethod
    def joined(cls, parts: Iterable[tuple[int, Self]], plan: Plan, weights: Tensor) -> Self:
        """The inverse of `part`, into `weights`, from each rank and its part in any order."""
        ema = None
        for rank, part in parts:
            if rank == 0:
                whole = replace(part, weights=weights)
            if ema is None and part.ema is not None:
                ema = part.ema.new_empty(len(weights))
            for flat, segments in ((weights, part.weights), (ema, part.ema)):
                if flat is not None and segments is not None:
                    for where, values in zip(
                        plan.slices(rank), plan.split(segments, rank), strict=True
                    ):
                        flat[where] = values
        return replace(whole, ema=ema)

    def end_round(self, plan: Plan, totals: Totals, results: DriverResults) -> list[SideEffects]:
        """Once it has its new weights, bring the rest up to date. Gives what the driver logs."""
        side_effects = results.gather_object() if totals.has_side_effects else []
        working = [effects for effects in side_effects if effects.share]
        detached_loss = [effects for effects in working if effects.has_detached_loss]
        if _are_all(detached_loss) and totals.loss_needs <= plan.loss_needs:
            raise WorkerError(
                "The loss does not depend on any trained parameter. Look for detach(), item(), "
                "numpy(), argmax or torch.no_grad() between the model and the loss."
            )
        self._add_drift(totals)
        self._merge(working)
        if found := [effects.trimming for effects in side_effects if effects.trimming]:
            self.trimming = WHOLE if WHOLE in found else found[0]
        if self.ema is not None and plan.ema_decay is not None:
            self.ema.lerp_(self.weights.to(self.ema.dtype), 1 - plan.ema_decay)
        if totals.loss_needs > plan.loss_needs:
            side_effects.append(SideEffects(loss_needs=totals.loss_needs))
        return [replace(effects, changes={}, trimming=self.trimming) for effects in side_effects]

    def _add_drift(self, totals: Totals) -> None:
        if not self.buffers:
            return
        kinds = by_kind(self.buffers.values())
        for buffers, drift in zip(kinds, totals.drift(*map(length_of, kinds)), strict=True):
            if not buffers:
                continue
            assert drift is not None
            # The workers' shares add up to one only to rounding, which a counter must not feel.
            whole, rounding = drift.round(), 32 * torch.finfo(drift.dtype).eps
            drift = whole.where((drift / whole - 1).abs() <= rounding, drift)
            moved = drift_origin(buffers).add_(upload(drift, buffers[0].device))
            moved = moved if buffers[0].is_floating_point() else moved.round()
            copy_each(zip(buffers, unflatten(moved, buffers), strict=True))

    def _merge(self, side_effects: Sequence[SideEffects]) -> None:
        """A floating value takes the workers' mean, and any other the first worker's."""
        names = dict.fromkeys(name for effects in side_effects for name in effects.changes)
        held = {
            name: self._held(name, [effects for effects in side_effects if name in effects.changes])
            for name in names
        }
        differing = {n for n, (values, _) in held.items() if not _agree(values)}
        meanless = {n for n in differing if is_extra_state(n) or not _have_a_mean(held[n][0])}
        for name, (values, shares) in held.items():
            # An attribute that has no mean may be the key under which its module keeps this one.
            is_keyed = name.startswith(ATTRIBUTE) and is_beside_attribute(name, meanless)
            takes_mean = name in differing and name not in meanless and not is_keyed
            self._put(name, _mean(values, shares) if takes_mean else values[0])
        self.just_changed = frozenset(names.keys() & self.extras.keys())

    def _held(self, name: str, changers: Sequence[SideEffects]) -> tuple[list[Any], list[float]]:
        """The values that the workers hold, from the first worker's on, and their shares."""
        is_attribute = name.startswith(ATTRIBUTE)
        sharers = [effects for effects in changers if effects.changes[name] is not UNSHARED]
        # One worker that reads an attribute shows it to be state.
        if not sharers or (len(sharers) < len(changers) and not is_attribute):
            return [UNSHARED], [1.0]
        values, shares = [e.changes[name] for e in sharers], [e.share for e in sharers]
        is_mere_cache = is_attribute or is_beside_attribute(name, sharers[0].changes)
        if not (is_mere_cache or is_extra_state(name)):
            _check_shapes(name, values)
        agreed = self.buffers.get(name, self.extras.get(name, UNSHARED))
        if agreed is not UNSHARED and not _are_all(changers):  # the others still hold that
            place = len(values) if sharers[0].is_first_worker else 0
            values.insert(place, detached(agreed))
            shares.insert(place, 1 - sum(shares))
        return values, shares

    def _put(self, name: str, value: Any) -> None:
        self.buffers.pop(name, None)
        self.extras.pop(name, None)
        if name.startswith(ATTRIBUTE):
            self.caches = self.caches | {name} if value is UNSHARED else self.caches - {name}
        if value is UNSHARED:
            return
        if self._drifts(name, value):
            self.buffers[name] = _placed(value, self.weights)
        else:
            self.extras[name] = value

    def _drifts(self, name: str, value: Any) -> bool:
        is_buffer = not (is_extra_state(name) or name.startswith(ATTRIBUTE))
        if not is_buffer or value is None or value.layout != torch.strided:
            return False
        if not value.is_floating_point():
            return name.endswith(COUNTER)
        summed_in = torch.promote_types(self.weights.dtype, torch.float32)
        ordinary = value.abs() <= _LARGEST_DRIFTING
        return value.dtype.itemsize <= summed_in.itemsize and bool(
            (ordinary & value.isfinite()).all()
        )


def by_kind(buffers: Collection[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The counters and the floating ones, as in a `Drift`."""
    floating = [buffer for buffer in buffers if buffer.is_floating_point()]
    return [buffer for buffer in buffers if not buffer.is_floating_point()], floating


def length_of(buffers: Iterable[Tensor]) -> int:
    return sum(map(Tensor.numel, buffers))


def flat_values(buffers: list[Tensor]) -> Tensor:
    flat = buffers[0].new_empty(length_of(buffers), dtype=torch.float64)
    copy_each(zip(unflatten(flat, buffers), buffers, strict=True))
    return flat


def drift_origin(buffers: list[Tensor]) -> Tensor:
    """What a drift is measured from. Averaging changes, not values, leaves a constant exact.

    Nothing can be added to a value that has become infinite or NaN, so its origin is zero.
    """
    return flat_values(buffers).nan_to_num_(0, 0, 0)


def is_beside_attribute(name: str, names: Iterable[str]) -> bool:
    """Whether its module has a plain attribute among `names`, which may be a cache's length."""
    paths = (path_and_key(other)[0] for other in names if other.startswith(ATTRIBUTE))
    return path_and_key(name)[0] in paths


def _placed(buffer: Tensor, weights: Tensor) -> Tensor:
    return buffer.to(weights.device if buffer.is_floating_point() else "cpu")


def _are_all(workers: Iterable[SideEffects]) -> bool:
    return math.isclose(sum(effects.share for effects in workers), 1)


def _check_shapes(name: str, values: Sequence[Tensor | None]) -> None:
    shapes = [None if value is None else list(value.shape) for value in values]
    if any(shape != shapes[0] for shape in shapes):
        raise WorkerError(
            f"The buffer {name!r} takes different shapes on the workers ({shapes[:4]}), so it has "
            "no mean; if it is a cache, register it with persistent=False."
        )


def _agree(values: Sequence[Any]) -> bool:
    return all(same(values[0], value) for value in values[1:])


def _have_a_mean(values: Sequence[Any]) -> bool:
    are_alike = all(_is_floating(value) and value.shape == values[0].shape for value in values)
    return are_alike or all(isinstance(value, float) for value in values)


def _mean(values: Sequence[Any], shares: Sequence[float]) -> Any:
    """The weighted mean, in which an element that all agree on stays exact."""
    if isinstance(first := values[0], float):
        return _mean(torch.tensor(values, dtype=torch.float64).unbind(), shares).item()
    stacked = torch.stack(list(values))
    wide = stacked.to(torch.promote_types(stacked.dtype, torch.float64))
    mean = sum(value * (share / sum(shares)) for value, share in zip(wide, shares, strict=True))
    assert isinstance(mean, Tensor)
    return torch.where((stacked == first).all(dim=0), first, mean.to(first.dtype))


def _is_floating(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and (value.is_floating_point() or value.is_complex())
