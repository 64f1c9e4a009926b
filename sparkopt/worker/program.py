"""The user's code, as it travels to workers, and the one way in which it is called."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkopt.data.spool import gather
from sparkopt.errors import WorkerError
from sparkopt.worker.measures import Measure, Measured, total_and_count
from sparkopt.worker.metric_objects import is_metric_object
from sparkopt.worker.pickling import _load_parameter  # noqa: F401  (stored models name this path)
from sparkopt.worker.tensors import Batch, map_tensors, to_batch

PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}

# If a function fails on every one of this many rows, the rows are not to blame.
_FEWEST_ROWS_OF_A_BUG = 4


class Prepared(NamedTuple):
    """Rows as the model takes them, less those that were skipped."""

    batch: Batch | None
    kept: np.ndarray | None = None  # the indices of the rows in it, if not all
    reason: str = ""  # why the first of the others was skipped


@dataclass
class Program:
    """A model, with the functions that come before it and after it."""

    model: nn.Module
    loss: Measure | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    precision: str | None = None
    collate_fn: Callable[..., Any] | None = None
    skips_invalid: bool = False

    @property
    def roots(self) -> dict[str, nn.Module]:
        """The modules that can have parameters and state, by the prefix of their names."""
        parts = {"": self.model, "<loss>": self.loss, "<transform>": self.transform}
        return {prefix: part for prefix, part in parts.items() if isinstance(part, nn.Module)}

    @property
    def prepares_rows(self) -> bool:
        """Whether the user's code runs between the columns and the model."""
        return self.transform is not None or self.collate_fn is not None

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype in which floating data is read."""
        return self._input_dtypes[0]

    def check(self) -> None:
        optional = {"transform": self.transform, "collate_fn": self.collate_fn}
        functions = {"loss": self.loss} | {k: f for k, f in optional.items() if f is not None}
        functions |= {k: f for k, f in self.metrics.items() if not is_metric_object(f)}
        for name, function in functions.items():
            if not callable(function):
                raise ValueError(f"{name} must be callable, not {function!r}")
        if taken := self.metrics.keys() & {"loss", "rows"}:
            raise ValueError(f"a metric cannot be named {taken.pop()!r}")

    def to(self, device: torch.device) -> "Program":
        for part in (self.model, self.loss, self.transform, *self.metrics.values()):
            if isinstance(part, nn.Module):
                part.to(device)
        return self

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        dtype = PRECISIONS[self.precision]
        return nullcontext() if dtype is None else torch.autocast(device.type, dtype)

    def prepare(
        self,
        packed: pa.RecordBatch,
        device: torch.device,
        training: bool,
        label_dtype: torch.dtype | None = None,
    ) -> Prepared:
        """Decode, collate and transform. If that fails, find the rows on which it fails."""
        batch_of = partial(self._batch, device=device, training=training, label_dtype=label_dtype)
        if not self.prepares_rows:
            return Prepared(batch_of(packed))
        rows = np.arange(len(packed))
        try:
            # A copy if the rows may be needed again, since a transform may work in place.
            return Prepared(batch_of(gather(packed, rows) if self.skips_invalid else packed))
        except WorkerError:
            raise
        except Exception as error:
            failing = np.array([_raises(batch_of, gather(packed, rows[[row]])) for row in rows])
            # In training, a run that skips rows must not end because some met on one worker.
            goes_on = self.skips_invalid and self.loss is not None
            is_bug = failing.all() and len(rows) >= _FEWEST_ROWS_OF_A_BUG and not goes_on
            if is_bug or not failing.any():
                raise
            row = to_batch(packed.slice(int(failing.argmax()), 1), self.dtype, torch.device("cpu"))
            if not self.skips_invalid:
                cure = 'mend it, or pass on_invalid="skip" to leave such rows out'
                error.add_note(f"This happens on the row {_shown(row)}; {cure}.")
                raise
            reason = f"{type(error).__name__}: {error}, on the row {_shown(row)}"
        kept = rows[~failing]
        return Prepared(batch_of(gather(packed, kept)) if len(kept) else None, kept, reason)

    def forward(self, inputs: Any) -> Any:
        """If the parameters differ in dtype, floating inputs take the widest with which it runs."""
        widest, dtypes = self.dtype, self._input_dtypes
        while len(dtypes) > 1:
            before = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
            try:
                output = self._call_model(_placed(inputs, None, dtypes[0]))
            except (RuntimeError, ValueError) as error:
                if "type" not in str(error):
                    raise
                del dtypes[0]
                for buffer, value in before:
                    buffer.data = value
            else:
                del dtypes[1:]
                return output
        narrows = dtypes[0] != widest
        return self._call_model(_placed(inputs, None, dtypes[0]) if narrows else inputs)

    def loss_of(self, output: Any, batch: Batch, fraction: float) -> Measured:
        """The loss's sum and count on `batch`, which is this `fraction` of a step's rows."""
        assert self.loss is not None
        return total_and_count(self.loss, output, batch, fraction)

    def _call_model(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            return self.model(**inputs)
        return self.model(*inputs) if isinstance(inputs, tuple) else self.model(inputs)

    def _batch(
        self,
        packed: pa.RecordBatch,
        device: torch.device,
        training: bool,
        label_dtype: torch.dtype | None,
    ) -> Batch:
        batch = to_batch(packed, self.dtype, device, label_dtype)
        if self.collate_fn is not None:
            collated = _call_in_mode(self.collate_fn, batch.inputs, training, self._asks_mode[0])
            inputs, target = _inputs_and_target(collated, needs_target=self.loss is not None)
            target = _placed(target, device, label_dtype or self.dtype)
            batch = batch._replace(inputs=_placed(inputs, device, self.dtype), target=target)
        if self.transform is not None:
            inputs = _call_in_mode(self.transform, batch.inputs, training, self._asks_mode[1])
            batch = batch._replace(inputs=_placed(inputs, device, self.dtype))
        return batch

    @cached_property
    def _asks_mode(self) -> tuple[bool, bool]:
        return _has_training_parameter(self.collate_fn), _has_training_parameter(self.transform)

    @cached_property
    def _input_dtypes(self) -> list[torch.dtype]:
        """The first forward pass settles on one of these."""
        return input_dtypes(self.model)


def input_dtypes(model: nn.Module) -> list[torch.dtype]:
    """The floating dtypes of its parameters, or else of its buffers, widest first."""
    for tensors in (model.parameters(), model.buffers()):
        if dtypes := dict.fromkeys(t.dtype for t in tensors if t.is_floating_point()):
            return sorted(dtypes, key=lambda dtype: -dtype.itemsize)
    return [torch.float32]


def _has_training_parameter(function: Any) -> bool:
    try:
        return function is not None and "training" in inspect.signature(function).parameters
    except ValueError:  # a builtin
        return False


def _call_in_mode(function: Callable[..., Any], value: Any, training: bool, asks: bool) -> Any:
    if isinstance(function, nn.Module):
        function.train(training)
    return function(value, training=training) if asks else function(value)


def _inputs_and_target(collated: Any, needs_target: bool) -> tuple[Any, Any]:
    if isinstance(collated, Mapping):
        return collated, collated.get("labels")
    if isinstance(collated, tuple | list) and len(collated) == 2:
        return collated[0], collated[1]
    if isinstance(collated, Tensor) and not needs_target:
        return collated, None
    raise WorkerError(
        f"collate_fn returned {reprlib.repr(collated)}; return (inputs, target), or a mapping of "
        'the model\'s keyword arguments whose "labels" is the target.'
    )


def _placed(value: Any, device: torch.device | None, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(device, dtype if t.is_floating_point() else None), value)


def _raises(function: Callable[[Any], Any], argument: Any) -> bool:
    try:
        function(argument)
    except Exception:
        return True
    return False


def _shown(row: Batch) -> str:
    """A batch of one row, with long values cut short."""

    def only(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: only(item) for key, item in value.items()}
        return value[0].tolist() if isinstance(value, Tensor) else value[0]

    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 120
    brief.maxdict = 12
    label = "" if row.target is None else f" with the label {brief.repr(only(row.target))}"
    return brief.repr(only(row.inputs)) + label
