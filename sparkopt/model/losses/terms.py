"""The sums and means that a loss is made of, seen as it calls torch."""

import os
import sys
import traceback
from collections.abc import Callable, Hashable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparkopt.compat.torch_internals import version_of
from sparkopt.devices.transfers import forget_sources
from sparkopt.model.losses.measured import Called, Measure, Term, call_unwatched

REDUCTIONS = {torch.sum: "sum", Tensor.sum: "sum", torch.mean: "mean", Tensor.mean: "mean"}
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_NOT_THE_USERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


Replace = Callable[[Hashable, Term], Tensor]
"""Gives what the loss goes on with in place of a term."""


class Terms(TorchFunctionMode):
    """Finds the terms, however they are called. A module and a lambda both end in a function.

    Attributes:
        found: The terms. A key is the same on every worker that takes the same path.
        path: Every function of torch that a loss called. In a model it stays empty, and only
            torch's losses count as terms.
    """

    def __init__(self, in_model: bool = False, replace: Replace | None = None) -> None:
        self._in_model, self._replace = in_model, replace
        self._caller = id(sys._getframe(1))  # the frame itself would keep the pass's tensors alive
        self.found: dict[Hashable, Term] = {}
        self.path: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._in_model:
            self.path.append(func)
        if func == _GET_DATA:
            forget_sources(args[0])
        if kwargs and "reduction" in kwargs:
            result, reduction = func(*args, **kwargs), _reduction_of_loss(func, kwargs)
        else:
            result = func(*args, **kwargs) if kwargs else func(*args)
            reduction = None if self._in_model or not args else REDUCTIONS.get(func)
        if reduction is None:
            return result
        key = self._line_of_call() if self._in_model else len(self.path)
        term = Term(result, version_of(result), func, args, kwargs or {}, reduction)
        if self._replace is not None:
            result = self._replace(key, term)
            term = term._replace(value=result, version=version_of(result))
        self.found[key] = term
        return result

    def _line_of_call(self) -> Hashable:
        """Not its place among the calls, since a model may skip a term that has no rows."""
        frames = (frame for frame, _ in traceback.walk_stack(None))
        callers = [
            (frame.f_code.co_qualname, frame.f_lasti)
            for frame in takewhile(lambda frame: id(frame) != self._caller, frames)
            if not frame.f_code.co_filename.startswith(_NOT_THE_USERS)
        ]
        keys = ((tuple(callers), repeat) for repeat in count())
        return next(key for key in keys if key not in self.found)


def call(measure: Measure, output: Any, target: Any, replace: Replace | None = None) -> Called:
    watched = Terms(replace=replace)

    def watch(*arguments: Any) -> Any:
        watched.found, watched.path = {}, []  # of a first call, with a target of the wrong shape
        with watched:
            return measure(*arguments)

    return Called(call_unwatched(watch, output, target), watched.found, watched.path)


def _reduction_of_loss(function: Any, options: dict[str, Any]) -> str | None:
    if function.__module__ != F.__name__ or options.get("reduce") is False:
        return None
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return "sum" if options.get("size_average") is False else "mean"
    return None if options["reduction"] == "none" else options["reduction"]


def standing_in(local: Tensor, value: Tensor, factor: float) -> Tensor:
    """A tensor that has this `value`, and gives `local` its gradient times `factor`."""
    return _StandIn.apply(local, value, factor) if local.requires_grad and factor else value


class _StandIn(torch.autograd.Function):
    """It saves no tensor, so gradient checkpointing can run the same code again without it."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, value: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.factor, None, None
