"""Values that differ only in case or spacing."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from pyspark.sql import Column
from pyspark.sql import functions as F


def essence(text: str) -> str:
    """Give what the spellings of one value have in common."""
    return _unspaced(text).lower()


def essence_of(text: Column) -> Column:
    """Compute `essence` in Spark."""
    return F.regexp_replace(F.lower(text), r"(?U)\s", "")


def respell(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each rarer spelling of a word to its commonest. A code such as "A" keeps its case."""
    alike = defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        alike[essence(value)].append(value)
    usual: dict[str, str] = {}
    for spellings in alike.values():
        key = essence if _is_word(spellings) else _unspaced
        commonest: dict[str, str] = {}
        usual |= {value: commonest.setdefault(key(value), value) for value in spellings}
    return {value: spelling for value, spelling in usual.items() if value != spelling}


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _is_word(spellings: Collection[str]) -> bool:
    """Tell "No" and "NO" from codes, in which case has a meaning: "a", "Bb" or "mW"."""
    words = [word for spelling in spellings for word in re.findall(r"[^\W\d_]+", spelling)]
    plainly_cased = all(word in (word.lower(), word.upper(), word.capitalize()) for word in words)
    return plainly_cased and len(set("".join(words).lower())) > 1
