"""CSV and its relatives, through Spark's CSV reader, as rows of text."""

from __future__ import annotations

import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

from sparkopt.errors import DataError
from sparkopt.storage.uris import escape_glob
from sparkopt.tables.limits import LINE_LIMIT, MAX_LINE_BYTES
from sparkopt.tables.names import counted, fold, listed, shown
from sparkopt.tables.reading import sql
from sparkopt.tables.reading.dialect import (
    CLOSE_THE_QUOTE,
    SEPARATORS,
    SPACED_FIELD,
    SPACES,
    Dialect,
    detect_dialect,
    split_records,
    unclosed_quote,
)
from sparkopt.tables.reading.files import HEAD_BYTES, Location, file_name, read_head, read_lines
from sparkopt.tables.reading.lines import (
    Encoding,
    TooLongError,
    check_lines,
    detect_encoding,
    lines_with_accents,
    refusing_long,
)
from sparkopt.tables.reading.options import ReadOptions, setting
from sparkopt.tables.reading.profile import (
    DATA,
    EMPTY,
    HEADING,
    MALFORMED,
    TOTAL,
    Profile,
    RawRows,
    profile_rows,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# Files that are saved alike are read together.
FileGroups = dict[tuple[Encoding, Dialect], list[str]]

_SPARE_FIELDS = 8
_TOTAL = r"(?i)\W*(?:grand |sub)?(?:totals?|summe|gesamt)\W*"


def read_delimited(
    spark: SparkSession, location: Location, options: ReadOptions
) -> tuple[RawRows, Profile]:
    """Read the files as text, and refuse rows that do not belong unless an option settles them."""
    groups = _group_files(spark, location, options)
    rows, profile = _read_and_profile(spark, location, groups, options)
    if profile.count(MALFORMED) and options.malformed != "skip":
        width = len(next(iter(groups))[1].names)
        fill = f", or pad short ones with {setting('malformed', 'fill')}"
        raise DataError(
            f"it has {counted(profile.count(MALFORMED), 'row')} without the usual {width} fields, "
            f"such as {shown(profile.rows[MALFORMED].first)}: leave such rows out with "
            f"{setting('malformed', 'skip')}{'' if options.malformed else fill}"
        )
    if profile.count(TOTAL) and options.totals is None:
        example = shown(profile.rows[TOTAL].first)
        skip, keep = setting("totals", "skip"), setting("totals", "keep")
        if profile.count(TOTAL) <= len(location.files):
            raise DataError(
                f"the row {example} looks like a total: leave it out with {skip}, or use {keep}"
            )
        # Several such rows may also be a category that is called "Total".
        rows.notes.append(
            f"Kept {counted(profile.count(TOTAL), 'row')} that look like totals, such as "
            f"{example}: leave them out with {skip}, or confirm with {keep}."
        )
    expected = sum(len(files) * len(_headings(dialect)) for (_, dialect), files in groups.items())
    if (repeats := profile.count(HEADING) - expected) > 0:
        repeated = counted(repeats, "repeat")
        rows.notes.append(f"Left out {repeated} of the header or of a line above it.")
    return rows, profile


def _read_and_profile(
    spark: SparkSession, location: Location, groups: FileGroups, options: ReadOptions
) -> tuple[RawRows, Profile]:
    def attempt(multiline: bool) -> tuple[RawRows, Profile]:
        rows = _read_groups(spark, location, groups, options, multiline)
        with refusing_long("a cell", f"if its quote is left open, {CLOSE_THE_QUOTE}"):
            return rows, profile_rows(rows, options)

    rows, profile = attempt(multiline=False)
    malformed = profile.count(MALFORMED)
    if not malformed or all(dialect.multiline for _, dialect in groups):
        return rows, profile
    # Reading by lines lets tasks share a file, but it cuts a quoted cell that spans lines. The head
    # had none, so see whether one further on explains the malformed rows.
    try:
        whole, recount = attempt(multiline=True)
    except TooLongError:
        if options.malformed == "skip":
            return rows, profile
        raise
    lost = profile.count(DATA) - recount.count(DATA)
    is_better = recount.count(MALFORMED) < malformed and lost <= malformed
    return (whole, recount) if is_better else (rows, profile)


def _group_files(spark: SparkSession, location: Location, options: ReadOptions) -> FileGroups:
    """Read the head of every file, and group the files by their encoding and dialect."""
    size = HEAD_BYTES if len(location.files) <= 16 else HEAD_BYTES // 16
    groups: FileGroups = defaultdict(list)
    partly_read = defaultdict(list)
    with ThreadPoolExecutor(max_workers=8) as pool:
        found = pool.map(lambda file: read_lines(spark, file, size), location.files)
        heads = dict(zip(location.files, found, strict=True))
    undecided = [file for file, head in heads.items() if head.is_ascii and not head.complete]
    accents = lines_with_accents(spark, undecided, options)
    for file, head in heads.items():
        try:
            encoding = detect_encoding(accents[file] or head.data, options.encoding)
            if (text := encoding.decode(head.data)).strip():
                dialect = detect_dialect(text, options, head.complete)
                _check_quote_closes(spark, file, len(head.data), encoding, dialect)
                groups[encoding, dialect].append(file)
                if not head.complete:
                    partly_read[encoding].append(file)
        except DataError as error:
            where = f"in {file_name(file)}, " if len(location.files) > 1 else ""
            raise DataError(f"{where}{error}") from None
    if not groups:
        raise DataError("it is empty: export the data again")
    for encoding, files in partly_read.items():
        check_lines(spark, files, encoding, options)
    return groups


def _check_quote_closes(
    spark: SparkSession, file: str, head_size: int, encoding: Encoding, dialect: Dialect
) -> None:
    """The head may end inside a quoted cell, so read on until it is clear that the cell ends."""
    size, most = head_size, head_size + MAX_LINE_BYTES
    while line := dialect.open_line:
        head = read_head(spark, file, size := min(4 * size, most))
        rest = re.sub(r"\r\n?", "\n", encoding.decode(head.data)).split("\n", line - 1)[-1]
        record = next(split_records(rest + "\n", dialect.separator, dialect.escape, line))
        if not record.runs_on:
            return
        if head.complete:
            raise unclosed_quote(record, "never closes it")
        if size == most:
            raise unclosed_quote(record, f"does not close it within {LINE_LIMIT}")


def _read_groups(
    spark: SparkSession,
    location: Location,
    groups: FileGroups,
    options: ReadOptions,
    multiline: bool,
) -> RawRows:
    parts, notes = [], []
    for (encoding, dialect), files in groups.items():
        dialect = replace(dialect, multiline=dialect.multiline or multiline or encoding.wide)
        parts.append((*_read(spark, location, files, encoding, dialect, options), files[0]))
        notes += _describe(encoding, dialect)
    _, names, first_file = parts[0]
    places = _places(names)
    for _, file_names, file in parts:
        found = _places(file_names)
        if odd := sorted(key for key in found.keys() ^ places.keys() if isinstance(key, str)):
            raise DataError(
                f"{file_name(first_file)} and {file_name(file)} have different columns "
                f"({listed(odd)}): choose files that agree with a glob"
            )
        places |= {key: len(places) + i for i, key in enumerate(found.keys() - places.keys())}
    frames = []
    for frame, file_names, _ in parts:
        found = _places(file_names)
        cells = (f"cells[{found[key]}]" if key in found else "string(null)" for key in places)
        frames.append(frame.selectExpr("status", "raw", f"{sql.array(cells)} as cells"))
    united = reduce(lambda first, second: first.union(second), frames)
    names = [*names, *[""] * (len(places) - len(names))]
    commas = all(dialect.separator in (",", SPACES) for _, dialect in groups)
    return RawRows(
        united, names, range(len(names)), [*dict.fromkeys(notes)], "." if commas else None
    )


def _places(names: list[str]) -> dict[str | int, int]:
    """The position of each column, by its name or, without one, by that position."""
    return {fold(name) or place: place for place, name in enumerate(names)}


def _describe(encoding: Encoding, dialect: Dialect) -> list[str]:
    separator = {**SEPARATORS, SPACES: "spaces"}.get(dialect.separator, repr(dialect.separator))
    header = "a header" if dialect.header else "no header"
    notes = [f"Text in {encoding}, separated by {separator}, with {header}.", *encoding.notes()]
    if titles := [title for title in dialect.titles if _content(title, dialect)]:
        notes.append(f"Left out above the table: {listed(titles, 3)}.")
    if dialect.header[1:]:
        notes.append(f"Left out below the names: {listed(dialect.header[1:], 3)}.")
    return notes


def _read(
    spark: SparkSession,
    location: Location,
    files: list[str],
    encoding: Encoding,
    dialect: Dialect,
    options: ReadOptions,
) -> tuple[DataFrame, list[str]]:
    """The rows of `files` with their status, and the names of their columns."""
    width, fill = len(dialect.names), options.malformed == "fill"
    spaced = dialect.separator == SPACES
    # Spark calls short and long rows alike corrupt. Spare fields tell them apart.
    fields = [f"_f{i}" for i in range(1 if spaced else width + fill * _SPARE_FIELDS)]
    reader = location.reader(
        spark,
        options,
        sep="\x1f" if spaced else dialect.separator.replace("\\", "\\\\"),
        quote="" if spaced else '"',
        escape=dialect.escape,
        encoding=encoding.charset,
        header=bool(dialect.titles or dialect.header),  # drops the first; `_status` finds the rest
        multiLine=dialect.multiline,
        maxCharsPerColumn=MAX_LINE_BYTES if dialect.multiline else -1,
        ignoreLeadingWhiteSpace=True,
        ignoreTrailingWhiteSpace=True,
        columnNameOfCorruptRecord="_corrupt",
    )
    schema = ", ".join(f"{field} string" for field in [*fields, "_corrupt"])
    frame = reader.schema(schema).load(list(map(escape_glob, files)))
    folders = frame.columns[len(fields) + 1 :]
    frame = frame.toDF(*fields, "_corrupt", *(f"_p{i}" for i in range(len(folders))))

    # Naming every field stops Spark from pruning some, which would hide ragged rows. And `explode`
    # stops it from copying their long list into each expression and filter that uses them.
    parts = f"regexp_extract_all(_f0, {sql.literal(SPACED_FIELD)}, 0)" if spaced else None
    frame = frame.selectExpr(
        f"explode(array({parts or sql.array(fields)})) as parts",
        f"{'_f0' if spaced else '_corrupt'} as line",
        *(f"string(_p{i}) as _p{i}" for i in range(len(folders))),
    )
    if spaced:
        padded = f"slice(concat(parts, array_repeat(string(null), {width})), 1, {width})"
        cells = f"""transform({padded}, cell -> btrim(cell, '"'))"""
        raw, ragged = "line", f"size(parts) {'>' if fill else '<>'} {width}"
    else:
        # Spark leaves a byte-order mark in the first field, and then misses its quotes.
        first = sql.replace("parts[0]", r'^\ufeff"(.*)"$', "$1")
        cells = f"concat(array({first}), slice(parts, 2, {width - 1}))"
        raw = f"coalesce(line, concat_ws({sql.literal(dialect.separator)}, parts))"
        spare = ", ".join(f"parts[{place}]" for place in range(width, len(fields)))
        ragged = f"{f'coalesce({spare})' if fill else 'line'} is not null"
    if encoding.single_byte:
        cells = f"transform({cells}, cell -> {encoding.restore('cell')})"
    if folders:
        cells = f"concat({cells}, {sql.array(f'_p{i}' for i in range(len(folders)))})"
    frame = frame.selectExpr(
        f"{encoding.restore(raw)} as raw", f"{ragged} as ragged", f"{cells} as cells"
    )
    return frame.selectExpr(f"{_status(dialect)} as status", "*"), [*dialect.names, *folders]


def _filler(dialect: Dialect) -> str:
    """The characters of a row that are not its content. Backticks fence a table in Markdown."""
    return rf'[ \t\r\n"`\x1a\xa0\ufeff\\{re.escape(dialect.separator)}]'


def _content(row: str, dialect: Dialect) -> str:
    return re.sub(_filler(dialect), "", row)


def _headings(dialect: Dialect) -> list[str]:
    """The content of the rows above the data, less the first, which Spark's reader drops."""
    return [
        key for row in [*dialect.titles, *dialect.header][1:] if (key := _content(row, dialect))
    ]


def _status(dialect: Dialect) -> str:
    """Spark cannot skip lines, so find titles and repeated headers by their content."""
    filler, top = _filler(dialect), [*dialect.titles, *dialect.header]
    # Joined files repeat the first line. Match it only if it has letters, as no row of numbers has.
    keys = _headings(dialect) + [
        _content(row, dialect) for row in top[:1] if any(map(str.isalpha, row))
    ]
    longest = 2 * max(map(len, top), default=0)
    branches = [
        (f"raw is null or {sql.matches('raw', filler + '*')}", EMPTY),
        (f"length(raw) <= {longest} and {sql.is_in(sql.replace('raw', filler), keys)}", HEADING),
        ("ragged", MALFORMED),
        (sql.matches("cells[0]", _TOTAL), TOTAL),
    ]
    return sql.case([(test, f"'{status}'") for test, status in branches], f"'{DATA}'")
