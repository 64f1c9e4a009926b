"""Checks JSON against the limits first, since Spark's schema inference has none."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from sparkopt.errors import DataError
from sparkopt.spark import status
from sparkopt.storage.uris import escape_glob
from sparkopt.tables.limits import HEAP_PER_JSON_ARRAY, MAX_COLUMNS, MAX_JSON_DEPTH
from sparkopt.tables.reading import sql
from sparkopt.tables.reading.files import read_head
from sparkopt.tables.reading.lines import UTF_8, Encoding, check_lines, refusing_long, stream
from sparkopt.tables.reading.options import ReadOptions

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession

# Spark also takes single quotes and comments, and starts on records that are cut short. A parser
# would give up on those, so this only skips to the next key or bracket, and never fails.
# It means the same to Python and to Java.
_STRING = r"""(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"?+|'[^'\\]*+(?:\\.[^'\\]*+)*+'?+)"""
_SKIPPED = rf"""[^\[\]{{}}"'/]++|{_STRING}(?!\s*:)|//[^\n]*+|/\*.*?(?:\*/|\Z)|/"""
_NEXT_TOKEN = rf"(?s)(?:{_SKIPPED})*+({_STRING}|.|\Z)"
_TOKEN = re.compile(_NEXT_TOKEN.encode())
_BARE_CR = re.compile(rb"\}[ \t]*\r[ \t\r]*\{")

_DRIVER_BYTES, _DRIVER_FILES = 4 << 20, 16  # up to this, the driver is quicker than a job
_FEW_LAYOUTS, _LAYOUT_BYTES = 200, 64 << 10


@dataclass
class Fields:
    """The tree of all the keys in the records so far."""

    tree: dict[bytes, Any] = field(default_factory=dict)
    count: int = 0
    layouts: set[tuple[bytes, ...]] = field(default_factory=set)
    """The keys and brackets of the first different records, which need no second walk."""

    def add(self, document: bytes) -> None:
        """Take in a record or an array of them, and refuse it if it passes a limit."""
        if len(document) > _LAYOUT_BYTES:
            self._walk(match[1] for match in _TOKEN.finditer(document))
        elif (tokens := tuple(_TOKEN.findall(document))) not in self.layouts:
            self._walk(tokens)
            if len(self.layouts) < _FEW_LAYOUTS:
                self.layouts.add(tokens)

    def _walk(self, tokens: Iterable[bytes]) -> None:
        parents: list[dict[bytes, Any]] = []
        current = self.tree
        for token in tokens:
            if token in (b"{", b"["):
                parents.append(current)
                if len(parents) > MAX_JSON_DEPTH:
                    raise DataError(
                        f"its JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels: "
                        "flatten the records, or store the deep part as a string"
                    )
            elif token in (b"}", b"]"):
                current = parents.pop() if parents else self.tree
            elif token and parents:
                if token not in parents[-1]:
                    self._add_key(parents[-1], token)
                current = parents[-1][token]

    def _add_key(self, parent: dict[bytes, Any], key: bytes) -> None:
        parent[key] = {}
        self.count += 1
        if self.count > MAX_COLUMNS:
            raise DataError(
                f"its JSON has more different keys than the limit of {MAX_COLUMNS:,} columns: "
                'write keys that vary as values, as in [{"key": "a", "value": 1}]'
            )


def as_document(tree: dict[bytes, Any]) -> bytes:
    """The shortest text that gives `Fields` this tree."""
    return b"{%b}" % b"".join(
        key + b":" + (as_document(inner) if inner else b"") for key, inner in tree.items()
    )


def check_json(
    spark: SparkSession, files: Sequence[str], encoding: Encoding, options: ReadOptions, array: bool
) -> None:
    """Refuse files that pass a limit, by the cheapest way that sees all of their keys."""
    fields, first = Fields(), files[:_DRIVER_FILES]
    heads = [read_head(spark, file, _DRIVER_BYTES // len(first)) for file in first]
    # In a code page Spark cuts at one line end only, and it drops all but a line's first record.
    cuts_at_lf = not (array or encoding == UTF_8 or encoding.wide or options.for_spark("lineSep"))
    for text in (encoding.decode(head.data).encode() for head in heads):
        if cuts_at_lf and _BARE_CR.search(text):
            raise DataError(
                f"its lines end with a bare carriage return (CR), which Spark misses in JSON in "
                f"{encoding}: save it as UTF-8, or with LF or CRLF line ends"
            )
        for document in [text] if array else text.splitlines():
            fields.add(document)
    if len(heads) == len(files) and all(head.complete for head in heads):
        return
    pieces = _pieces(spark, files, encoding, options, array)
    if not array:
        check_lines(spark, files, encoding, options)
    is_regular = not array and len(fields.layouts) < _FEW_LAYOUTS
    layouts = _layouts(pieces) if is_regular else None
    fields = Fields()  # Spark may spell a key with other bytes than the heads did
    for document in _keys_by_task(spark, pieces, array) if layouts is None else layouts:
        fields.add(document)


def _layouts(lines: DataFrame) -> list[bytes] | None:
    """The different lines without their values, unless they are too many or long to collect."""
    bare = lines.selectExpr(f"{sql.replace('text', _NEXT_TOKEN, '$1:')} as text")
    short = bare.selectExpr(f"if(octet_length(text) <= {_LAYOUT_BYTES}, binary(text), null)")
    found = [layout for (layout,) in short.distinct().take(_FEW_LAYOUTS + 1)]
    return None if len(found) > _FEW_LAYOUTS or None in found else list(map(bytes, found))


def _keys_by_task(spark: SparkSession, pieces: DataFrame, array: bool) -> list[bytes]:
    most_bytes = status.executor_heap(spark.sparkContext) // HEAP_PER_JSON_ARRAY if array else None
    file = ["xxhash64(input_file_name())"] if array else []
    pieces = pieces.selectExpr("binary(coalesce(text, ''))", *file)
    scanned = pieces.mapInArrow(partial(_scan, most_bytes), "fields binary, refusal string")
    with refusing_long("a value", "correct it, or store the data as Parquet"):
        found = scanned.distinct().collect()
    if refusals := sorted(refusal for _, refusal in found if refusal):
        raise DataError(refusals[0])
    return [bytes(document) for document, _ in found]


def _pieces(
    spark: SparkSession, files: Sequence[str], encoding: Encoding, options: ReadOptions, array: bool
) -> DataFrame:
    if array:  # which may be one line of any length
        return stream(spark, files, encoding, ",")
    if encoding.wide:
        return stream(spark, files, encoding, None)
    lines = spark.read.text(list(map(escape_glob, files)), lineSep=options.for_spark("lineSep"))
    return lines.selectExpr("value as text")


def _scan(most_bytes: int | None, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Run on the executors. With `most_bytes` the rows are pieces of arrays, and else lines."""
    import pyarrow as pa

    fields, refusal = Fields(), None
    lines = (line for batch in batches for line in batch.column(0).to_pylist())
    try:
        for document in lines if most_bytes is None else _arrays(batches, most_bytes):
            fields.add(document)
    except DataError as error:
        fields, refusal = Fields(), str(error)
    columns = [pa.array([as_document(fields.tree)]), pa.array([refusal], pa.string())]
    yield pa.RecordBatch.from_arrays(columns, ["fields", "refusal"])


def _arrays(batches: Iterable[pa.RecordBatch], most_bytes: int) -> Iterator[bytes]:
    """Join the pieces of each file."""
    for _, parts in groupby(_parts(batches), itemgetter(0)):
        text = bytearray()
        for _, part in parts:
            text += part + b","
            if len(text) > most_bytes:
                raise DataError(
                    f"its JSON array is larger than the limit of {most_bytes >> 20:,} MiB, which "
                    f"is 1/{HEAP_PER_JSON_ARRAY} of the heap: write one record per line, or "
                    "raise spark.executor.memory (spark.driver.memory in local mode)"
                )
        yield bytes(text)


def _parts(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, bytes]]:
    """What each batch holds of each file, joined by Arrow since there is a piece for each value."""
    import pyarrow as pa
    import pyarrow.compute as pc

    for pieces, files in (batch.columns for batch in batches):
        for file in files.unique():
            of_file = pieces.filter(pc.equal(files, file))
            as_list = pa.ListArray.from_arrays([0, len(of_file)], of_file)
            yield file.as_py(), pc.binary_join(as_list, pa.scalar(b",", pieces.type))[0].as_py()
