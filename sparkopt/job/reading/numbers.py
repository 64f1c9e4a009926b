"""Numbers as people write them. The patterns mean the same to Python and to Java."""

import re

from sparkopt.job.reading import sql


def _digits(group: str) -> str:
    """Up to 18 digits, which fit a bigint, perhaps grouped in thousands."""
    return rf"(?:0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}}){{1,5}})"


def _fraction(decimal: str, group: str) -> str:
    mantissa = rf"(?:\d+|{_digits(group)})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return rf"(?:{mantissa})(?:[eE][+-]?\d+)?"


# A number has the first shape that it matches. A shape ends with the decimal mark that it proves.
WHOLE, CODE = "whole", "code"
_SHAPES = {
    WHOLE: _digits(""),
    CODE: r"\d+",  # a leading zero, or too long for a bigint
    "either 1.234": r"[1-9]\d{0,2}\.\d{3}",
    "either 1,234": r"[1-9]\d{0,2},\d{3}",
    "whole.": rf"{_digits(',')}(?:\.0+)?",
    "whole,": rf"{_digits('.')}(?:,0+)?",
    "scientific": r"\d+[eE][+-]?\d+|(?i:inf|infinity)",
    "fraction.": _fraction(".", ","),
    "fraction,": _fraction(",", "."),
}
SHAPES = frozenset(_SHAPES)
AMBIGUOUS = frozenset({"either 1.234", "either 1,234"})

# Nearly every number has one of these spellings, and needs neither `bare` nor `_SHAPES`.
COMMON = {
    WHOLE: r"-?(?:0|[1-9]\d{0,17})",
    "fraction.": r"-?(?![1-9]\d{0,2}\.\d{3}$)\d+\.\d*[1-9]\d*(?:[eE][+-]?\d+)?",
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
    return shape.startswith(WHOLE) or shape == CODE or (shape in AMBIGUOUS and decimal not in shape)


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


def parse(cell: str, type_name: str, decimal: str, common: bool) -> str:
    """The value of `cell`. `common` promises that it has one of the `COMMON` spellings."""
    if common:
        return f"try_cast({cell} as {type_name})"
    group = "," if decimal == "." else "."
    text = sql.translate(bare(cell), f"{decimal}{group} '’", ".")
    if type_name == "bigint":
        text = sql.replace(text, r"\.0*$")
    return f"try_cast({text} as {type_name})"
