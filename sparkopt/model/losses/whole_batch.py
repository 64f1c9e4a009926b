"""A training loss that needs the other rows of its batch.

Every pass first runs without a backward half, and the workers exchange what those found. Then each
computes the loss of the whole batch, and lets the gradient flow into its own rows.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkopt.data.tensors import Batch
from sparkopt.devices.rng import fork_rng
from sparkopt.devices.transfers import map_tensors, tensors_in, to_device, upload
from sparkopt.errors import WorkerError
from sparkopt.model.losses.gathering import Rows, joined
from sparkopt.model.losses.measured import (
    Called,
    Count,
    Form,
    Measure,
    Measured,
    Term,
    total_and_count,
    widened,
)
from sparkopt.model.losses.terms import Replace, call, standing_in
from sparkopt.params.plan import LossNeeds

_REPEATED_WITHIN = 0.05  # of the outputs' norm, which allows for half precision on another GPU


class TermTotals(NamedTuple):
    """The sum and the count behind each term, over some rows."""

    rows: int
    terms: dict[Hashable, tuple[Tensor, Count]]

    @classmethod
    def of(cls, called: Called, form: Form, rows: int) -> "TermTotals":
        terms = ((key, term) for key, term in called.terms.items() if form.has(key, term))
        return cls(rows, {key: term.total_and_count() for key, term in terms})

    @classmethod
    def added(cls, parts: Iterable["TermTotals"]) -> "TermTotals":
        rows, terms = 0, dict[Hashable, tuple[Tensor, Count]]()
        for part in parts:
            rows += part.rows
            for key, (total, count) in part.terms.items():
                so_far, counted = terms.get(key, (0.0, 0.0))
                terms[key] = total.double() + so_far, count + counted
        return cls(rows, terms)

    def value(self, key: Hashable, term: Term, sum_factor: float = 1.0) -> Tensor:
        """Of that term over these rows. A mean over nothing is zero."""
        total, count = self.terms[key]
        value = total * sum_factor if term.is_sum else total / (float(count) or 1)
        return upload(value, term.value.device, term.value.dtype)


class BatchTotals:
    """Gives each pass the terms of the whole batch."""

    def __init__(self, parts: Sequence[TermTotals], form: Form) -> None:
        self._whole, self._form = TermTotals.added(parts), form
        calls = [Counter(key[0] for key in p.terms if isinstance(key, tuple)) for p in parts]
        if any(len({c[line] for c in calls} - {0}) > 1 for line in set().union(*calls)):
            raise WorkerError(
                "One line of the model calls a loss more often on some rows than on others, so its "
                "terms cannot be matched; return the scores, and pass the loss as a function."
            )

    def for_pass(self, rows: int) -> Replace:
        """The pass's loss will be weighted by its share of the rows, which is undone here."""
        whole, form = self._whole, self._form

        def replace(key: Hashable, term: Term) -> Tensor:
            if not (form.spans_batch(key, term) and key in whole.terms):
                return term.value
            count, factor = 1.0, whole.rows / rows
            if not term.is_sum:
                count = float(term.counted())
                factor *= count and count / float(whole.terms[key][1])
            if form.needs is LossNeeds.TOTALS:
                return standing_in(term.value, whole.value(key, term), factor)
            # A linear loss takes this pass's part of the term, since other passes may lack it.
            part = term.value.detach() * factor if count else torch.zeros_like(term.value)
            return standing_in(term.value, part, factor)

        return replace


class BatchOutputs:
    """Computes the loss in a worker's first pass, and keeps the gradients for its later ones.

    This is gradient caching (Gao et al., arXiv:2101.06983).
    """

    def __init__(
        self, parts: Sequence[Sequence[Rows]], rank: int, form: Form, seed: Callable[[], None]
    ) -> None:
        """`seed` makes the loss's random draws the same on every worker."""
        self._others = [part for at, theirs in enumerate(parts) if at != rank for part in theirs]
        self._sent, self._form, self._seed = list(parts[rank]), form, seed
        self._rows = sum(len(part.lanes) for theirs in parts for part in theirs)
        self._share = sum(len(part.lanes) for part in self._sent) / self._rows if self._rows else 0
        self._later: list[Rows] | None = None

    def loss(self, measure: Measure, output: Any, batch: Batch, is_repeat: bool) -> Measured:
        live, sent = Rows.of(output, batch, self._form), self._sent.pop(0)
        device = next((tensor.device for tensor in tensors_in(live.values)), None)
        if is_repeat:
            _check_repeated(live, to_device(sent, device))
        if self._later is not None:
            pairs = zip(*(tensors_in(p.values) for p in (live, self._later.pop(0))), strict=True)
            found = ((tensor, leaf.grad) for tensor, leaf in pairs if tensor.requires_grad)
            cached = [(tensor, gradient) for tensor, gradient in found if gradient is not None]
            return Measured(torch.zeros((), device=device), 0.0, None, gradients=cached)

        self._later = [_with_leaves(to_device(part, device)) for part in self._sent]
        # The loss is weighted by this worker's share, which suits only its own parameters.
        ours = [
            part.mapped(lambda tensor: standing_in(tensor, tensor.detach(), 1 / self._share))
            for part in (live, *self._later)
        ]
        parts, template = ours + to_device(self._others, device), (output, *batch[1:3])
        with fork_rng():
            self._seed()
            whole = over_rows(measure, parts, template)
        return Measured(whole.total * self._share, whole.counted * self._share, None)


def whole_batch(
    needs: LossNeeds,
    gathered: Sequence[Sequence[Any]],
    form: Form,
    rank: int = 0,
    seed: Callable[[], None] = lambda: None,
) -> BatchTotals | BatchOutputs:
    """From what each worker's passes have found."""
    if needs is LossNeeds.TOTALS:
        return BatchTotals([part for parts in gathered for part in parts], form)
    return BatchOutputs(gathered, rank, form, seed)


def over_rows(measure: Measure, parts: Sequence[Rows], template: Any) -> Measured:
    """A loss or a metric, in one call on all these rows."""

    def measured(tree: Any, rows: int) -> Measured:
        output, target, weight = tree
        called = call(measure, output, target)
        return total_and_count(called, Form(), Batch(None, target, weight, rows))

    @torch.no_grad()
    def value_of(tree: Any, rows: int) -> float:
        with fork_rng():
            total, count, *_ = measured(tree, rows)
        return float(total / count)

    return measured(joined(parts, template, value_of), sum(len(part.lanes) for part in parts))


def _with_leaves(rows: Rows) -> Rows:
    """In place of its outputs. Some losses refuse a target or a weight that has a gradient."""
    outputs = {path: value for path, value in rows.values.items() if path[0] == 0}
    leaves = map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), outputs)
    return rows._replace(values=rows.values | leaves)


def _check_repeated(live: Rows, sent: Rows) -> None:
    for again, first in zip(tensors_in(live.values), tensors_in(sent.values), strict=True):
        again, first = widened(again.detach()), widened(first)
        if again.shape != first.shape or (again - first).norm() > _REPEATED_WITHIN * first.norm():
            raise WorkerError(
                "The loss needs the whole batch, so each forward pass runs twice, but the second "
                "gave other outputs. Draw random numbers from the global generators of torch, "
                'numpy or Python, or use engine="barrier" without micro_batch_size.'
            )
