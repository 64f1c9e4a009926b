"""One pass over all the rows, which sorts every cell of text by its shape.

The cells are exploded into one column first, so the query is the same size for any width.
Equal cells are then counted together, so the costly tests run once for each distinct value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sparkopt.tables.reading import dates, numbers, sql
from sparkopt.tables.reading.options import MISSING, ReadOptions

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# Missing among numbers and dates, but a category among words.
PLACEHOLDERS = frozenset({"-", "--", "–", "—", ".", "..", "None", "none", "nil", "n.a.", "N.A."})
BOOLEANS = ("true", "false")

# What a row is.
DATA, EMPTY, HEADING, MALFORMED, TOTAL = "data", "empty", "heading", "malformed", "total"
# Shapes of a cell, besides those of numbers and dates.
ABSENT, PLACEHOLDER, BOOLEAN, TEXT = "absent", "placeholder", "boolean", "text"
# Variants of a shape. That of an uncommon number is its unit.
COMMON, GARBLED, DECOMPOSED = "common", "garbled", "decomposed"

_LONG = 100
_COMBINING = r"\u0300-\u036f\u3099\u309a"


@dataclass(frozen=True)
class RawRows:
    """A source before typing. `frame` has `status`, `raw`, `cells`, and c0, c1... if not text."""

    frame: DataFrame
    names: Sequence[str]
    text: Sequence[int]
    """The columns that hold text still to be typed, which are the array `cells`."""
    notes: list[str]
    decimal: str | None = "."
    """How to read 1.234 when no other number settles it."""


@dataclass(frozen=True)
class Group:
    """The cells of one column that have the same shape."""

    shape: str
    variant: str
    size: int
    first: str
    last: str
    has_colon: bool
    untidy: bool


@dataclass
class Profile:
    """The groups of rows by their status, and the groups of cells in each column of text."""

    rows: dict[str, Group] = field(default_factory=dict)
    columns: dict[int, list[Group]] = field(default_factory=lambda: defaultdict(list))

    def count(self, *statuses: str) -> int:
        return sum(self.rows[status].size for status in statuses if status in self.rows)

    def garbled(self) -> str | None:
        """A cell with bytes that could not be decoded."""
        groups = (group for groups in self.columns.values() for group in groups)
        return next((group.first for group in groups if group.variant == GARBLED), None)


def kept(options: ReadOptions) -> tuple[str, ...]:
    """Give the statuses of the rows that stay in the table."""
    return (DATA,) if options.totals == "skip" else (DATA, TOTAL)


def tidied(cell: str) -> str:
    """`cell` without padding, and with plain spaces and line breaks."""
    padding = sql.literal(" \t\r\n\0\xa0\u202f\u200b\u3000\ufeff")
    return sql.replace(
        sql.replace(f"btrim({cell}, {padding})", r"[\xa0\u202f]", " "), r"\r\n?", "\n"
    )


def profile_rows(rows: RawRows, options: ReadOptions) -> Profile:
    """Count the rows of each status and the cells of each shape, in one Spark job."""
    from pyspark.sql.functions import expr

    likely_number = sql.matches("cell", numbers.LIKELY)
    summary = (
        _distinct_cells(rows, options)
        .selectExpr("*", f"{tidied('text')} as cell")
        .selectExpr("*", f"if({likely_number}, {numbers.bare('cell')}, null) as bare")
        .selectExpr("*", f"coalesce(known, {_shape(options)}, '{TEXT}') as shape")
        .groupBy("place", "shape", expr(_variant()))
        .agg(
            expr("sum(size)"),
            expr("min(cell)"),
            expr("max(cell)"),
            expr("bool_or(contains(cell, ':'))"),
            expr("bool_or(cell <> text)"),
        )
        .collect()
    )
    profile = Profile()
    for place, *facts in sorted(summary, key=str):
        group = Group(*facts)
        if place == 0:
            profile.rows[group.shape] = group
        else:
            profile.columns[rows.text[place - 1]].append(group)
    return profile


def _distinct_cells(rows: RawRows, options: ReadOptions) -> DataFrame:
    """Each distinct `text` of each `place`, with its count. Place 0 stands for the whole row.

    Plain numbers and rows of data are `known` at once, and are reduced to one example.
    """
    from pyspark.sql.functions import expr

    row = f"if(status = '{DATA}', '', raw)"
    cells = f"concat(array({row}), cells)" if rows.text else f"array({row})"
    exploded = f"posexplode(if({sql.is_in('status', kept(options))}, {cells}, array({row})))"
    known = [("place = 0", "status"), (_is_missing(options), "null")]
    if pattern := dates.pattern_of(options.date_format):
        known.append((f"{dates.parse_pattern('cell', pattern)} is not null", "null"))
    known += [(sql.matches("cell", p), f"'{shape}'") for shape, p in numbers.COMMON.items()]
    # Of a long text, only what would call for tidying or another encoding is worth a shuffle.
    rest = sql.extract(f"substr(cell, {_LONG + 1})", rf"([\xa0\r\ufffd{_COMBINING}]|\s$)")
    short = f"if(length(cell) > {_LONG}, concat(left(cell, {_LONG}), {rest}), coalesce(cell, ''))"
    number = "place > 0 and known is not null"
    spellings = [
        (f"known = '{numbers.WHOLE}'", "string(try_cast(least as bigint))"),
        (sql.is_in("known", sorted(numbers.AMBIGUOUS)), "string(try_cast(least as decimal(6, 3)))"),
    ]
    example = sql.case(spellings, "string(least)")
    example = f"if(contains(known, ','), replace({example}, '.', ','), {example})"
    return (
        rows.frame.selectExpr("status", f"{exploded} as (place, cell)")
        .selectExpr("place", "cell", f"{sql.case(known, 'null')} as known")
        .groupBy("place", "known", expr(f"if({number}, null, {short})").alias("text"))
        .agg(
            expr("count(*) as size"),
            # The least of some strings would need a sort of all the cells.
            expr(f"min(if({number}, try_cast(replace(cell, ',', '.') as double), null)) as least"),
        )
        .selectExpr("place", "known", "size", f"coalesce(text, {example}) as text")
    )


def _is_missing(options: ReadOptions) -> str:
    return sql.is_in("cell", sorted(MISSING if options.missing is None else {"", *options.missing}))


def _shape(options: ReadOptions) -> str:
    branches = [(_is_missing(options), f"'{ABSENT}'")]
    if pattern := dates.pattern_of(options.date_format):
        branches.append(
            (f"{dates.parse_pattern('cell', pattern)} is not null", f"'{dates.PATTERN}'")
        )
    branches += [
        (sql.is_in("cell", sorted(PLACEHOLDERS)), f"'{PLACEHOLDER}'"),
        (sql.is_in("lower(cell)", BOOLEANS), f"'{BOOLEAN}'"),
        (dates.is_iso("cell"), f"'{dates.CERTAIN}'"),
        (sql.matches("cell", dates.LIKELY), dates.shape("cell")),
    ]
    return sql.case(branches, numbers.shape("bare"))


def _variant() -> str:
    replacement = sql.literal("\ufffd")
    branches = [
        (sql.is_in("shape", (ABSENT, PLACEHOLDER)), "cell"),
        (f"known is not null or {dates.is_iso('cell')}", f"'{COMMON}'"),
        (sql.is_in("shape", sorted(numbers.SHAPES)), numbers.unit("cell")),
        (f"contains(cell, {replacement})", f"'{GARBLED}'"),
        (f"cell rlike {sql.literal(f'[{_COMBINING}]')}", f"'{DECOMPOSED}'"),
    ]
    return sql.case(branches, "''")
