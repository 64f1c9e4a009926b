"""From packed rows to what the model takes, by `collate_fn` and `transform`."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkopt.compat.torch_internals import without_our_function_modes
from sparkopt.data.feed import gather
from sparkopt.data.tensors import Batch, Dtypes, to_batch, with_labels_as_target
from sparkopt.devices.gpus import is_out_of_memory
from sparkopt.devices.rng import RngState
from sparkopt.devices.transfers import forget_sources, map_tensors, tensors_in, to_device, widened
from sparkopt.errors import WorkerError
from sparkopt.model.pickling import move_captured_tensors

# If a function fails on every one of this many rows, the rows are not to blame.
_FEWEST_ROWS_OF_A_BUG = 4


class Prepared(NamedTuple):
    """Rows as the model takes them, less those that were skipped."""

    batch: Batch | None
    kept: np.ndarray | None = None  # the indices of the rows in it, if not all
    reason: str = ""  # why the first of the others was skipped


@dataclass(frozen=True)
class Preparation:
    """All that comes before the model. It holds no weights, so another process can run it."""

    dtypes: Dtypes
    collate_fn: Callable[..., Any] | None = None
    transform: Callable[..., Any] | None = None
    skips_invalid: bool = False
    fits: bool = False  # or only predicts
    needs_target: bool = False

    @property
    def is_custom(self) -> bool:
        """Whether the user's code runs between the columns and the model."""
        return self.transform is not None or self.collate_fn is not None

    def prepare(
        self,
        packed: pa.RecordBatch,
        device: torch.device,
        training: bool,
        label_dtype: torch.dtype | None = None,
    ) -> Prepared:
        """Decode, collate and transform. If that fails, find the rows on which it fails."""
        label_dtype = torch.promote_types(self.dtypes.labels, label_dtype or self.dtypes.labels)
        batch_of = partial(self._batch, device=device, training=training, label_dtype=label_dtype)
        if not self.is_custom:
            return Prepared(batch_of(packed))
        rows = np.arange(len(packed))
        try:
            # A copy if the rows may be needed again, since a transform may work in place.
            return Prepared(batch_of(gather(packed, rows) if self.skips_invalid else packed))
        except WorkerError:
            raise
        except Exception as error:
            if is_out_of_memory(error):  # no row is to blame
                raise
            failing = np.array([_raises(batch_of, gather(packed, rows[[row]])) for row in rows])
            # In training, a run that skips rows must not end because some met on one worker.
            goes_on = self.skips_invalid and self.fits
            is_bug = failing.all() and len(rows) >= _FEWEST_ROWS_OF_A_BUG and not goes_on
            if is_bug or not failing.any():
                raise
            row = to_batch(packed.slice(int(failing.argmax()), 1), label_dtype, torch.device("cpu"))
            if not self.skips_invalid:
                cure = 'mend it, or pass on_invalid="skip" to leave such rows out'
                error.add_note(f"This happens on the row {_shown(row)}; {cure}.")
                raise
            reason = f"{type(error).__name__}: {error}, on the row {_shown(row)}"
        kept = rows[~failing]
        return Prepared(batch_of(gather(packed, kept)) if len(kept) else None, kept, reason)

    def _batch(
        self,
        packed: pa.RecordBatch,
        device: torch.device,
        training: bool,
        label_dtype: torch.dtype,
    ) -> Batch:
        batch = to_batch(packed, self.dtypes.inputs, device, label_dtype)
        if self.collate_fn is not None:
            collated = call_in_mode(self.collate_fn, batch.inputs, training, self._asks_mode[0])
            inputs, target = inputs_and_target(collated, self.needs_target)
            target = to_device(target, device, label_dtype)
            batch = batch._replace(inputs=self._placed(inputs, device), target=target)
        if self.transform is not None:
            if device not in self._devices and tensors_in(batch.inputs):  # and not bytes or text
                move_captured_tensors(self.transform, device)
                if isinstance(self.transform, nn.Module):
                    self.transform.to(device)
                self._devices.add(device)
            forget_sources(batch.inputs)
            call = partial(call_in_mode, self.transform, training=training, asks=self._asks_mode[1])
            if isinstance(batch.inputs, Mapping):
                inputs = self._narrowing(call, batch.inputs)
            else:
                inputs = self._narrowing(lambda only: call(only[0]), {0: batch.inputs})
            batch = batch._replace(inputs=self._placed(inputs, device))
        return with_labels_as_target(batch, label_dtype)

    def _placed(self, inputs: Any, device: torch.device) -> Any:
        """What the user's function made is narrowed only if the next one refuses it."""
        return widened(to_device(inputs, device), self.dtypes.layers[0])

    @cached_property
    def _narrowing(self) -> "Narrowing":
        return Narrowing(self.dtypes.layers[:1], self.transform)

    @cached_property
    def _devices(self) -> set[torch.device]:
        """Those to which the transform's tensors have been brought."""
        return set()

    @cached_property
    def _asks_mode(self) -> tuple[bool, bool]:
        return has_training_parameter(self.collate_fn), has_training_parameter(self.transform)


class Narrowing:
    """Calls a model or a transform with each floating input in the widest dtype that it takes.

    Only a call can tell whether float64 meets an offset or a float32 layer first.
    """

    def __init__(self, dtypes: Sequence[torch.dtype], owner: object) -> None:
        """`dtypes` are widest first. A call that fails leaves `owner` as it was."""
        self._dtypes = dtypes if dtypes[0].itemsize >= 4 else [torch.float32, *dtypes]
        self._modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
        self._choices: dict[tuple[Any, ...], dict[Any, torch.dtype]] = {}

    def __call__(self, function: Callable[[Any], Any], inputs: Mapping[Any, Any]) -> Any:
        keys = tuple(key for key, value in inputs.items() if self.is_wide(value))
        if not keys:
            return function(inputs)
        if keys in self._choices:
            return function(_cast(inputs, self._choices[keys]))
        restore, choice = self._restorer(), {}
        try:
            output = function(map_tensors(torch.clone, inputs))  # it may work in place
        except Exception as error:
            if not _is_about_dtypes(error):
                raise
            restore()
            choice = self._choose(partial(self._takes, function, inputs), keys)
        if choice:
            output = function(_cast(inputs, choice))
        self._choices[keys] = choice
        return output

    def is_wide(self, value: Any) -> bool:
        """Whether it has a tensor that the narrowest layers would refuse."""
        return any(t.is_floating_point() and t.dtype != self._dtypes[-1] for t in tensors_in(value))

    def _choose(self, takes: Callable[[Any], bool], keys: Sequence[Any]) -> dict[Any, torch.dtype]:
        """One dtype for all. Then each input gets back what it can, as a time beside features."""
        *wider, narrowest = self._dtypes
        common = next((dtype for dtype in wider if takes(dict.fromkeys(keys, dtype))), narrowest)
        choice = dict.fromkeys(keys, common)
        for key in keys if len(keys) > 1 else ():
            others = {other: dtype for other, dtype in choice.items() if other != key}
            options = [others, *(others | {key: d} for d in wider if d.itemsize > common.itemsize)]
            choice = next(filter(takes, filter(None, options)), choice)
        return choice

    def _takes(self, function: Callable[[Any], Any], inputs: Any, choice: Any) -> bool:
        restore = self._restorer()
        try:
            with torch.no_grad(), without_our_function_modes():
                function(_cast(map_tensors(torch.clone, inputs), choice))
        except Exception as error:  # any other is left to the real call
            return not _is_about_dtypes(error)
        finally:
            restore()
        return True

    def _restorer(self) -> Callable[[], None]:
        rng_state = RngState.now()
        attributes = [(vars(module), dict(vars(module))) for module in self._modules]
        buffers = [
            (module, name, buffer, buffer.clone())
            for module in self._modules
            for name, buffer in module.named_buffers(recurse=False)
        ]

        def restore() -> None:
            rng_state.restore()
            for current, before in attributes:
                current.update(before)
            for module, name, buffer, value in buffers:
                buffer.data = value
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)

        return restore


def _cast(inputs: Mapping[Any, Any], dtypes: Mapping[Any, torch.dtype]) -> dict[Any, Any]:
    return {k: to_device(v, None, dtypes[k]) if k in dtypes else v for k, v in inputs.items()}


def _is_about_dtypes(error: Exception) -> bool:
    return "type" in str(error)


def has_training_parameter(function: Any) -> bool:
    try:
        return function is not None and "training" in inspect.signature(function).parameters
    except ValueError:  # a builtin
        return False


def call_in_mode(function: Callable[..., Any], value: Any, training: bool, asks: bool) -> Any:
    if isinstance(function, nn.Module):
        function.train(training)
    return function(value, training=training) if asks else function(value)


def inputs_and_target(collated: Any, needs_target: bool) -> tuple[Any, Any]:
    if isinstance(collated, Mapping) and all(isinstance(key, str) for key in collated):
        return collated, collated.get("labels")
    if isinstance(collated, tuple | list) and len(collated) == 2:
        return collated[0], collated[1]
    if isinstance(collated, Tensor) and not needs_target:
        return collated, None
    raise WorkerError(
        f"collate_fn returned {reprlib.repr(collated)}; return (inputs, target), or a mapping of "
        'the model\'s keyword arguments whose "labels" is the target.'
    )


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
