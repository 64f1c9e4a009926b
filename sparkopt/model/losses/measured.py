"""Calling a loss or a metric function, and turning its result into a sum and a count."""

import reprlib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparkopt.compat.torch_internals import gradient_hooks, version_of
from sparkopt.data.tensors import Batch
from sparkopt.devices.transfers import from_source
from sparkopt.errors import WorkerError
from sparkopt.params.plan import LossNeeds

Measure = Callable[[Any, Any], Any]  # a loss or a metric
Axes = dict[tuple[Any, ...], int | None]
"""For the keys that lead to a tensor or a list, its axis of rows, or None if it has none."""

Count = Tensor | float

# With class indices as their last argument, these divide by the weight of the counted targets.
OVER_TARGETS = (F.cross_entropy, F.nll_loss, getattr(F, "linear_cross_entropy", None))
ROWS, COUNTS, BATCHES = "rows", "counts", "batches"  # units of a mean, of (sum, count), of a sum


class Term(NamedTuple):
    """One call of `sum`, of `mean`, or of one of torch's losses that ends in either."""

    value: Tensor
    version: int
    function: Any
    args: tuple[Any, ...]
    options: dict[str, Any]
    reduction: str

    @property
    def is_sum(self) -> bool:
        return self.reduction == "sum"

    @property
    def is_over_targets(self) -> bool:
        return self.function in OVER_TARGETS and not self.args[-1].is_floating_point()

    @property
    def is_weighted(self) -> bool:
        """Whether it is a mean whose count depends on values, and not only on shapes."""
        weighs = self.function in (F.mse_loss, F.l1_loss) and self.options.get("weight") is not None
        return not self.is_sum and (weighs or self.is_over_targets)

    @property
    def size(self) -> int:
        """A fixed multiple of the number of values that it reduces."""
        if self.function in OVER_TARGETS:
            return self.args[-1].numel()
        if self.function is F.ctc_loss:
            return len(self.args[-1])
        return len(self.args[0]) if self.reduction == "batchmean" else self.args[0].numel()

    def counted(self) -> Count:
        """What a mean divides by, or a fixed multiple of it. If it is zero, the mean is NaN."""
        if not self.is_weighted:
            return self.size
        weights, target = self.options.get("weight"), self.args[-1]
        if self.is_over_targets:
            ignored = self.options.get("ignore_index")
            ignored = -100 if ignored is None else ignored
            if weights is None and not target.is_cpu:
                target = from_source(target)  # so that the host need not wait for the count
            if weights is None and target.is_cpu and target.dim() == 1 and len(target) <= 1024:
                return len(target) - target.tolist().count(ignored)  # faster than any operator
            kept = target != ignored
            weights = kept if weights is None else widened(weights)[(target * kept).long()] * kept
        assert weights is not None
        return weights.sum().item() if target.is_cpu else weights.detach().sum()

    def total_and_count(self) -> tuple[Tensor, Count]:
        """Which add up over the parts of a batch."""
        value, count = widened(self.value.detach()), 1.0 if self.is_sum else self.counted()
        if isinstance(count, Tensor):
            return value.where(count > 0, 0) * count, count
        return value * count if count else torch.zeros_like(value), count

    def is_result(self, value: Any) -> bool:
        """Whether the loss returned this term untouched."""
        return value is self.value and version_of(value) == self.version


@dataclass(frozen=True)
class Form:
    """How a loss's value over a batch follows from its parts. By default it is taken on trust."""

    needs: LossNeeds = LossNeeds.NOTHING  # at least; means with unequal counts need totals too
    path: list[Any] | None = None  # the calls for which all this holds
    terms: frozenset[Hashable] | None = frozenset()  # those over rows; None means every mean
    sums: frozenset[Hashable] = frozenset()  # the sums that are not later divided by the rows
    is_sum: bool = False  # as a whole
    selects: bool = False  # whether the size of a term may not be a fixed multiple of the rows
    axes: Axes | None = None  # of the output, the target and the weight
    obstacle: str = ""  # to gathering those

    @property
    def is_trusted(self) -> bool:
        return self.path is None and self.terms is not None

    def holds_for(self, called: "Called") -> bool:
        is_pair = isinstance(called.value, tuple | list)
        return self.path is None or is_pair or called.path == self.path

    def terms_in(self, called: "Called") -> dict[Hashable, Term]:
        found = called.terms.items()
        if returned := {key: term for key, term in found if term.is_result(called.value)}:
            return returned
        return {key: term for key, term in found if self.has(key, term)}

    def has(self, key: Hashable, term: Term) -> bool:
        return key in self.sums or (not term.is_sum if self.terms is None else key in self.terms)

    def spans_batch(self, key: Hashable, term: Term) -> bool:
        """False for a sum that the loss divides by its own number of rows."""
        return self.has(key, term) and (not term.is_sum or key in self.sums)


class Called(NamedTuple):
    """What a loss returned, and how it got there."""

    value: Any
    terms: dict[Hashable, Term]
    path: list[Any]


class Measured(NamedTuple):
    """A sum and a count that add up over the parts of a batch, as long as they have one unit."""

    total: Tensor
    counted: Count
    unit: Hashable = ROWS  # None agrees with any
    needs: LossNeeds = LossNeeds.NOTHING  # if it is more, they do not add up
    needs_totals: Tensor | None = None  # the same, where only the device knows
    gradients: Sequence[tuple[Tensor, Tensor]] = ()  # of outputs, if an earlier pass found them


def is_torchs(measure: Measure) -> bool:
    """Whether it is one of torch's losses itself."""
    function = measure.func if isinstance(measure, partial) else measure
    owner = type(function) if isinstance(function, nn.Module) else function
    in_torch = getattr(owner, "__module__", None) in (F.__name__, nn.modules.loss.__name__)
    return in_torch and (owner.__name__.lower().endswith("loss") or "entropy" in owner.__name__)


def call_cross_entropy(measure: Measure, output: Any, target: Any) -> Called | None:
    """If it is the usual one. Watching its call would add 2% to a small model's step."""
    is_module = type(measure) is nn.CrossEntropyLoss and measure.reduction == "mean"
    if not ((is_module or measure is F.cross_entropy) and isinstance(target, Tensor)):
        return None
    value = call_unwatched(measure, output, target)
    options = {name: getattr(measure, name, None) for name in ("weight", "ignore_index")}
    term = Term(value, version_of(value), F.cross_entropy, (output, target), options, "mean")
    return Called(value, {0: term}, [])


def call_unwatched(measure: Measure, output: Any, target: Any) -> Any:
    """Keep [rows, 1] against [rows] from broadcasting to [rows, rows].

    The target is reshaped only on evidence, since the function may squeeze the output itself.
    """
    tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    shapes = (output.shape, target.shape) if tensors else ((), ())
    if shapes[0] != (*shapes[1], 1) and shapes[1] != (*shapes[0], 1):
        return measure(output, target)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size")
        try:
            value = measure(output, target)
            if getattr(value, "shape", None) != (len(target), len(target)):
                return value
        except (UserWarning, ValueError) as error:
            if "target size" not in str(error).lower():
                raise
    wide = torch.promote_types(output.dtype, torch.float32)
    return measure(output, target.reshape(output.shape).to(wide))


def models_loss(output: Any, rows: int) -> Tensor:
    """The loss in the output of a model that computes its own."""
    value = output if isinstance(output, Tensor) else field_of(output, "loss")
    if value is None and type(output) in (tuple, list) and output:
        value = output[0]  # as Hugging Face's models have it with return_dict=False
    if not isinstance(value, Tensor) or (value.dim() and value.shape != (rows,)):
        found = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else _brief(output)
        raise WorkerError(
            "With loss=None the model must return its loss, as a scalar or as `.loss`, but it "
            f'returned {found}; give it its "labels", or pass a loss.'
        )
    return value


def field_of(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _brief(output: Any) -> str:
    return f"the fields {list(output)}" if isinstance(output, Mapping) else reprlib.repr(output)


def is_scalar(value: Any) -> bool:
    return not isinstance(value, tuple | list) and widened(value).dim() == 0


def total_and_count(called: Called, form: Form, batch: Batch) -> Measured:
    """For a loss that is linear in its terms."""
    if not is_scalar(called.value) or batch.weight is not None:
        return of_rows(called.value, batch)
    value, terms = widened(called.value), form.terms_in(called)
    (key, only), *others = terms.items() or [(None, None)]
    is_returned = only is not None and only.is_result(called.value)
    if form.is_sum or (only is not None and is_returned and only.is_sum):
        return Measured(value, batch.fraction, BATCHES)
    if only is not None and only.is_weighted and not others:
        return _over_targets(value, only, is_returned)._replace(unit=(COUNTS, key))
    # Several means add up if each counts the same number of values in every row.
    sizes = {key: term.size / batch.rows for key, term in terms.items()} if form.selects else {}
    mean = Measured(value * batch.rows, batch.rows, (*sizes.items(),) or ROWS)
    differ = [term.counted() != term.size for term in terms.values() if term.is_weighted]
    if form.sums & terms.keys() or any(flag is True for flag in differ):
        return mean._replace(needs=LossNeeds.TOTALS)
    unread = [flag for flag in differ if isinstance(flag, Tensor)]
    return mean._replace(needs_totals=torch.stack(unread).any()) if unread else mean


def of_rows(value: Any, batch: Batch) -> Measured:
    """From `(sum, count)`, a value for each row, or a mean over the rows."""
    if batch.weight is not None and (isinstance(value, tuple | list) or is_scalar(value)):
        raise WorkerError(
            "With a weight column, the loss and the metrics must return one value per row; "
            'pass reduction="none".'
        )
    if isinstance(value, tuple | list):
        return Measured(widened(value[0]).reshape(()), _count(value[1]), COUNTS)
    if (value := widened(value)).dim() == 0:
        return Measured(value * batch.rows, batch.rows)
    if len(value) != batch.rows:
        raise WorkerError(
            f"A loss or metric returned the shape {list(value.shape)} for {batch.rows} rows; "
            "return the mean, one value per row, or (sum, count)."
        )
    per_row = value.reshape(batch.rows, -1).mean(dim=1)
    if batch.weight is None:
        return Measured(per_row.sum(), batch.rows)
    return Measured((per_row * batch.weight).sum(), widened(batch.weight).sum(), COUNTS)


def _count(count: Any) -> Count:
    """One on a device stays there, since reading it would wait."""
    is_unread = isinstance(count, Tensor) and not count.is_cpu
    return widened(count.detach()).reshape(()) if is_unread else float(count)


def _over_targets(value: Tensor, term: Term, is_returned: bool) -> Measured:
    """A mean over nothing is NaN, and so can be a zero gradient that has passed through it.

    The count is left unread only for a plain loss of torch, where one hook can undo that.
    """
    count, scores = _count(term.counted()), term.args[0]
    if isinstance(count, Tensor) and value.requires_grad:
        # Of an ignored target, torch itself leaves out the gradient.
        has_weights = term.options.get("weight") is not None
        is_plain = is_returned and len(term.args) == 2 and scores.grad_fn is not None
        if not is_plain or (has_weights and gradient_hooks(scores)[0]):  # such as K-FAC's
            count = count.item()
        elif has_weights:
            scores.register_hook(lambda gradient: gradient.where(count > 0, 0))
    if isinstance(count, Tensor):
        return Measured(value.where(count > 0, 0) * count, count)
    # The zero has a gradient, since SparseAdam feels one.
    return Measured(value * count if count else scores[:0].sum(dtype=value.dtype), count)


def widened(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.as_tensor(value, dtype=torch.float64)
    return value if value.dtype in (torch.float32, torch.float64) else value.float()
