"""What a worker reports of a round beside its gradients or weights.

Numbers go in a vector that is summed over the workers together with the gradients. In order, it has
the loss, its count, a flag for side effects, flags for what the loss needs, two flags for each bit
of a hash of the count's unit, a flag for each parameter that got a gradient, and a `Drift`.

In synchronous steps on connected GPUs, a host that read this vector would leave its GPU idle. So
what the host knows is summed in a second vector on the host, which ends with the counters' drift.
The GPU's has the loss, a probe of each gradient and the other drift, and is read after the span.
"""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import and_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkopt.devices.transfers import upload
from sparkopt.model.losses.measured import Count, Measured
from sparkopt.params.gradients import values_of, write_probes
from sparkopt.params.plan import LossNeeds, Plan, Trimming
from sparkopt.params.store import ParameterStore

_UNIT_BITS = 16
_FIRST_FLAG, _NEEDS_TOTALS, _FIRST_UNIT, _FIRST_PARAMETER = 2, 3, 5, 5 + 2 * _UNIT_BITS
UNSHARED = ...  # in place of a value that each worker keeps for itself from now on


@dataclass
class LossSum:
    """Of one worker's passes in one step."""

    total: Count = 0.0
    count: Count = 0.0
    rows: int = 0
    unit: Hashable = None
    needs: LossNeeds = LossNeeds.NOTHING  # for the passes to add up

    def add(self, loss: Measured, given: LossNeeds) -> None:
        """`given` is what the pass knew of the other rows of its batch."""
        term = loss.total.detach()
        self.total = self.total + term if isinstance(self.total, Tensor) else term
        self.count = self.count + loss.counted
        units_differ = None not in (self.unit, loss.unit) and self.unit != loss.unit
        self.needs = max(self.needs, LossNeeds(given + 1) if units_differ else given, loss.needs)
        self.unit = self.unit if loss.unit is None else loss.unit


class Drift(NamedTuple):
    """How far a round has moved the buffers, as flat vectors. None stands for zeros."""

    counters: Tensor | None = None  # those of batch norms, which stay on the host
    floats: Tensor | None = None


class TotalsWriter:
    """Writes one worker's term of the vector."""

    def __init__(self, plan: Plan) -> None:
        self.length = _FIRST_PARAMETER + len(plan.layout.shapes)  # before the drift
        self._scales_loss = plan.scales_loss
        self._needs = LossNeeds.NOTHING
        self._needs_totals: list[Tensor] = []
        self._flags: list[bool] = []  # which seldom change, and are uploaded only when they do

    def note_needs(self, loss: Measured, total: LossSum) -> None:
        self._needs = max(self._needs, total.needs)
        if loss.needs_totals is not None:
            self._needs_totals.append(loss.needs_totals)

    def write(
        self, out: Tensor, loss: LossSum, has_effects: bool, store: ParameterStore, drift: Drift
    ) -> None:
        """It waits for a GPU only if the host needs a count that the GPU alone has."""
        known = out if store.tail_on_host is None else store.tail_on_host
        out[0].fill_(loss.total)  # assigning a number would make the host wait
        known[1].fill_(loss.count.to(known.device) if torch.is_tensor(loss.count) else loss.count)
        needs = self._needs is LossNeeds.TOTALS, self._needs is LossNeeds.OUTPUTS
        flags = [has_effects, *needs, *_unit_flags(loss.unit), *store.used()]
        if flags != self._flags:
            self._flags = flags
            self._uploaded = upload(torch.tensor(flags), known.device, known.dtype)
        known[_FIRST_FLAG : self.length] = self._uploaded
        if self._needs_totals:
            known[_NEEDS_TOTALS].add_(torch.stack(self._needs_totals).any().to(known.device))
        self._needs = LossNeeds.NOTHING
        self._needs_totals.clear()

        if known is not out and not self._scales_loss:  # where an overflow is routine
            probes = out[1 : 1 + len(store.parameters)]
            write_probes(values_of(store.gradients()), store.parameters, probes)
        if len(out) > self.length and drift.counters is None and drift.floats is None:
            out[self.length :].zero_()
        if drift.counters is not None:
            known[self.length :][: len(drift.counters)] = upload(drift.counters, known.device)
        if drift.floats is not None:
            out[len(out) - len(drift.floats) :] = drift.floats


@lru_cache(maxsize=64)
def _unit_flags(unit: Hashable) -> list[bool]:
    """If two workers' units differ, some bit is flagged both as set and as clear."""
    if unit is None:
        return [False] * 2 * _UNIT_BITS
    bits = [bool(zlib.crc32(repr(unit).encode()) >> bit & 1) for bit in range(_UNIT_BITS)]
    return bits + [not bit for bit in bits]


class Totals:
    """The summed vector, read on the host.

    Attributes:
        unread: If the host has a vector of its own, the loss and the probes, still on the GPU.
            `loss` is then zero.
    """

    def __init__(self, plan: Plan, vector: Tensor, on_host: Tensor | None = None) -> None:
        parameters, known = len(plan.layout.shapes), vector if on_host is None else on_host
        self.loss, self.count, *sums = known[: _FIRST_PARAMETER + parameters].tolist()
        self.has_side_effects, totals, outputs, *flags = map(bool, sums)
        units_differ = any(map(and_, flags[:_UNIT_BITS], flags[_UNIT_BITS:]))
        self.loss_needs = LossNeeds(max(totals, 2 * outputs, plan.loss_needs + units_differ))
        self.is_void = self.loss_needs > plan.loss_needs  # and will be taken again
        self.unread = None if on_host is None or self.is_void else vector[: 1 + parameters].clone()
        self.used = flags[2 * _UNIT_BITS :]
        self._known, self._vector = known[_FIRST_PARAMETER + parameters :], vector

    def drift(self, counters: int, floats: int) -> Drift:
        """Given the length of each part."""
        return Drift(self._known[:counters], self._vector[len(self._vector) - floats :])

    @staticmethod
    def count_in(store: ParameterStore) -> Tensor:
        return (store.tail if store.tail_on_host is None else store.tail_on_host)[1]


@dataclass
class SideEffects:
    """What a worker's passes did that cannot be summed. Most rounds have none, and send none."""

    share: float = 0.0  # the worker's fraction of the round's rows
    is_first_worker: bool = False  # whose values win where the workers' have no mean
    has_detached_loss: bool = False  # no trained parameter got a gradient
    changes: dict[str, Any] = field(default_factory=dict)  # of state by name, or `UNSHARED`
    notices: list[str] = field(default_factory=list)  # warnings for the user
    skipped_rows: int = 0  # those on which the transform failed
    why_skipped: str = ""
    loss_needs: LossNeeds = LossNeeds.NOTHING  # if more than the plan gives, the round is void
    trimming: Trimming | None = None  # what its check found in this round

    def __bool__(self) -> bool:
        findings = self.has_detached_loss or self.trimming
        return bool(self.changes or self.notices or self.skipped_rows or findings)

    def take(self, share: float) -> "SideEffects":
        """Those so far. This object then collects the next round's."""
        taken = replace(self, share=share)
        self.changes, self.notices, self.skipped_rows = {}, [], 0
        self.has_detached_loss = False
        return taken
