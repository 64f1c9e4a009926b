"""One pass over all the rows, which sorts every cell of text by its shape.

The cells are exploded into one column first, so the query is the same size for any width.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sparkopt.job.reading import dates, numbers, sql
from sparkopt.job.reading.options import ReadOptions

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "N/a", "na", "<NA>", "NaN", "nan", "NAN", "NaT", "null", "NULL"}
    | {"Null", r"\N", "#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
)
# Missing among numbers and dates, but a category among words.
PLACEHOLDERS = frozenset({"-", "--", "–", "—", ".", "..", "None", "none", "nil", "n.a.", "N.A."})
BOOLEANS = ("true", "false")

# What a row is.
DATA, EMPTY, HEADING, MALFORMED, TOTAL = "data", "empty", "heading", "malformed", "total"
# Shapes of a cell, besides those of numbers and dates.
ABSENT, PLACEHOLDER, BOOLEAN, TEXT = "absent", "placeholder", "boolean", "text"
# Variants of a shape. That of an uncommon number is its unit.
COMMON, GARBLED, DECOMPOSED = "common", "garbled", "decomposed"


@dataclass(frozen=True)
class Rows:
    """A source before typing. `frame` has `status`, `raw` and the columns c0, c1, ..."""

    frame: DataFrame
    names: Sequence[str]
    text: Sequence[int]
    """The columns that hold text still to be typed."""
    notes: Sequence[str] = ()
    decimal: str | None = "."
    """How to read 1.234 when no other number settles it."""


@dataclass(frozen=True)
class Group:
    """The cells of one column that have the same shape."""

    shape: str
    variant: str
    timed: bool
    size: int
    first: str
    last: str


@dataclass
class Census:
    rows: dict[str, Group] = field(default_factory=dict)
    columns: dict[int, list[Group]] = field(default_factory=lambda: defaultdict(list))
    taken: bool = True
    """False where there was no text to type, and so no pass over the rows."""

    def count(self, *statuses: str) -> int:
        return sum(self.rows[status].size for status in statuses if status in self.rows)

    def garbled(self) -> str | None:
        """A cell with bytes that could not be decoded."""
        groups = (group for groups in self.columns.values() for group in groups)
        return next((group.first for group in groups if group.variant == GARBLED), None)


def kept(options: ReadOptions) -> tuple[str, ...]:
    return (DATA,) if options.totals == "skip" else (DATA, TOTAL)


def missing_spellings(options: ReadOptions) -> list[str]:
    return sorted(MISSING if options.missing is None else {"", *options.missing})


def trimmed(cell: str) -> str:
    padding = sql.literal(" \t\r\n\0\xa0\u202f\u200b\u3000\ufeff")
    return f"btrim({cell}, {padding})"


def respaced(cell: str) -> str:
    """`cell` with plain spaces for no-break ones."""
    return sql.replace(cell, r"[\xa0\u202f]", " ")


def take_census(rows: Rows, options: ReadOptions) -> Census:
    from pyspark.sql.functions import expr

    cells = ", ".join(["''", *(f"c{index}" for index in rows.text)])
    exploded = f"posexplode(if({sql.is_in('status', kept(options))}, array({cells}), array('')))"
    numeric = sql.matches("rare", numbers.LIKELY)
    groups = (
        rows.frame.selectExpr("status", "raw", f"{exploded} as (place, cell)")
        .selectExpr("place", "status", f"{trimmed('if(place = 0, raw, cell)')} as cell")
        .selectExpr("place", "cell", f"if(place = 0, status, {_quick_shape(options)}) as quick")
        .selectExpr("*", f"if(quick is null, {respaced('cell')}, null) as rare")
        .selectExpr("*", f"if({numeric}, {numbers.bare('rare')}, null) as bare")
        .selectExpr("place", "cell", "quick", "rare", f"coalesce(quick, {_rare_shape()}) as shape")
        .selectExpr(
            "place",
            "shape",
            f"{_variant()} as variant",
            f"{sql.is_in('shape', sorted(dates.SHAPES))} and contains(cell, ':') as timed",
            # Strings cannot be aggregated by hashing, so they are kept short for the sort.
            "left(cell, 200) as cell",
        )
        .groupBy("place", "shape", "variant", "timed")
    )
    census = Census()
    summary = groups.agg(expr("count(*)"), expr("min(cell)"), expr("max(cell)")).collect()
    for place, shape, variant, timed, size, first, last in sorted(summary, key=str):
        group = Group(shape, variant, bool(timed), size, first or "", last or "")
        if place == 0:
            census.rows[shape] = group
        else:
            census.columns[rows.text[place - 1]].append(group)
    return census


def _quick_shape(options: ReadOptions) -> str:
    """The shape of a cell with a common spelling, or null."""
    tests = {ABSENT: f"cell is null or {sql.is_in('cell', missing_spellings(options))}"}
    if pattern := dates.pattern_of(options.date_format):
        tests[dates.PATTERN] = f"{dates.parse_pattern('cell', pattern)} is not null"
    tests |= {shape: sql.matches("cell", p) for shape, p in numbers.COMMON.items()}
    tests[dates.CERTAIN] = dates.is_iso("cell")
    tests[BOOLEAN] = sql.is_in("lower(cell)", BOOLEANS)
    if options.missing is None:
        tests[PLACEHOLDER] = sql.is_in("cell", sorted(PLACEHOLDERS))
    return sql.case([(test, f"'{shape}'") for shape, test in tests.items()], "null")


def _rare_shape() -> str:
    branches = [
        (sql.matches("rare", dates.LIKELY), dates.shape("rare")),
        ("bare is not null", numbers.shape("bare")),
    ]
    return f"{sql.case(branches, 'null')}, '{TEXT}'"


def _variant() -> str:
    combining, replacement = sql.literal(r"[\u0300-\u036f\u3099\u309a]"), sql.literal("\ufffd")
    branches = [
        (sql.is_in("shape", (ABSENT, PLACEHOLDER)), "coalesce(cell, '')"),
        ("quick is not null", f"'{COMMON}'"),
        (sql.is_in("shape", sorted(numbers.SHAPES)), numbers.unit("rare")),
        (f"contains(rare, {replacement})", f"'{GARBLED}'"),
        (f"rare rlike {combining}", f"'{DECOMPOSED}'"),
    ]
    return sql.case(branches, "''")
