"""Splits the head of a delimited file into records, as Spark's reader will split the rest."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

SPACES = " "  # as a separator: any run of spaces and tabs
SPACED_FIELD = r'"[^"]*"|\S+'


@dataclass(frozen=True)
class Record:
    line: int
    text: str
    cells: tuple[str, ...]
    open_quote: bool = False

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def extent(self) -> int:
        """The number of cells up to the last that is not empty."""
        return max((i for i, cell in enumerate(self.cells, 1) if cell), default=0)


def split_records(text: str, separator: str, escape: str = '"', line: int = 1) -> Iterator[Record]:
    """The records of `text`, whose lines end with "\\n" and are numbered from `line`."""
    if separator == SPACES:
        for number, row in enumerate(text.split("\n")[:-1], line):
            yield Record(number, row, tuple(c.strip('"') for c in re.findall(SPACED_FIELD, row)))
        return
    end, escaped = rf"{re.escape(separator)}|\n", re.escape(escape + '"')
    field = re.compile(rf'(?: *"((?:{escaped}|[^"])*+)" *|(.*?))({end})')
    start = position = 0
    cells: list[str] = []
    open_quote = False
    while match := field.match(text, position):
        quoted, bare, ending = match.groups()
        cells.append((bare if quoted is None else quoted.replace(escape + '"', '"')).strip())
        open_quote |= quoted is None and cells[-1].startswith('"') and bare.count('"') == 1
        position = match.end()
        if ending == "\n":
            yield Record(line, text[start : position - 1], tuple(cells), open_quote)
            line += text.count("\n", start, position)
            start, cells, open_quote = position, [], False


def detect_escape(text: str) -> str:
    """What precedes a quote inside a quoted field: a backslash if Spark wrote the file."""
    return "\\" if re.search(r'\\"[^",;|\t\n]', text) and not re.search(r'[^\\]""\w', text) else '"'
