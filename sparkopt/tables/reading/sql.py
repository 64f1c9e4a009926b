"""Pieces of Spark SQL.

Expressions here are SQL text, since a `Column` costs several calls into the JVM and a file may
have thousands of columns. Spark also plans and compiles each expression slowly, so columns that are
treated alike are kept in one array, to which `transform` applies one expression.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

_LONGEST_PLAIN = 1500  # characters of SQL, which are about a hundred columns


def literal(text: str) -> str:
    if re.fullmatch(r"[\w .,:;/-]*", text, re.ASCII):
        return f"'{text}'"
    # Hexadecimal means the same whatever the session's settings for escapes and variables.
    return f"cast(X'{text.encode().hex()}' as string)"


def double(number: float) -> str:
    return f"{float(number)!r}D"


def constants(numbers: Iterable[float], kind: str = "double") -> str:
    """An array that costs Spark no more to plan than one number."""
    return f"cast(split({literal(','.join(map(str, numbers)))}, ',') as array<{kind}>)"


def gather(source: str, indices: Iterable[int]) -> str:
    """These elements of an array. It gets a name first, or Spark might compute it for each one."""
    chosen = f"transform({constants(indices, 'int')}, index -> source[index])"
    return f"transform(array({source}), source -> {chosen})[0]"


def array(values: Iterable[str]) -> str:
    """Neighbours that are elements of one array, as `x[4]` and `x[7]` are, are gathered at once."""
    parts = []
    matched = ((value, re.fullmatch(r"(\w+)\[(\d+)\]", value)) for value in values)
    for source, run in groupby(matched, lambda pair: pair[1] and pair[1][1]):
        if source:
            parts.append(gather(source, (int(element[2]) for _, element in run if element)))
        else:
            parts.append(f"array({', '.join(value for value, _ in run)})")
    return f"concat({', '.join(parts)})"


def wide(columns: Sequence[str]) -> Sequence[str]:
    """For `selectExpr`. Many columns go through a generator, which Spark does not compile.

    It would merge a plain projection with the next into one Java method, and run out of memory.
    """
    is_wide = sum(map(len, columns)) > _LONGEST_PLAIN
    return [f"inline(array(struct({', '.join(columns)})))"] if is_wide else columns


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
