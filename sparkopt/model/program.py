"""The user's model and functions, as they travel to the workers."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from sparkopt.data.tensors import Dtypes
from sparkopt.model.losses import Measure
from sparkopt.model.metric_objects import is_metric_object
from sparkopt.model.pickling import float_dtypes_in, move_captured_tensors
from sparkopt.model.preparation import Preparation

PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Program:
    """A model, with the functions that come before it and after it."""

    model: nn.Module
    loss: Measure | None = None  # None if the model returns its own
    metrics: Mapping[str, Any] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    precision: str | None = None
    collate_fn: Callable[..., Any] | None = None
    skips_invalid: bool = False
    fits: bool = True  # or only predicts
    needs_target: bool = False  # since there is a label column
    may_pad: bool = False  # since there is `pad`, a `collate_fn` or a `transform`
    build: Callable[[], nn.Module] | None = None  # until a worker has called it, `model` is empty

    @classmethod
    def of(cls, model: Any, *fields: Any, **more: Any) -> "Program":
        """`model` may be the function that builds it."""
        if isinstance(model, nn.Module) or not callable(model):
            return cls(model, *fields, **more)
        return replace(cls(nn.Module(), *fields, **more), build=model)

    @property
    def roots(self) -> dict[str, nn.Module]:
        """The modules that can have parameters and state, by the prefix of their names."""
        parts = {"": self.model, "<loss>": self.loss, "<transform>": self.transform}
        return {prefix: part for prefix, part in parts.items() if isinstance(part, nn.Module)}

    @cached_property
    def preparation(self) -> Preparation:
        options = self.skips_invalid, self.fits, self.needs_target
        return Preparation(self.dtypes(), self.collate_fn, self.transform, *options)

    def dtypes(self) -> Dtypes:
        """Rows are as wide as any tensor that they may meet, such as an offset to subtract."""
        layers, in_model = _layer_dtypes(self.model), float_dtypes_in(self.model)
        inputs = _widest(torch.float32, *layers, *in_model, *float_dtypes_in(self.transform))
        labels = _widest(torch.float32, *layers, *(float_dtypes_in(self.loss) or in_model))
        return Dtypes(inputs, labels, tuple(layers))

    def check(self) -> None:
        optional = {"loss": self.loss, "transform": self.transform, "collate_fn": self.collate_fn}
        functions = {k: f for k, f in optional.items() if f is not None}
        functions |= {k: f for k, f in self.metrics.items() if not is_metric_object(f)}
        for name, function in functions.items():
            if not callable(function):
                raise ValueError(f"{name} must be callable, not {function!r}")
        if taken := self.metrics.keys() & {"loss", "rows"}:
            raise ValueError(f"a metric cannot be named {taken.pop()!r}")

    def to(self, device: torch.device, is_sharded: bool = False) -> "Program":
        """Most transforms are left to `Preparation`, which sees where their inputs are.

        The weights of a model that `is_sharded` next are left too, since they would not fit.
        """
        staying = [p for p in self.model.parameters() if p.dim()] if is_sharded else []
        move_captured_tensors((self.model, self.loss, self.metrics), device, staying)
        for part in (None if is_sharded else self.model, self.loss, *self.metrics.values()):
            if isinstance(part, nn.Module):
                part.to(device)
        if isinstance(transform := self.transform, nn.Module):
            scripted = (isinstance(m, torch.jit.ScriptModule) for m in transform.modules())
            if any(scripted) or list(transform.parameters()):
                transform.to(device)
        return self

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return autocast(device, self.precision)


def autocast(device: torch.device, precision: str | None) -> AbstractContextManager[Any]:
    dtype = PRECISIONS[precision]
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def _layer_dtypes(model: nn.Module) -> list[torch.dtype]:
    """The floating dtypes of its parameters, or else of its buffers, widest first."""
    for tensors in (model.parameters(), model.buffers()):
        if dtypes := dict.fromkeys(t.dtype for t in tensors if t.is_floating_point()):
            return sorted(dtypes, key=lambda dtype: -dtype.itemsize)
    return [torch.get_default_dtype()]


def _widest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: dtype.itemsize)
