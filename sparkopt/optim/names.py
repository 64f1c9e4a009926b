"""Optimizers for callers that have only a name and plain values: configs and Spark ML Params.

A row in `OPTIMIZERS` gives a class to the job, the estimators and the shared tests. Its options,
their defaults and their types are read from its constructor.
"""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from sparkopt.optim import BMUF, KFAC, LAMB, LARS, NTASGD, NovoGrad


class Optimization(NamedTuple):
    """What `Trainer` takes as `optimizer` and `preconditioner`."""

    optimizer: Optimizer
    preconditioner: KFAC | None = None


class Wrapper(NamedTuple):
    """An algorithm that leaves the steps to an inner optimizer."""

    kind: type[Optimizer]
    build: Callable[[nn.Module, Optimizer, Mapping[str, Any]], Optimization]


def _bmuf(model: nn.Module, inner: Optimizer, options: Mapping[str, Any]) -> Optimization:
    return Optimization(BMUF(inner, **options))


def _kfac(model: nn.Module, inner: Optimizer, options: Mapping[str, Any]) -> Optimization:
    return Optimization(inner, KFAC(model, lr=inner.defaults["lr"], **options))


OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": SGD,
    "adamw": AdamW,
    "lars": LARS,
    "lamb": LAMB,
    "novograd": NovoGrad,
    "ntasgd": NTASGD,
}
WRAPPERS = {"bmuf": Wrapper(BMUF, _bmuf), "kfac": Wrapper(KFAC, _kfac)}
OPTIMIZER_NAMES = (*OPTIMIZERS, *WRAPPERS)

_NOT_OPTIONS = {"params", "model", "optimizer", "process_group", "buffers", "shared_norm"}


def make_optimizer(name: str, model: nn.Module, /, **options: Any) -> Optimization:
    """Build the optimizer called `name`, with its class's defaults for the options not given.

    A wrapper goes around the optimizer named by the option `inner`. It takes its own options and
    passes the others on, so `lr` is always the rate of the steps taken.
    """
    check_name(name, OPTIMIZER_NAMES, "optimizer")
    defaults = default_options(name)
    if name in OPTIMIZERS:
        _check_options(name, options, defaults)
        return Optimization(_build(OPTIMIZERS[name], model, options))

    inner_name = options.pop("inner", defaults["inner"])
    check_name(inner_name, OPTIMIZERS, "inner optimizer")
    inner_defaults = default_options(inner_name)
    _check_options(name, options, defaults | inner_defaults)
    passed_on = {key: options.pop(key) for key in inner_defaults if key in options}
    return WRAPPERS[name].build(model, _build(OPTIMIZERS[inner_name], model, passed_on), options)


def default_options(name: str) -> dict[str, Any]:
    """The options of the optimizer called `name`, without those that a wrapper passes on."""
    if name in WRAPPERS:
        return _defaults(WRAPPERS[name].kind) | {"inner": "sgd"}
    kind = OPTIMIZERS[name]
    return _defaults(kind) | (_defaults(kind.for_module) if hasattr(kind, "for_module") else {})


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


def _build(kind: Callable[..., Optimizer], model: nn.Module, options: dict[str, Any]) -> Optimizer:
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
    if hasattr(kind, "for_module"):  # the class has its own way to group a model's parameters
        return kind.for_module(model, **options)
    return kind(model.parameters(), **options)


def _defaults(constructor: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    return {
        p.name: p.default
        for p in parameters
        if p.name not in _NOT_OPTIONS and p.kind is not p.VAR_KEYWORD
    }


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
