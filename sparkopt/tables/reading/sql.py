"""Pieces of Spark SQL.

Expressions here are SQL text, since a `Column` costs several calls into the JVM and a file may
have thousands of columns. Spark also plans and compiles each expression slowly, so columns that are
treated alike are kept in one array, to which `transform` applies one expression.
"""

import re
from collections.abc import Iterable
from itertools import groupby


def literal(text: str) -> str:
    if re.fullmatch(r"[\w .,:;/-]*", text, re.ASCII):
        return f"'{text}'"
    # Hexadecimal means the same whatever the session's settings for escapes and variables.
    return f"cast(X'{text.encode().hex()}' as string)"


def double(number: float) -> str:
    return f"{float(number)!r}D"


def doubles(numbers: Iterable[float]) -> str:
    """An array, as one constant that costs Spark no more to plan than one number."""
    text = ",".join(repr(float(number)) for number in numbers)
    return f"cast(split({literal(text)}, ',') as array<double>)"


def array(values: Iterable[str]) -> str:
    """Neighbours in another array, such as `x[4]` and `x[5]`, are taken from it as one slice."""

    def source(place_and_value: tuple[int, str]) -> tuple[str, int] | None:
        element = re.fullmatch(r"(\w+)\[(\d+)\]", place_and_value[1])
        return (element[1], int(element[2]) - place_and_value[0]) if element else None

    parts = []
    for key, group in groupby(enumerate(values), source):
        places, run = zip(*group, strict=True)
        if key is None:
            parts.append(f"array({', '.join(run)})")
        else:
            parts.append(f"slice({key[0]}, {key[1] + places[0] + 1}, {len(run)})")
    return f"concat({', '.join(parts)})"


def is_in(value: str, choices: Iterable[str]) -> str:
    return f"{value} in ({', '.join(map(literal, choices)) or 'null'})"


def matches(value: str, pattern: str) -> str:
    whole = rf"\A(?:{pattern})\z"
    return f"{value} rlike {literal(whole)}"


def replace(value: str, pattern: str, replacement: str = "") -> str:
    return f"regexp_replace({value}, {literal(pattern)}, {literal(replacement)})"


def extract(value: str, pattern: str) -> str:
    return f"regexp_extract({value}, {literal(pattern)}, 1)"


def translate(value: str, old: str, new: str) -> str:
    return f"translate({value}, {literal(old)}, {literal(new)})" if old else value


def case(branches: Iterable[tuple[str, str]], otherwise: str) -> str:
    whens = " ".join(f"when {condition} then {result}" for condition, result in branches)
    return f"case {whens} else {otherwise} end"
