"""Dates and times as people write them.

They are rewritten in ISO order and cast. Spark's pattern parser is kept for a pattern that the
user gives, since it raises on near misses in some sessions and returns null in others.
"""

import re

from sparkopt.tables.reading import sql
from sparkopt.tables.reading.options import DAY_FIRST, MONTH_FIRST

CERTAIN, EITHER, SHORT_YEAR, PATTERN = "date", "either order", "short year", "pattern"
SHAPES = frozenset({CERTAIN, DAY_FIRST, MONTH_FIRST, EITHER, SHORT_YEAR, PATTERN})

_MONTHS = "janfebmaraprmayjunjulaugsepoctnovdec"
_MONTH_START = f"(?i:{'|'.join(re.findall('...', _MONTHS))})"
_MONTH = _MONTH_START + r"[a-zA-Z]{0,6}\.?"
_DAY = r"(\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR_FIRST = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
_YEAR_LAST = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_DAY_NAME = rf"{_DAY}[- /]?{_MONTH}[- /,]*(\d{{4}})"
_NAME_DAY = rf"{_MONTH}[- ]{_DAY}[- ,]+(\d{{4}})"
_TIME = (
    r"(?:(?:T|,? +)\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AaPp][Mm]|Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?"
)
_FULL = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_DAY_NAME}|{_NAME_DAY}){_TIME}"
_SHORT = rf"(?:\d\d?/\d\d?/|\d\d\.[01]\d\.|\d\d?[- ]{_MONTH}[- ])\d\d{_TIME}"
LIKELY = f"{_FULL}|{_SHORT}"


def is_date(text: str) -> bool:
    return bool(re.fullmatch(LIKELY, text))


def order_of(date_format: str | None) -> str | None:
    """The order of day and month that `read.date_format` asks for."""
    if re.match(rf"{DAY_FIRST}$|dd?\W+MM?\W+y", date_format or ""):
        return DAY_FIRST
    return MONTH_FIRST if re.match(rf"{MONTH_FIRST}$|MM?\W+dd?\W+y", date_format or "") else None


def pattern_of(date_format: str | None) -> str | None:
    return None if date_format in (DAY_FIRST, MONTH_FIRST) else date_format


def parse(cell: str, order: str) -> str:
    """The timestamp that `cell` spells, or null."""
    month = f"(instr('{_MONTHS}', lower({sql.extract(cell, f'({_MONTH_START})')})) + 2) div 3"
    named = f"concat('$2$4-', {month}, '-$1$3')"
    text = f"regexp_replace({cell}, {sql.literal(f'^(?:{_DAY_NAME}|{_NAME_DAY})')}, {named})"
    text = sql.replace(text, f"^{_YEAR_LAST}", "$3-$2-$1" if order == DAY_FIRST else "$3-$1-$2")
    text = sql.replace(sql.replace(text, f"^{_YEAR_FIRST}", "$1-$2-$3"), r",? +(?=\d+:)", " ")
    hour = sql.extract(cell, r"(\d+):")
    hour = f"try_cast({hour} as int) % 12 + if(lower({cell}) like '%pm', 12, 0)"
    clock = sql.literal(r"\d+(:.*?) ?[AaPp][Mm]$")
    text = f"regexp_replace({text}, {clock}, concat(coalesce({hour}, 0), '$1'))"
    text = sql.replace(text, r"(?<=[T ])(\d+:\d\d)(?![:\d])", "$1:00")  # a zone needs seconds
    return f"try_cast({text} as timestamp)"


def parse_iso(cell: str) -> str:
    return f"try_cast({cell} as timestamp)"


def parse_pattern(cell: str, pattern: str) -> str:
    """The timestamp that `cell` spells in the user's pattern, or null."""
    tokens = [match[0] for match in re.finditer(r"'[^']*'|([a-zA-Z])\1*|.", pattern)]
    gate = "".join(map(_token_pattern, tokens))
    # With separators, "dd/MM" should also take 1/2, which Spark's parser would refuse.
    lenient = re.sub(r"(?<![a-zA-Z])([dMHh])\1(?![a-zA-Z])", r"\1", pattern)
    return f"if({sql.matches(cell, gate)}, try_to_timestamp({cell}, {sql.literal(lenient)}), null)"


def _token_pattern(token: str) -> str:
    if re.fullmatch(r"y{2,}", token):
        return rf"\d{{{len(token)}}}"
    if re.fullmatch(r"[dMHhms]{1,2}", token):
        return r"\d\d?"
    if token in "[]":
        return "(?:" if token == "[" else ")?"
    return ".+" if token.isalpha() else re.escape(token.strip("'"))


def shape(cell: str) -> str:
    """The shape of a `LIKELY` cell, or null for a day that does not exist."""
    day, month = parse(cell, DAY_FIRST), parse(cell, MONTH_FIRST)
    first, second = (f"try_cast({sql.extract(cell, p)} as int)" for p in (r"^(\d+)", r"\D(\d+)"))
    branches = [
        (sql.matches(cell, _SHORT), f"'{SHORT_YEAR}'"),
        (f"coalesce({day}, {month}) is null", "null"),
        (f"not {sql.matches(cell, _YEAR_LAST + _TIME)} or {first} = {second}", f"'{CERTAIN}'"),
        (f"{first} > 12", f"'{DAY_FIRST}'"),
        (f"{second} > 12", f"'{MONTH_FIRST}'"),
    ]
    return sql.case(branches, f"'{EITHER}'")


def is_iso(cell: str) -> str:
    """Whether `cell` is a date that needs no rewriting."""
    spelling = sql.matches(cell, r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?Z?)?")
    return f"{spelling} and {parse_iso(cell)} is not null"
