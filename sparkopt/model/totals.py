"""What a worker reports of a round beside its gradients or weights.

Numbers go in a vector that is summed over the workers together with the gradients. In order, it has
the loss, its count, a flag for side effects, flags for what the loss needs, two flags for each bit
of a hash of the count's unit, a flag for each parameter that got a gradient, and the drift of the
buffers.
"""

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import and_
from typing import Any

import torch
from torch import Tensor

from sparkopt.devices.transfers import to_host, upload
from sparkopt.model.losses.measured import Count, Measured
from sparkopt.params.plan import LossNeeds, Plan, Trimming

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


class TotalsWriter:
    """Writes one worker's term of the vector, without waiting for the device."""

    def __init__(self, plan: Plan) -> None:
        self.length = _FIRST_PARAMETER + len(plan.layout.shapes)  # before the drift
        self._needs = LossNeeds.NOTHING
        self._needs_totals: list[Tensor] = []
        self._flags: list[bool] = []  # which seldom change, and are uploaded only when they do

    def note_needs(self, loss: Measured, total: LossSum) -> None:
        self._needs = max(self._needs, total.needs)
        if loss.needs_totals is not None:
            self._needs_totals.append(loss.needs_totals)

    def write(
        self, out: Tensor, loss: LossSum, has_effects: bool, used: list[bool], drift: Tensor | None
    ) -> None:
        out[0].fill_(loss.total)  # assigning a number would make the host wait
        out[1].fill_(loss.count)
        needs = self._needs is LossNeeds.TOTALS, self._needs is LossNeeds.OUTPUTS
        flags = [has_effects, *needs, *_unit_flags(loss.unit), *used]
        if flags != self._flags:
            self._flags, self._uploaded = flags, upload(torch.tensor(flags), out.device, out.dtype)
        out[_FIRST_FLAG : self.length] = self._uploaded
        if self._needs_totals:
            out[_NEEDS_TOTALS].add_(torch.stack(self._needs_totals).any())
        if len(out) > self.length:
            out[self.length :] = 0 if drift is None else drift
        self._needs = LossNeeds.NOTHING
        self._needs_totals.clear()


@lru_cache(maxsize=64)
def _unit_flags(unit: Hashable) -> list[bool]:
    """If two workers' units differ, some bit is flagged both as set and as clear."""
    if unit is None:
        return [False] * 2 * _UNIT_BITS
    bits = [bool(zlib.crc32(repr(unit).encode()) >> bit & 1) for bit in range(_UNIT_BITS)]
    return bits + [not bit for bit in bits]


class Totals:
    """The summed vector, read on the host."""

    def __init__(self, vector: Tensor, plan: Plan, *others: Tensor) -> None:
        """This is a round's one wait for the device, so `others` come to the host with it."""
        length = _FIRST_PARAMETER + len(plan.layout.shapes)
        read = [vector[:length], *others]
        head, *self.others = read if all(tensor.is_cpu for tensor in read) else to_host(read)
        self.loss, self.count, *sums = head.tolist()
        self.has_side_effects, totals, outputs, *flags = map(bool, sums)
        units_differ = any(map(and_, flags[:_UNIT_BITS], flags[_UNIT_BITS:]))
        self.loss_needs = LossNeeds(max(totals, 2 * outputs, plan.loss_needs + units_differ))
        self.is_void = self.loss_needs > plan.loss_needs  # and will be taken again
        self.used = flags[2 * _UNIT_BITS :]
        self.drift = vector[length:]

    @staticmethod
    def count_in(vector: Tensor) -> Tensor:
        return vector[1]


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
