"""Optimizers for callers that have only a name and plain values: configs and Spark ML Params."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from sparkopt.optim import BMUF, KFAC, LARS, NTASGD, NovoGrad

_PLAIN: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adamw": torch.optim.AdamW,
    "lars": LARS,
    "novograd": NovoGrad,
    "ntasgd": NTASGD,
}
_WRAPPERS: dict[str, Callable[..., Any]] = {"bmuf": BMUF, "kfac": KFAC}
_NOT_OPTIONS = {"params", "model", "optimizer", "process_group", "buffers", "shared_norm"}

OPTIMIZER_NAMES = (*_PLAIN, *_WRAPPERS)


class Optimization(NamedTuple):
    """What `Trainer` takes as `optimizer` and `preconditioner`."""

    optimizer: torch.optim.Optimizer
    preconditioner: KFAC | None = None


def make_optimizer(name: str, model: nn.Module, /, **options: Any) -> Optimization:
    """Build the optimizer called `name`, with its class's defaults for the options not given.

    "bmuf" and "kfac" wrap the optimizer named by the option `inner`, "sgd" unless given. They take
    their own options and pass the others on, so `lr` is always the rate of the steps taken.
    """
    check_name(name, OPTIMIZER_NAMES, "optimizer")
    if name in _PLAIN:
        _check_options(name, options, _defaults(_PLAIN[name]))
        return Optimization(_make_plain(name, model, options))

    inner_name = options.pop("inner", "sgd")
    check_name(inner_name, _PLAIN, "inner optimizer")
    inner_defaults = _defaults(_PLAIN[inner_name])
    known = {**_defaults(_WRAPPERS[name]), **inner_defaults, "inner": inner_name}
    _check_options(name, options, known)
    passed_on = {key: options.pop(key) for key in inner_defaults if key in options}
    inner = _make_plain(inner_name, model, passed_on)
    if name == "bmuf":
        return Optimization(BMUF(inner, **options))
    return Optimization(inner, KFAC(model, lr=inner.defaults["lr"], **options))


def check_name(name: object, known: Iterable[str], what: str) -> None:
    """Refuse a name that is not known, in one line that offers the nearest."""
    choices = list(known)
    if name in choices:
        return
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    if nearest:
        raise ValueError(f"unknown {what} {name!r}: did you mean {by_folded[nearest[0]]!r}?")
    raise ValueError(f"unknown {what} {name!r}: choose from {', '.join(choices) or 'none'}")


def _make_plain(name: str, model: nn.Module, options: dict[str, Any]) -> torch.optim.Optimizer:
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
    if name == "lars":
        return LARS.for_module(model, **options)
    return _PLAIN[name](model.parameters(), **options)


def _defaults(constructor: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    return {p.name: p.default for p in parameters if p.name not in _NOT_OPTIONS}


def _check_options(name: str, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Constructors check ranges but not types, and would take `nesterov="no"` for true."""
    for key, value in options.items():
        check_name(key, defaults, f"{name} option")
        expected = _type_in_words(defaults[key])
        if expected is not None and _type_in_words(value) != expected:
            raise ValueError(f"{name} option {key} must be {expected}, not {value!r}")


def _type_in_words(value: object) -> str | None:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    if isinstance(value, tuple | list) and len(value) == 2:
        return "a pair of numbers" if all(isinstance(v, int | float) for v in value) else None
    return None
