"""Sorts columns into kinds, and casts each kind to one type, whatever the file's format."""

import math
import sys
from collections.abc import Iterable
from typing import Literal

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkopt.tables.reading import sql

Kind = Literal["number", "category", "date", "array", "bytes", "raw"]

_DAY = 86_400
_CYCLES = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}

Columns = dict[str, tuple[str, T.DataType]]
"""For each of the user's names, a plain one that can stand in SQL, and the type."""


def quoted(name: str) -> Column:
    return F.col("`" + name.replace("`", "``") + "`")


def unused_name(stem: str, taken: Iterable[str]) -> str:
    folded = {name.casefold() for name in taken}
    while stem.casefold() in folded:
        stem += "_"
    return stem


def flatten(frame: DataFrame) -> tuple[DataFrame, Columns]:
    """`frame` under plain names, and then its structs' fields, as the columns `struct.field`."""
    columns: Columns = {}
    fields: list[Column] = []

    def add(name: str, struct: Column, data_type: T.StructType) -> None:
        for field in data_type:
            if isinstance(field.dataType, T.StructType):
                add(f"{name}.{field.name}", struct[field.name], field.dataType)
            else:
                columns[f"{name}.{field.name}"] = (alias := f"f{len(fields)}"), field.dataType
                fields.append(struct[field.name].alias(alias))

    for place, field in enumerate(frame.schema):
        if isinstance(field.dataType, T.StructType):
            add(field.name, F.col(f"c{place}"), field.dataType)
        else:
            columns[field.name] = f"c{place}", field.dataType
    plain = frame.toDF(*(f"c{place}" for place in range(len(frame.schema))))
    return plain.select("*", *fields) if fields else plain, columns


def stacked(frame: DataFrame, columns: Iterable[str]) -> DataFrame:
    """A row with `position` and `value` for each cell, so that a query is one size at any width."""
    return frame.selectExpr(f"posexplode({sql.array(columns)}) as (position, value)")


def kind_of(data_type: T.DataType) -> Kind | None:
    """None for a type that no model can take."""
    if isinstance(data_type, T.NumericType | T.BooleanType | T.NullType):
        return "number"
    if isinstance(data_type, T.StringType):
        return "category"
    if isinstance(data_type, T.DateType | T.TimestampType | T.TimestampNTZType):
        return "date"
    if isinstance(data_type, T.BinaryType):
        return "bytes"
    if isinstance(data_type, T.ArrayType):
        element = data_type.elementType
        holds_numbers = isinstance(element, T.NumericType | T.BooleanType | T.ArrayType)
        return "array" if holds_numbers and kind_of(element) else None
    return "array" if isinstance(data_type, VectorUDT) else None


def can_read_as(kind: Kind, data_type: T.DataType) -> bool:
    natural = kind_of(data_type)
    if kind == "category":
        return natural not in ("array", None)
    if kind == "raw":
        return True
    return natural == kind or (kind == "date" and isinstance(data_type, T.NullType))


def canonical(value: str, data_type: T.DataType, kind: Kind) -> str:
    """SQL for numbers and dates as doubles, and categories as text; null where it is missing."""
    if kind == "number":
        return _as_number(value, data_type)
    if kind == "category":
        return _as_text(value, data_type)
    if kind == "date":
        return _as_seconds(f"date({value})" if isinstance(data_type, T.NullType) else value)
    return value


def date_parts(seconds: str) -> dict[str, str]:
    """SQL for the time itself, and for where it falls in the year, week and day on a circle."""
    parts = {"time": seconds}
    for cycle, period in _CYCLES.items():
        angle = f"pmod({seconds}, {sql.double(period)}) * {sql.double(2 * math.pi / period)}"
        parts |= {f"{cycle}_sin": f"sin({angle})", f"{cycle}_cos": f"cos({angle})"}
    return parts


def axis_lengths(column: Column, data_type: T.DataType) -> list[Column]:
    """The shape of one row of an array or vector column."""
    if isinstance(data_type, VectorUDT):
        vector = F.unwrap_udt(column)
        return [F.when(column.isNotNull(), F.coalesce(vector["size"], F.size(vector["values"])))]
    if not isinstance(data_type, T.ArrayType):
        return []
    length = F.when(column.isNotNull(), F.size(column))
    return [length, *axis_lengths(F.get(column, 0), data_type.elementType)]


def _as_number(value: str, data_type: T.DataType) -> str:
    if isinstance(data_type, T.FloatType):
        value = f"string({value})"  # so that 39.1 is the double 39.1, as it is in a CSV
    number = value if isinstance(data_type, T.DoubleType) else f"double({value})"
    if isinstance(data_type, T.FloatType | T.DoubleType):
        largest = sql.double(sys.float_info.max)  # Spark sorts NaN above infinity
        return f"if(abs({number}) <= {largest}, {number}, null)"
    return number


def _as_text(value: str, data_type: T.DataType) -> str:
    if isinstance(data_type, T.FractionalType):  # 3.0 and 3 are one category
        number = _as_number(value, data_type)
        is_whole = f"abs({number}) < {sql.double(2**53)} and {number} = rint({number})"
        return f"if({is_whole}, string(bigint({number})), string({number}))"
    return f"if(trim(string({value})) <> '', string({value}), null)"


def _as_seconds(moment: str) -> str:
    """Seconds since 1970 on the clock of the session's time zone."""
    days = f"double(datediff({moment}, '1970-01-01'))"
    return f"({days} * {_DAY} + hour({moment}) * 3600 + minute({moment}) * 60 + second({moment}))"
