"""The user's code, as it travels to workers, and the one way in which it is called."""

import inspect
import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from sparkopt.errors import WorkerError
from sparkopt.optim import wire
from sparkopt.worker.tensors import Batch

Measure = Callable[[Any, Any], Any]  # a loss or a metric

PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Program:
    model: nn.Module
    loss: Measure | None = None
    metrics: Mapping[str, Measure] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    precision: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that floating data takes."""
        tensors = (*self.model.parameters(), *self.model.buffers())
        return next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)

    def check(self) -> None:
        functions = {"loss": self.loss, **self.metrics}
        if self.transform is not None:
            functions["transform"] = self.transform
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

    def forward(self, inputs: Any, device: torch.device, training: bool) -> Any:
        if self.transform is not None:
            if isinstance(self.transform, nn.Module):
                self.transform.train(training)
            keywords = {"training": training} if self._transform_asks_mode else {}
            inputs = self.transform(inputs, **keywords)
            inputs = self._place(inputs, device)
        if isinstance(inputs, Mapping):
            return self.model(**inputs)
        return self.model(*inputs) if isinstance(inputs, tuple) else self.model(inputs)

    @cached_property
    def _transform_asks_mode(self) -> bool:
        try:
            return "training" in inspect.signature(self.transform).parameters  # type: ignore[arg-type]
        except ValueError:  # a builtin
            return False

    def _place(self, value: Any, device: torch.device) -> Any:
        if isinstance(value, Tensor):
            return value.to(device, self.dtype if value.is_floating_point() else None)
        if isinstance(value, Mapping):
            return {key: self._place(item, device) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(self._place(item, device) for item in value)
        return value


def pack_for_workers(value: object) -> bytes:
    """Pickle by value whatever was defined in a notebook or a script, with tensors on the CPU."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, Tensor) and part.device.type != "cpu":
                on_cpu = wire.dumps(part.detach())
                if isinstance(part, nn.Parameter):
                    return _load_parameter, (on_cpu, part.requires_grad)
                return wire.loads, (on_cpu,)
            return super().reducer_override(part)

    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(value)
    except Exception as error:
        raise ValueError(
            "the model, loss, transform, metrics and optimizer must be picklable, and must not "
            f"use the SparkSession or a DataFrame ({error})"
        ) from error
    return buffer.getvalue()


def _load_parameter(data: bytes, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(wire.loads(data), requires_grad)


def total_and_count(measure: Measure, output: Any, batch: Batch) -> tuple[Tensor, Tensor | float]:
    """Call a loss or a metric, and turn any of its three forms into a sum and a count."""
    value = _call(measure, output, batch.target)
    paired = isinstance(value, tuple | list)
    if batch.weight is not None and (paired or _widened(value).dim() == 0):
        raise WorkerError(
            "With a weight column, the loss and the metrics must return one value per row; "
            'pass reduction="none".'
        )
    if paired:
        total, count = value
        count = count.detach().reshape(()) if isinstance(count, Tensor) else float(count)
        return _widened(total).reshape(()), count
    value = _widened(value)
    if value.dim() == 0:
        return value * batch.rows, batch.rows
    if len(value) != batch.rows:
        raise WorkerError(
            f"A loss or metric returned the shape {list(value.shape)} for {batch.rows} rows; "
            "return the mean, one value per row, or (sum, count)."
        )
    per_row = value.reshape(batch.rows, -1).mean(dim=1)
    if batch.weight is None:
        return per_row.sum(), batch.rows
    return (per_row * batch.weight).sum(), batch.weight.sum()


def _call(measure: Measure, output: Any, target: Tensor) -> Any:
    """Keep [rows, 1] against [rows] from broadcasting to [rows, rows].

    The target is reshaped only on evidence, since the function may squeeze the output itself.
    """
    shapes = (output.shape, target.shape) if isinstance(output, Tensor) else ((), ())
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


def _widened(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.as_tensor(value, dtype=torch.float64)
    return value if value.dtype in (torch.float32, torch.float64) else value.float()


def accuracy(output: Any, batch: Batch) -> tuple[Tensor, Tensor] | None:
    """Hits and their count, if this is classification; negative targets are ignored ones."""
    target = batch.target
    if not isinstance(output, Tensor) or target.is_floating_point() or output.dim() < 2:
        return None
    if (output.shape[0], *output.shape[2:]) == target.shape and output.shape[1] > 1:
        predicted = output.argmax(dim=1)
    elif output.shape[:-1] == target.shape and output.shape[-1] > 1:
        predicted = output.argmax(dim=-1)
    else:
        return None
    counted = (target >= 0).reshape(batch.rows, -1).double()
    if batch.weight is not None:
        counted = counted * batch.weight[:, None]
    return (counted * (predicted == target).reshape(batch.rows, -1)).sum(), counted.sum()
