"""Sources that bring their own types: JSON, Parquet, catalog tables and the rest."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sparkopt.errors import DataError
from sparkopt.spark.internals import HadoopPath, parse_json
from sparkopt.storage.uris import escape_glob
from sparkopt.tables.limits import check_width
from sparkopt.tables.names import counted, find_duplicate, fold, shown, tidy
from sparkopt.tables.reading import sql
from sparkopt.tables.reading.columns import family_of
from sparkopt.tables.reading.files import Location, read_head
from sparkopt.tables.reading.json_limits import check_json
from sparkopt.tables.reading.lines import (
    UTF_8,
    Encoding,
    detect_encoding,
    lines_with_accents,
    stream,
)
from sparkopt.tables.reading.options import ReadOptions, plain_type, setting
from sparkopt.tables.reading.profile import DATA, EMPTY, MALFORMED, Profile, RawRows, profile_rows

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_CORRUPT = "_corrupt_record"
_JSON_SETTINGS = {"allowComments": True, "columnNameOfCorruptRecord": _CORRUPT}
_ONE_PER_LINE = "write one record per line, or one array of records"
_HADOOP_VARIABLE = r"\$\{[a-z][a-zA-Z0-9_-]*\."  # the start of ${env.HOME} or ${user.name}


def read_typed(
    spark: SparkSession, location: Location, options: ReadOptions
) -> tuple[RawRows, Profile]:
    """Columns keep their types, unless `read.types` asks for another kind of value."""
    if location.format == "table":
        frame = location.reader(spark, options).table(location.path)
        note = "A table of the catalog."
    else:
        # Without merging, a column that the first file lacks would vanish.
        merge = {"mergeSchema": True} if location.format in ("parquet", "orc") else {}
        try:
            frame = location.reader(spark, options, **merge).load(location.paths())
        except Exception as error:
            _name_illegal_column(spark, location, error)
            raise
        note = f"{location.format.capitalize()}, with its own types."
    frame = _keep_variables(spark, location, options, frame)
    rows = _rows(frame, frame.columns, options, [note], None)
    return rows, profile_rows(rows, options) if rows.text else Profile()


def _keep_variables(
    spark: SparkSession, location: Location, options: ReadOptions, frame: DataFrame
) -> DataFrame:
    """Read a column that is named like `${env.HOME}`, which would otherwise come back empty.

    Spark asks for the columns of Parquet and ORC through Hadoop's settings, which fill such a
    variable in. Spark ignores case and Hadoop does not, so ask for `${ENV.HOME}`.
    """
    schema = frame.schema
    if not (variable := re.search(_HADOOP_VARIABLE, schema.json())):
        return frame
    ignores_case = str(spark.conf.get("spark.sql.caseSensitive")).lower() == "false"
    if location.format in ("parquet", "orc") and ignores_case:
        respelt = re.sub(_HADOOP_VARIABLE, lambda start: start[0].upper(), schema.json())
        reader = location.reader(spark, options).schema(schema.fromJson(json.loads(respelt)))
        return reader.load(location.paths()).to(schema)
    if location.format in ("parquet", "orc") or any(
        file.endswith((".parquet", ".orc")) for file in frame.inputFiles()
    ):
        raise DataError(
            f"Hadoop would take {variable[0]}...}} in a column's name for a variable: rename the "
            "column, or read Parquet or ORC files by their path with spark.sql.caseSensitive=false"
        )
    return frame


def _name_illegal_column(spark: SparkSession, location: Location, error: Exception) -> None:
    """Name the column whose Parquet type Spark cannot read, which Spark's error does not."""
    illegal = re.search(r"Parquet type[\w ]*: \w+ (\(.*?\))\.", str(error))
    for file in location.files[:100] if illegal else ():
        schema = HadoopPath(spark, file).parquet_schema()  # which can be had where Spark's cannot
        # Top-level fields are indented by two spaces, and a nested one follows its parent.
        for field in re.split(r"\n  (?=\w)", schema):
            column = re.match(r"\w+ \S+ (.+?)(?: \([A-Z].*\))?(?: = \d+)?(?:;| \{)", field)
            if illegal and column and illegal[1] in field:
                raise DataError(
                    f"column {column[1]!r} has the Parquet type {illegal[1][1:-1]}, which Spark "
                    "cannot read: save it with another type, such as float32"
                )


def read_json(
    spark: SparkSession, location: Location, options: ReadOptions
) -> tuple[RawRows, Profile]:
    """Read JSON lines or a JSON array. Its strings are then typed like the cells of a CSV."""
    head = next(h for file in location.files if (h := read_head(spark, file)).data)
    undecided = head.is_ascii and not (head.complete and len(location.files) == 1)
    # An array may be one long line, so the search cuts the text at quotes.
    accents = lines_with_accents(spark, location.files if undecided else [], options, end='"')
    encoding = detect_encoding(b"".join(accents.values()) or head.data, options.encoding)
    text = encoding.decode(head.data).strip()
    array = text.startswith("[") and not re.match(r"\[.*\]\s*\n\s*\[", text)
    keys = _first_keys(text, array)
    check_json(spark, location.files, encoding, options, array)

    frame = _load_json(spark, location, options, encoding, array)
    if not set(frame.columns) - {_CORRUPT}:
        raise DataError(f"it has no valid JSON records (it starts {shown(text)}): {_ONE_PER_LINE}")
    # Spark sorts the keys; people expect the order of the file.
    names = sorted(set(frame.columns) - {_CORRUPT}, key=lambda n: (keys.get(n, len(keys)), n))
    note = f"{'A JSON array' if array else 'JSON lines'} in {encoding}."
    rows = _rows(frame, names, options, [note, *encoding.notes()], encoding)
    profile = profile_rows(rows, options)
    if profile.count(MALFORMED) and options.malformed != "skip":
        raise DataError(
            f"it has {counted(profile.count(MALFORMED), 'record')} of invalid JSON, such as "
            f"{shown(profile.rows[MALFORMED].first)}: leave such records out with "
            f"{setting('malformed', 'skip')}"
        )
    return rows, profile


def _first_keys(text: str, array: bool) -> dict[str, int]:
    """The keys of the first record. Refuses the layouts of which Spark would read only a part."""
    start = max(text.find("{"), 0)
    try:
        record, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return {}  # Spark will say which records are invalid
    if not isinstance(record, dict):
        return {}
    check_width(len(record))
    rest = text[end:]
    if not array:
        if "\n" in text[start:end] or re.match(r"[ \t,]*\{", rest):
            raise DataError(f"its JSON objects are not one to a line: {_ONE_PER_LINE}")
        nested = [isinstance(value, dict) for value in record.values()]
        tables = [
            v for v in record.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if not rest and (tables or all(nested)):
            raise DataError(f"it is one JSON object that wraps the data: {_ONE_PER_LINE}")
    return {key: place for place, key in enumerate(record)}


def _load_json(
    spark: SparkSession, location: Location, options: ReadOptions, encoding: Encoding, array: bool
) -> DataFrame:
    settings: dict[str, Any] = dict(_JSON_SETTINGS)
    files = location.paths()
    if encoding.wide and not array:
        # Only the CSV reader can cut UTF-16 into lines.
        lines = stream(spark, location.files, encoding, None)
        return parse_json(location.reader(spark, options, **settings), lines)
    if encoding != UTF_8 and not encoding.wide:
        settings |= {"encoding": encoding.charset} | ({} if array else {"lineSep": "\n"})
    reader = location.reader(spark, options, multiLine=array, **settings)
    if array and any(escape_glob(file) != file for file in location.files):
        # To infer an array's schema, Spark takes its path for a glob again, with variables.
        texts = spark.read.text(list(map(escape_glob, location.files)), wholetext=True)
        text = f"decode(binary(value), {sql.literal(encoding.charset)})"
        texts = texts.selectExpr(sql.replace(text, r"^\ufeff"))
        plain = location.reader(spark, options, **_JSON_SETTINGS)
        reader = reader.schema(parse_json(plain, texts).schema)
    return reader.load(files)


def _rows(
    frame: DataFrame,
    names: Sequence[str],
    options: ReadOptions,
    notes: list[str],
    json_encoding: Encoding | None,
) -> RawRows:
    check_width(len(names))
    if twice := find_duplicate(names):
        raise DataError(f"it has the column {twice!r} twice, ignoring case: rename one")
    requested = {fold(name): plain_type(kind) for name, kind in (options.types or {}).items()}
    fields = {name: (f"_f{i}", plain_type(kind)) for i, (name, kind) in enumerate(frame.dtypes)}
    typed, text = [], {}
    for place, name in enumerate(names):
        cell, kind = fields[name]
        wanted = requested.get(fold(name))
        retyped = wanted and kind not in (None, "other") and family_of(wanted) != family_of(kind)
        if json_encoding and kind == "string":
            cell, retyped = json_encoding.restore(cell), True
        if json_encoding and kind == "double":
            cell = f"nanvl({cell}, null)"  # NaN is how Python writes a missing number
        if retyped:
            text[place] = f"string({cell})"
        else:
            typed.append(f"{cell} as c{place}")

    status, raw = f"'{DATA}'", "''"
    if json_encoding and _CORRUPT in fields:
        raw = fields[_CORRUPT][0]
        # Spark refuses a query that reads this column alone, so the test names a second one.
        valid = f"{raw} is null or ({fields[names[0]][0]} is null and {raw} = '')"
        remark = sql.matches(raw, r"\s*(?:```\w*|//.*)\s*")
        status = sql.case([(valid, status), (remark, f"'{EMPTY}'")], f"'{MALFORMED}'")
    frame = frame.toDF(*(f"_f{i}" for i in range(len(frame.columns))))
    cells = [f"{sql.array(text.values())} as cells"] if text else []
    frame = frame.selectExpr(f"{status} as status", f"{raw} as raw", *cells, *typed)
    return RawRows(frame, list(map(tidy, names)) if json_encoding else names, [*text], notes)
