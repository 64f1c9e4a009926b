"""From a path or a table's name to a typed DataFrame, with an account of how it was read."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sparkopt.errors import DataError
from sparkopt.spark.internals import java_causes
from sparkopt.spark.redaction import redact
from sparkopt.tables.limits import MAX_COLUMNS
from sparkopt.tables.names import counted, find_duplicate, fold, listed, shown
from sparkopt.tables.reading import sql
from sparkopt.tables.reading.columns import CELL, Conversion, TextColumn, choose_conversions
from sparkopt.tables.reading.delimited import read_delimited
from sparkopt.tables.reading.files import Location, locate
from sparkopt.tables.reading.options import Conventions, ReadOptions, plain_type, setting
from sparkopt.tables.reading.profile import (
    ABSENT,
    DECOMPOSED,
    EMPTY,
    MALFORMED,
    PLACEHOLDER,
    TOTAL,
    Profile,
    RawRows,
    kept,
)
from sparkopt.tables.reading.structured import read_json, read_typed

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_READERS = {"csv": read_delimited, "json": read_json}
_CSV_ONLY = ("separator", "header", "header_rows", "skip_rows", "column_names", "totals")
_TEXT_ONLY = ("encoding", "malformed", "missing", "decimal", "date_format")


@dataclass(frozen=True)
class Table:
    """What `read_table` gives: the rows, and an account of how they were read."""

    frame: DataFrame
    notes: list[str]
    """How the source was read, a sentence each."""
    types: dict[str, str]
    """As `ReadOptions.types`, these make another file's columns agree with this one's."""
    conventions: Conventions = field(default_factory=Conventions)
    """As `read_table`'s `like`, these give another file's values the same meaning."""

    def describe(self, rows: int = 5) -> str:
        """The notes, then a line for each column with its type and its first values."""
        cells = [f"left(string(c{place}), 25)" for place in range(len(self.frame.columns))]
        numbered = self.frame.limit(rows).toDF(*(f"c{place}" for place in range(len(cells))))
        try:
            sample = numbered.selectExpr(*cells).collect()
        except _spark_errors() as error:
            raise DataError(f"Cannot read the rows: {_cause(error)}") from None
        lines = [["column", "type", *(f"row {number + 1}" for number in range(len(sample)))]]
        for place, (name, kind) in enumerate(self.frame.dtypes):
            lines.append([name, _brief(kind), *(_brief(row[place]) for row in sample)])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        grid = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*self.notes, "", *grid])


def _brief(text: str | None) -> str:
    text = "null" if text is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
    return text if len(text) <= 24 else text[:21] + "..."


def read_table(
    spark: SparkSession,
    source: str,
    options: ReadOptions | None = None,
    *,
    like: Conventions | None = None,
) -> Table:
    r"""Read a file, a folder, a glob, a URI or a catalog table as a typed DataFrame.

    The encoding, the separator, the header and the type of each column are detected, unless
    `options` gives them. The table's notes say what was found, converted and left out. `like`
    takes the `conventions` of an earlier table, for a file that holds more of the same data.

    Raises:
        DataError: If the source cannot be read, or could mean two things. The message is one line,
            with the cause and the option that settles it.

    Example:
        >>> from pathlib import Path
        >>> from sparkopt.tables import read_table
        >>> path = Path("prices.csv").absolute()
        >>> _ = path.write_text("city;price\nBonn;1.234,50\nUlm;#N/A\n")
        >>> print(read_table(spark, str(path)).describe())
        Text in UTF-8, separated by semicolons, with a header.
        2 rows.
        'price': 1 missing value ('#N/A').
        'price': read with a decimal comma.
        <BLANKLINE>
        column  type    row 1   row 2
        city    string  Bonn    Ulm
        price   double  1234.5  null
    """
    options = options or ReadOptions()
    try:
        location = locate(spark, str(source), options)
        return _read_like(spark, location, options, like or Conventions())
    except DataError as error:
        raise DataError(redact(f"Cannot read {source}: {error}")) from None
    except _spark_errors() as error:
        raise DataError(redact(f"Cannot read {source}: {_cause(error)}")) from None


def _spark_errors() -> tuple[type[Exception], ...]:
    from pyspark.errors import PySparkException

    if find_spec("py4j") is None:  # on a client for Spark Connect alone
        return (PySparkException,)
    from py4j.protocol import Py4JJavaError

    return Py4JJavaError, PySparkException


def _cause(error: Exception) -> str:
    """The innermost message of a Java exception, without its stack."""
    text = str(error)
    if absent := re.search(r"Failed to find (?:the )?data source: (\w+)", text):
        return f"this Spark session has no {absent[1]} reader: add its package with --packages"
    if "legacy.javaCharsets" in text or "INVALID_PARAMETER_VALUE.CHARSET" in text:
        return "Spark reads this encoding only with --conf spark.sql.legacy.javaCharsets=true"
    if "MALFORMED_CSV_RECORD" in text or "Number of columns processed may have exceeded" in text:
        return f"a row has more columns than the limit of {MAX_COLUMNS:,}: correct it"
    for cause in java_causes(error):
        text = cause.message or text
    # Redact before cutting, since `redact` would miss half a password.
    return re.sub(r" SQLSTATE: \w+", "", redact(text).strip().partition("\n")[0])[:400]


def _read_like(
    spark: SparkSession, location: Location, options: ReadOptions, like: Conventions
) -> Table:
    """Read with the training file's conventions or, if they do not fit, detect them anew."""
    try:
        return _read(spark, location, options, like)
    except DataError as misfit:
        if like.relaxed().complete(options) == like.complete(options):
            raise
        try:
            table = _read(spark, location, options, like.relaxed())
        except DataError:
            raise misfit from None
        cause = str(misfit).partition(": ")[0]
        note = f"It is spelt unlike the training file ({cause}), so its own spellings count."
        return replace(table, notes=[*table.notes, note])


def _read(spark: SparkSession, location: Location, given: ReadOptions, like: Conventions) -> Table:
    options = like.complete(given)
    rows, profile = _READERS.get(location.format, read_typed)(spark, location, options)
    notes = list(rows.notes)
    if location.format in _READERS and not options.encoding and (garbled := profile.garbled()):
        notes.append(f"{shown(garbled)} has a damaged character: correct it, or set read.encoding.")
    notes += [*location.notes(), *_unused(location, rows, given)]
    if location.format in _READERS or rows.text:  # otherwise no pass has counted the rows
        notes += _row_notes(profile, options)
    table = _type_rows(rows, profile, options, notes)
    if given.missing is None:
        return replace(table, frame=like.null_missing_codes(table.frame))
    return table


def _unused(location: Location, rows: RawRows, options: ReadOptions) -> list[str]:
    keys = () if location.format == "csv" else _CSV_ONLY if rows.text else _CSV_ONLY + _TEXT_ONLY
    unused = [key for key in keys if getattr(options, key) is not None]
    return [f"read.{key} has no effect on this source." for key in unused]


def _type_rows(rows: RawRows, profile: Profile, options: ReadOptions, notes: list[str]) -> Table:
    # A separator at the end of each line makes a column with neither a name nor values.
    names = {
        place: name or f"column_{place + 1}"
        for place, name in enumerate(rows.names)
        if name or any(group.shape != ABSENT for group in profile.columns[place])
    }
    if twice := find_duplicate(names.values()):
        raise DataError(f"it has the column {twice!r} twice: rename one with read.column_names")
    requested = {fold(name): kind for name, kind in (options.types or {}).items()}
    in_cells = {place: index for index, place in enumerate(rows.text)}
    columns = {
        place: TextColumn(name, profile.columns[place], requested.get(fold(name)))
        for place, name in names.items()
        if place in in_cells
    }
    conversions = choose_conversions(columns, options, rows.decimal)
    notes += _column_notes(columns, conversions)
    present = set(map(fold, names.values()))
    if absent := [name for name in options.types or {} if fold(name) not in present]:
        notes.append(f"read.types names columns that are not here: {listed(absent)}.")

    alike, values = defaultdict(list), {place: f"c{place}" for place in names}
    for place, column in columns.items():
        alike[column.cleaned(), conversions[place].sql].append(place)
    arrays = []
    for number, ((cleaned, typed), places) in enumerate(alike.items()):
        cells = sql.gather("cells", (in_cells[place] for place in places))
        cells = f"transform({cells}, {CELL} -> {cleaned})"
        arrays.append(f"transform({cells}, {CELL} -> {typed}) as a{number}")
        values |= {place: f"a{number}[{index}] as c{place}" for index, place in enumerate(places)}
    frame = rows.frame.where(sql.is_in("status", kept(options))).selectExpr("*", *arrays)
    selected = list(values.values())
    frame = frame.selectExpr(*(sql.wide(selected) if columns else selected))
    frame = _compose_accents(frame, columns).toDF(*names.values())
    types = {name: kind for name, kind in frame.dtypes if plain_type(kind)}
    types |= {names[place]: conversion.type for place, conversion in conversions.items()}
    return Table(frame, notes, types, Conventions.of(options, (c.name for c in columns.values())))


def _compose_accents(frame: DataFrame, columns: dict[int, TextColumn]) -> DataFrame:
    """macOS stores é as two characters. Spark SQL cannot join them, so such columns need a UDF."""
    from pyspark.sql.functions import udf

    cells = [f"c{p}" for p, c in columns.items() if any(g.variant == DECOMPOSED for g in c.groups)]
    if not cells:
        return frame
    compose = udf(lambda text: text and unicodedata.normalize("NFC", text), "string")
    return frame.withColumns({cell: compose(cell) for cell in cells})


def _row_notes(profile: Profile, options: ReadOptions) -> list[str]:
    count = profile.count(*kept(options))
    if not count:
        cure = f"if the first line is data, use {setting('header', False)}"
        raise DataError(f"it has no rows of data: export it again or, {cure}")
    notes = [f"{counted(count, 'row')}."]
    for status in (EMPTY, MALFORMED, TOTAL):
        if profile.count(status) and status not in kept(options):
            notes.append(f"Left out {counted(profile.count(status), status + ' row')}.")
    return notes


def _column_notes(columns: dict[int, TextColumn], conversions: dict[int, Conversion]) -> list[str]:
    remarks = defaultdict(list)
    for place, column in columns.items():
        as_text = conversions[place].type == "string"
        missing = column.having({ABSENT} if as_text else {ABSENT, PLACEHOLDER})
        if missing:
            spellings = ", ".join(repr(g.variant) if g.variant else "empty" for g in missing)
            count = counted(sum(group.size for group in missing), "missing value")
            remarks[f"{count} ({spellings})"].append(column.name)
        for note in conversions[place].notes:
            remarks[note].append(column.name)
    return [f"{listed(names)}: {remark}." for remark, names in remarks.items()]
