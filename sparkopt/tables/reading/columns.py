"""Decides the type of each column of text from the profile, and says how to convert it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from sparkopt.errors import DataError
from sparkopt.tables.names import counted, listed, shown
from sparkopt.tables.reading import dates, numbers, sql
from sparkopt.tables.reading.options import (
    DAY_FIRST,
    MONTH_FIRST,
    ReadOptions,
    plain_type,
    setting,
    type_setting,
)
from sparkopt.tables.reading.profile import ABSENT, BOOLEAN, COMMON, PLACEHOLDER, Group, tidied

_FAMILIES: dict[str, Collection[str]] = {
    "number": numbers.SHAPES,
    "date": dates.SHAPES,
    "boolean": {BOOLEAN},
}
_FAMILY_OF_TYPE = {"bigint": "number", "double": "number", "timestamp": "date"}
_STRAY_SHARE = 0.1
CELL = "cell"  # what the SQL here calls a value of the column


def family_of(type_name: str | None) -> str | None:
    return _FAMILY_OF_TYPE.get(type_name or "", type_name)


@dataclass(frozen=True)
class Conversion:
    """The SQL that gives a column of text its type, and what the user should hear of it."""

    type: str
    sql: str
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class TextColumn:
    """A column that is still text, with the shapes of its cells and the type asked for."""

    name: str
    groups: Sequence[Group]
    requested: str | None = None

    def having(self, shapes: Collection[str]) -> list[Group]:
        return [group for group in self.groups if group.shape in shapes]

    @property
    def present(self) -> list[Group]:
        return [group for group in self.groups if group.shape not in (ABSENT, PLACEHOLDER)]

    def cleaned(self) -> str:
        """SQL for its text, null where missing. Steps that no cell needs are left out."""
        text = tidied(CELL) if any(group.untidy for group in self.groups) else CELL
        missing = sorted({"", *(group.variant for group in self.having({ABSENT}))})
        return f"if({sql.is_in(text, missing)}, null, {text})"

    def refuse(self, problem: str, cure: str) -> DataError:
        as_text = type_setting(self.name, "string")
        return DataError(
            f"column {self.name!r} {problem}: {cure}, or keep it as text with {as_text}"
        )


def _size(groups: Iterable[Group]) -> int:
    return sum(group.size for group in groups)


def choose_conversions(
    columns: Mapping[int, TextColumn], options: ReadOptions, usual_decimal: str | None
) -> dict[int, Conversion]:
    families = {index: _family(column, options) for index, column in columns.items()}
    # What one column proves about the decimal mark or the order of a date holds for the others.
    shapes = {g.shape for i, c in columns.items() if families[i] != "string" for g in c.groups}
    marks, orders = _proven_marks(shapes), shapes & {DAY_FIRST, MONTH_FIRST}
    if not marks and "either 1,234" not in shapes and usual_decimal:
        marks = {usual_decimal}

    def convert(column: TextColumn, family: str) -> Conversion:
        if family == "number":
            return _numbers(column, options, marks)
        if family == "date":
            return _dates(column, options, orders)
        if family == "boolean":
            return Conversion("boolean", f"try_cast({CELL} as boolean)")
        return _text(column)

    return {index: convert(column, families[index]) for index, column in columns.items()}


def _proven_marks(shapes: Iterable[str]) -> set[str]:
    return {shape[-1] for shape in shapes} & {".", ","}


def _family(column: TextColumn, options: ReadOptions) -> str:
    """What the column holds. A few words among numbers or dates are an error, not a new type."""
    present = column.present
    if column.requested:
        family = family_of(plain_type(column.requested))
        if family == "string":
            return family
        if family not in _FAMILIES:
            raise column.refuse(f"is text, not {column.requested}", "give it in Parquet or JSON")
    else:
        family = max(_FAMILIES, key=lambda name: _size(column.having(_FAMILIES[name])))
    fitting = column.having(_FAMILIES[family])
    strays = [group for group in present if group not in fitting]
    if not column.requested:
        shapes = {group.shape for group in fitting}
        codes = shapes & numbers.CODES and shapes <= {*numbers.CODES, numbers.WHOLE}
        if codes or not fitting or not _are_strays(strays, _size(fitting), family):
            return "string"
    if strays:
        words = sorted({word for group in strays for word in (group.first, group.last)})
        seen = [g.variant for g in column.having({ABSENT, PLACEHOLDER}) if g.variant]
        missing = [*(options.missing or seen), *words[:3]]
        cure = f"correct it, count it as missing with {setting('missing', missing)}"
        if family == "date":
            cure += ", give its pattern in read.date_format"
        problem = (
            f"should hold {family}s but has {listed(words, 3)} in {counted(_size(strays), 'row')}"
        )
        raise column.refuse(problem, cure)
    return family


def _are_strays(others: Sequence[Group], fitting: int, family: str) -> bool:
    """Whether `others` are too few, or too like a word for "missing", to make the column text."""
    size = _size(others)
    if size <= _STRAY_SHARE * (size + fitting):
        return True
    if family == "boolean" or size >= fitting:
        return False
    words = {word for group in others for word in (group.first, group.last)}
    return size == 1 or (len(words) == 1 and not re.search(r"\d", words.pop()))


def _text(column: TextColumn) -> Conversion:
    notes = []
    numeric = column.having(numbers.SHAPES)
    if not column.requested and 2 * _size(numeric) > _size(column.present):
        others = [g for g in column.present if g not in numeric or g.shape in numbers.CODES]
        notes.append(f"kept as text because of values such as {shown(others[0].first)}")
    return Conversion("string", CELL, notes)


def _numbers(column: TextColumn, options: ReadOptions, file_marks: set[str]) -> Conversion:
    groups = column.present
    decimal = _decimal_mark(column, options, file_marks)
    whole = all(numbers.is_whole(group.shape, decimal) for group in groups)
    requested = plain_type(column.requested or "")
    type_name = "bigint" if whole and requested != "double" else "double"

    notes = []
    if requested == "bigint" and type_name == "double":
        notes.append("read as double, since not all of its values fit a bigint")
    if decimal == "," and any(group.shape != numbers.WHOLE for group in groups):
        notes.append("read with a decimal comma")
    grouped = [g for g in column.having(numbers.AMBIGUOUS) if decimal not in g.shape]
    if grouped:
        notes.append(f"the mark in {shown(grouped[0].first)} groups thousands")
    units = sorted({group.variant for group in groups} - {"", COMMON})
    if len(units) > 1:
        raise column.refuse(f"mixes the units {listed(units)}", "convert it to one unit")
    if units:
        notes.append(f"read without its unit {units[0]!r}")
    common = all(group.variant == COMMON for group in groups)
    value = numbers.parse(CELL, type_name, decimal, {g.shape for g in groups}, common)
    return Conversion(type_name, value, notes)


def _decimal_mark(column: TextColumn, options: ReadOptions, file_marks: set[str]) -> str:
    examples = {g.shape[-1]: shown(g.first) for g in column.present if _proven_marks([g.shape])}
    if len(examples) > 1:
        problem = f"has both {examples['.']} and {examples[',']}"
        raise column.refuse(problem, "write it with one decimal mark")
    if options.decimal and set(examples) - {options.decimal}:
        problem = f"has {examples.popitem()[1]} though read.decimal is {options.decimal!r}"
        raise column.refuse(problem, "correct one of the two")
    marks = {options.decimal} if options.decimal else set(examples)
    ambiguous = column.having(numbers.AMBIGUOUS)
    if not marks and ambiguous:
        marks = file_marks
        if len(marks) != 1:
            raise column.refuse(
                f"has {shown(ambiguous[0].first)}, whose mark could also group thousands",
                f"name the decimal mark with {setting('decimal', '.')} or "
                f"{setting('decimal', ',')}",
            )
    return min(marks, default=".")


def _dates(column: TextColumn, options: ReadOptions, file_orders: set[str]) -> Conversion:
    if short := column.having({dates.SHORT_YEAR}):
        raise column.refuse(
            f"has {shown(short[0].first)}, a date with a two-digit year",
            f"give its pattern, as in {setting('date_format', 'd/M/yy')}",
        )
    groups = column.present
    order = _date_order(column, options, file_orders)
    pattern = dates.pattern_of(options.date_format)
    parsers = []
    if pattern and column.having({dates.PATTERN}):
        parsers.append(dates.parse_pattern(CELL, pattern))
    if all(group.variant == COMMON for group in groups):
        parsers.append(dates.parse_iso(CELL))
    else:
        parsers.append(dates.parse(CELL, order or DAY_FIRST))
    timed = any(group.has_colon for group in groups)
    timed |= plain_type(column.requested or "") == "timestamp"
    timed |= len(parsers) > 1 and bool(re.search("[Hhk]", pattern or ""))
    type_name = "timestamp" if timed else "date"
    value = f"cast(coalesce({', '.join(parsers)}) as {type_name})"
    if order is None:
        return Conversion(type_name, value)
    return Conversion(f"{type_name}:{order}", value, [f"dates are {order}"])


def _date_order(column: TextColumn, options: ReadOptions, file_orders: set[str]) -> str | None:
    examples = {g.shape: shown(g.first) for g in column.having({DAY_FIRST, MONTH_FIRST})}
    if len(examples) > 1:
        problem = f"has both {examples[DAY_FIRST]} and {examples[MONTH_FIRST]}"
        raise column.refuse(problem, "write its dates in one order")
    given = dates.order_of(options.date_format)
    if given and set(examples) - {given}:
        problem = f"has {examples.popitem()[1]} though read.date_format is {given}"
        raise column.refuse(problem, "correct one of the two")
    ambiguous = column.having({dates.EITHER})
    if examples or not ambiguous:
        return min(examples, default=None)
    proven = min(file_orders) if len(file_orders) == 1 else None
    trained = (column.requested or "").partition(":")[2]
    dotted = all(re.match(r"\d+\.", group.first) for group in ambiguous)  # as in Europe
    if order := given or proven or trained or (DAY_FIRST if dotted else None):
        return order
    raise column.refuse(
        f"has {shown(ambiguous[0].first)}, where the day or the month could come first",
        f"say which with {setting('date_format', DAY_FIRST)} or "
        f"{setting('date_format', MONTH_FIRST)}",
    )
