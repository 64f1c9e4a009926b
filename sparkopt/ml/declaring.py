"""Declaring a Spark ML Param, with its getter and setter, in two lines."""

from collections.abc import Callable
from typing import Any

from pyspark.ml.param import Param, Params


def declare(name: str, converter: Callable[[Any], Any], doc: str) -> Param[Any]:
    return Param(Params._dummy(), name, doc, converter)


def getter(param: Param[Any]) -> Callable[..., Any]:
    def get(self: Params) -> Any:
        return value_of(self, param.name)

    get.__doc__ = f"Gets {param.name}: {param.doc}"
    return get


def setter(param: Param[Any]) -> Callable[..., Any]:
    def set_(self: Params, value: Any) -> Params:
        return self._set(**{param.name: value})

    set_.__doc__ = f"Sets {param.name}: {param.doc}"
    return set_


def accessors(param: Param[Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return getter(param), setter(param)


def value_of(owner: Params, name: str) -> Any:
    """A Param's value, or None if it has none."""
    return owner.getOrDefault(name) if owner.isDefined(name) else None


def instance_of(kind: Any, description: str) -> Callable[[Any], Any]:
    """A converter that only checks. Spark expects a TypeError, and adds the Param's name to it."""

    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"Expected {description}, not {value!r}")
        return value

    return check
