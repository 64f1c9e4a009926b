"""Column names: tidying, matching, and showing them in a message."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from sparkopt.errors import DataError


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


@lru_cache(maxsize=1 << 15)  # since each of thousands of names may be compared with all the others
def fold(name: str) -> str:
    """What two spellings of one name have in common."""
    return tidy(name).casefold()


def match_column(name: str, columns: Iterable[str]) -> str:
    """The column that `name` means, ignoring case and surrounding space."""
    columns = list(columns)
    if name in columns:
        return name
    matches = [column for column in columns if fold(column) == fold(name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise DataError(f"{name!r} could be any of {listed(matches)}: spell it exactly")
    folded = {fold(column): column for column in columns}
    nearest = difflib.get_close_matches(fold(name), folded, n=1, cutoff=0.3)
    guess = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    raise DataError(f"There is no column {name!r}.{guess} The columns are {listed(columns)}")


def find_duplicate(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if fold(name) in seen:
            return name
        seen.add(fold(name))
    return None


def shown(text: str, width: int = 60) -> str:
    """`text` quoted on one short line."""
    return repr(text if len(text) <= width else text[: width - 3] + "...")


def listed(items: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(shown, items[:most])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
