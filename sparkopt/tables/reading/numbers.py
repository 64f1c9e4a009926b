"""Numbers as people write them. The patterns mean the same to Python and to Java."""

import re
from collections.abc import Collection

from sparkopt.tables.reading import sql


def _digits(group: str) -> str:
    """Up to 18 digits, which fit a bigint, perhaps grouped in thousands."""
    return rf"(?:0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}}){{1,5}})"


def _fraction(decimal: str, group: str) -> str:
    mantissa = rf"(?:\d+|{_digits(group)})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return rf"(?:{mantissa})(?:[eE][+-]?\d+)?"


# A number has the first shape that it matches. A shape ends with the decimal mark that it proves.
WHOLE, PADDED, HUGE = "whole", "zero-padded", "huge"
_SHAPES = {
    WHOLE: _digits(""),
    PADDED: r"0\d{1,17}",
    HUGE: r"\d+",
    "either 1.234": r"[1-9]\d{0,2}\.\d{3}",
    "either 1,234": r"[1-9]\d{0,2},\d{3}",
    "whole.": rf"{_digits(',')}(?:\.0+)?",
    "whole,": rf"{_digits('.')}(?:,0+)?",
    "scientific": r"\d+[eE][+-]?\d+|(?i:inf|infinity)",
    "fraction.": _fraction(".", ","),
    "fraction,": _fraction(",", "."),
}
SHAPES = frozenset(_SHAPES)
CODES = frozenset({PADDED, HUGE})  # postcodes and identifiers, which a number would not keep
AMBIGUOUS = frozenset({"either 1.234", "either 1,234"})

# Nearly every number has one of these spellings, and needs neither `bare` nor `_SHAPES`.
COMMON = {
    WHOLE: r"-?(?:0|[1-9]\d{0,17})",
    "either 1.234": r"-?[1-9]\d{0,2}\.\d{3}",
    "whole.": r"-?(?:0|[1-9]\d{0,17})\.0+",
    "fraction.": r"-?\d+\.\d+(?:[eE][+-]?\d+)?",
    "either 1,234": r"-?[1-9]\d{0,2},\d{3}",
    "whole,": r"-?(?:0|[1-9]\d{0,17}),0+",
    "fraction,": r"-?\d+,\d+",
}
_UNIT = (
    r"[$€£¥₹]|(?:%|°[CF]?|[kcm]m|[km]g|ml|lbs?|kWh?|km/h|mph|USD|EUR|GBP|CHF)$"
    r"|(?<= )(?:[gmshlLt]|ms|min|ft|in|oz|m²|m2)$"
)
LIKELY = r"[-+−(]*[$€£¥₹]? ?[-+−]?(?:[.,]?[0-9０-９].{0,60}|(?i:inf|infinity))"


def is_number(text: str) -> bool:
    digits = re.sub(_UNIT, "", text).strip("+-−() ").replace("\xa0", " ").replace("\u202f", " ")
    return any(re.fullmatch(pattern, digits) for pattern in _SHAPES.values())


def is_whole(shape: str, decimal: str) -> bool:
    """Whether a number of this shape fits a bigint."""
    grouped = shape in AMBIGUOUS and decimal not in shape
    return shape.startswith(WHOLE) or shape == PADDED or grouped


def unit(cell: str) -> str:
    return sql.extract(cell, f"({_UNIT})")


def bare(cell: str) -> str:
    """`cell` in ASCII with no unit, and with its minus sign in front."""
    text = sql.translate(cell, "−０１２３４５６７８９．，", "-0123456789.,")
    text = f"trim({sql.replace(text, _UNIT)})"
    return sql.replace(text, r"^\( ?(.*?) ?\)$|^([^-]+)-$", "-$1$2")


def shape(bare_cell: str) -> str:
    branches = [(sql.matches(bare_cell, f"[+-]?(?:{p})"), f"'{s}'") for s, p in _SHAPES.items()]
    return sql.case(branches, "null")


def parse(cell: str, type_name: str, decimal: str, shapes: Collection[str], common: bool) -> str:
    """The value of `cell`, which has one of `shapes`, in its `COMMON` spelling if `common`."""
    group = "," if decimal == "." else "."
    if not common:
        cell = sql.translate(bare(cell), f"{decimal}{group} '’", ".")
    elif decimal == "," or "either 1,234" in shapes:
        cell = f"replace(replace({cell}, '{group}'), '{decimal}', '.')"
    if type_name == "bigint" and any(shape != WHOLE for shape in shapes):
        cell = f"substring_index({cell}, '.', 1)"
    return f"try_cast({cell} as {type_name})"
