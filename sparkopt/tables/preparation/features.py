"""Which columns become features, with the fills, scales and categories of the training rows."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from pyspark.ml.feature import StringIndexer
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkopt.errors import DataError
from sparkopt.tables.names import listed, match_column
from sparkopt.tables.preparation.columns import Columns, Kind, can_read_as, kind_of, stacked
from sparkopt.tables.preparation.options import DataConfig
from sparkopt.tables.preparation.table import (
    IS_MISSING,
    LOG,
    MISSING_CATEGORY,
    Feature,
    Scaling,
    numeric_parts,
)
from sparkopt.tables.preparation.target import LABEL, Target
from sparkopt.tables.reading import sql

_NAMED_LIKE_AN_ID = re.compile(r"(^|[\W_])(id|uuid|guid)$", re.IGNORECASE)
_MOST_CATEGORIES_OF_AN_ID = 1000
_FEWEST_VALUES_OF_AN_ID = 10
_KEPT_BITS = 16
_ROUNDING_NOISE = 1e-12
_LONG_TAIL_DOUBLINGS = 5  # from a column's median size to its 99th percentile


@dataclass(frozen=True)
class Candidate:
    """A column that may become a feature."""

    name: str
    kind: Kind
    alias: str  # a plain name to work under, or for a number or a date an element, as in x0[5]
    explicit: bool  # named in the config, so kept even if constant or like an identifier
    missing: int = 0


class _Summary(NamedTuple):
    """A column's values in the training rows."""

    present: int
    distinct: int  # approximate
    low: Any
    high: Any
    whole: bool


def find_label(columns: Columns, data: DataConfig) -> str | None:
    if data.task == "custom":
        return match_column(data.label, list(columns)) if data.label else None
    if data.label is None and not any(name.casefold() == "label" for name in columns):
        names = listed(list(columns), most=30)
        raise ValueError(f"name the column to predict with --label; there are {names}")
    name = match_column(data.label or "label", list(columns))
    if not can_read_as("category", columns[name][1]):
        raise DataError(
            f"label {name!r} is {columns[name][1].simpleString()}, and the job needs one class or "
            'number a row: name another label, or set data.task = "custom" for your own model'
        )
    return name


def find_candidates(
    columns: Columns, reserved: list[str], data: DataConfig, *, has_transform: bool
) -> list[Candidate]:
    """The columns that may become features, judging by the config and the types alone."""
    features, exclude, categorical, numeric = (
        [match_column(name, list(columns)) for name in names]
        for names in (data.features, data.exclude, data.categorical, data.numeric)
    )
    # Sorted, so that neither the order of the columns nor the case of the header changes the model.
    names = list(dict.fromkeys(features)) or sorted(columns, key=str.casefold)
    names = [name for name in names if name not in exclude and name not in reserved]
    explicit = {*features, *categorical, *numeric}
    if contradicted := explicit.difference(names) | set(categorical).intersection(numeric):
        raise ValueError(
            f"the [data] table gives two roles to {listed(sorted(contradicted))}: keep one"
        )
    if not names:
        raise DataError(f"no column is left to learn from besides {listed(reserved)}: add features")
    if len(names) > data.max_columns:
        raise DataError(
            f"there are {len(names):,} feature columns, and the limit is {data.max_columns:,}: "
            "pack them into one array column, or raise data.max_columns"
        )
    if data.prepare is False:
        return [Candidate(name, "raw", f"x{n}", True) for n, name in enumerate(names)]

    candidates: list[Candidate] = []
    unusable: dict[str, str] = {}
    for name in names:
        data_type = columns[name][1]
        kind: Kind | None = "category" if name in categorical else kind_of(data_type)
        if name in numeric and kind != "number":
            raise DataError(
                f"data.numeric names {name!r}, which is read as {data_type.simpleString()}: "
                "give its type in read.types"
            )
        if kind is None or not can_read_as(kind, data_type):
            unusable[name] = data_type.simpleString()
        elif kind == "bytes" and not (has_transform and len(names) == 1):
            unusable[name] = "binary"
        else:
            candidates.append(Candidate(name, kind, _alias(kind, candidates), name in explicit))
    if unusable:
        raise DataError(_explain_unusable(unusable))
    return candidates


def _alias(kind: Kind, before: list[Candidate]) -> str:
    """Adjacent numbers and dates share an array, so that the rows have few columns."""
    if kind not in ("number", "date"):
        return f"x{len(before)}"
    array, _, index = (before[-1].alias if before else "").rstrip("]").partition("[")
    return f"{array}[{int(index) + 1}]" if index else f"x{len(before)}[0]"


def select(
    training: DataFrame, rows: int, candidates: list[Candidate], data: DataConfig
) -> tuple[list[Candidate], dict[str, list[str]]]:
    """The candidates that are worth keeping, and the names of the others by reason."""
    summaries = _summarize(training, [c.alias for c in candidates if c.kind in ("number", "date")])
    summaries |= _summarize(
        training, [c.alias for c in candidates if c.kind == "category"], text=True
    )
    kept: list[Candidate] = []
    left_out: dict[str, list[str]] = {}
    for candidate in candidates:
        summary = summaries.get(candidate.alias)
        if summary is None:
            kept.append(candidate)
        elif reason := _reason_to_leave_out(candidate, summary, rows):
            left_out.setdefault(reason, []).append(candidate.name)
        else:
            kind = "category" if _is_id_code(candidate, summary) else candidate.kind
            if kind == "category" and summary.distinct > data.max_categories:
                raise DataError(
                    f"column {candidate.name!r} has about {summary.distinct:,} categories, and the "
                    f"limit is {data.max_categories:,}: add it to data.exclude, or raise "
                    "data.max_categories"
                )
            kept.append(replace(candidate, kind=kind, missing=rows - summary.present))
    if not kept:
        reasons = "".join(f"; {listed(names)}: {why}" for why, names in left_out.items())
        raise DataError(f"no column is left to learn from{reasons}: name some in data.features")
    return kept, left_out


def _explain_unusable(types: dict[str, str]) -> str:
    columns = ", ".join(f"{name!r} ({data_type})" for name, data_type in types.items())
    cure = "leave such columns out with data.exclude"
    if "binary" in types.values():
        cure += "; binary can be data.categorical, or the one feature of a trainer.transform"
    return f"a model cannot take column {columns}: {cure}; a trainer.collate_fn takes any column"


def _summarize(
    training: DataFrame, aliases: list[str], *, text: bool = False
) -> dict[str, _Summary]:
    """Summarize columns in one job."""
    if not aliases:
        return {}
    value = F.col("value")
    summaries = (
        stacked(training, aliases)
        .groupBy("position")
        .agg(
            F.count(value).alias("present"),
            F.approx_count_distinct(value, 0.02).alias("distinct"),
            F.min(value).alias("low"),
            F.max(value).alias("high"),
            (F.lit(False) if text else F.bool_and(value == F.rint(value))).alias("whole"),
        )
    )
    return {aliases[position]: _Summary(*facts) for position, *facts in summaries.collect()}


def _reason_to_leave_out(candidate: Candidate, summary: _Summary, rows: int) -> str | None:
    if not summary.present:
        return "always missing"
    if candidate.explicit:
        return None
    # A category that is sometimes missing does vary.
    if summary.low == summary.high and (candidate.kind != "category" or summary.present == rows):
        return "constant"
    return "like an identifier" if _is_identifier(candidate, summary) else None


def _is_identifier(candidate: Candidate, summary: _Summary) -> bool:
    if candidate.kind == "date" or summary.distinct < _FEWEST_VALUES_OF_AN_ID:
        return False
    mostly_unique = summary.distinct > summary.present / 2
    if _is_id_code(candidate, summary):
        return mostly_unique or summary.distinct > _MOST_CATEGORIES_OF_AN_ID
    if candidate.kind == "category":
        return mostly_unique
    counts_the_rows = summary.high - summary.low < 2 * summary.present
    return bool(summary.whole and counts_the_rows and summary.distinct > 0.93 * summary.present)


def _is_id_code(candidate: Candidate, summary: _Summary) -> bool:
    """Whether it is a column such as `store_id`: a category, even if written as a number."""
    is_code = candidate.kind == "category" or (candidate.kind == "number" and summary.whole)
    return is_code and not candidate.explicit and bool(_NAMED_LIKE_AN_ID.search(candidate.name))


def fit_statistics(
    training: DataFrame,
    candidates: list[Candidate],
    shapes: dict[str, tuple[int, ...]],
    target: Target | None,
    data: DataConfig,
) -> tuple[tuple[Feature, ...], Target | None]:
    """Learn each feature's scalings or categories, and the scale of a numeric label."""
    plain = [candidate.alias for candidate in candidates if candidate.kind == "number"]
    units = _fit_log_units(training, plain) if data.log_scale else {}
    if target and target.task == "regression" and data.standardize_label:
        training, plain = training.withColumn(LABEL, F.col(LABEL).cast("double")), [*plain, LABEL]
    dates = [candidate.alias for candidate in candidates if candidate.kind == "date"]
    scalings = _fit_scalings(training, plain, "number", units, data.fill)
    scalings |= _fit_scalings(training, dates, "date", {}, data.fill)
    categories = _fit_categories(training, [c.alias for c in candidates if c.kind == "category"])

    features = tuple(
        Feature(
            candidate.name,
            candidate.kind,
            _usable(scalings.get(candidate.alias, {}), candidate, data),
            categories.get(candidate.alias, ()),
            shapes.get(candidate.alias, ()),
            units.get(candidate.alias),
        )
        for candidate in candidates
    )
    if target and LABEL in scalings:
        label = scalings[LABEL]["value"]
        target = replace(target, mean=label.mean, scale=label.scale or 1.0)
    return features, target


def _usable(
    scalings: dict[str, Scaling], candidate: Candidate, data: DataConfig
) -> dict[str, Scaling]:
    if not (data.flag_missing and candidate.missing):
        scalings = {part: scaling for part, scaling in scalings.items() if part != IS_MISSING}
    if candidate.kind == "date":  # always standardised; a plain date has no time of day to keep
        varying = {part: scaling for part, scaling in scalings.items() if scaling.scale}
        return varying or {"time": replace(scalings["time"], scale=scalings["time"].mean or 1.0)}
    return {
        part: replace(s, scale=s.scale or 1.0) if data.standardize else Scaling(s.fill)
        for part, s in scalings.items()
    }


def _fit_log_units(training: DataFrame, aliases: list[str]) -> dict[str, float]:
    """Find the columns with a long tail, and for each about the 10th percentile of its sizes.

    Standardising squeezes nearly all of such a column into one point. Sizes are counted by powers
    of two, since an approximate quantile would depend on the order of the rows.
    """
    if not aliases:
        return {}
    values = stacked(training, aliases).where("value <> 0")
    sizes = values.groupBy("position", F.floor(F.log2(F.abs("value"))))
    histograms = defaultdict(list)
    for position, exponent, count in sorted(sizes.count().collect()):
        histograms[aliases[position]].append((exponent, count))
    units = {}
    for alias, histogram in histograms.items():
        exponents, counts = np.transpose(histogram)
        shares = counts.cumsum() / counts.sum()
        small, median, large = exponents[shares.searchsorted([0.1, 0.5, 0.99])]
        if large - median >= _LONG_TAIL_DOUBLINGS:
            units[alias] = 2.0 ** int(small)
    return units


def _fit_scalings(
    training: DataFrame, aliases: list[str], kind: Kind, log_units: dict[str, float], fill: str
) -> dict[str, dict[str, Scaling]]:
    """The scaling of each part of each column, in one job."""
    if not aliases:
        return {}
    units = sql.constants(log_units.get(alias, 1) for alias in aliases)
    parts = numeric_parts("value", kind, f"{units}[position]" if log_units else None)
    # An approximate median would depend on the order of the rows.
    filling = {"mean": "avg({0})", "median": "percentile_disc(0.5) within group (order by {0})"}
    moments = "struct(count({0}) / count(*), avg({0}), var_pop({0}), " + filling[fill] + ")"
    found = (
        stacked(training, aliases)
        .selectExpr("position", *(f"{value} as {part}" for part, value in parts.items()))
        .groupBy("position")
        .agg(F.count("*"), *(F.expr(moments.format(part)).alias(part) for part in parts))
    )
    return {
        aliases[position]: {
            part: _after_filling(rows, *facts)
            for part, facts in zip(parts, by_part, strict=True)
            if part != LOG or aliases[position] in log_units
        }
        for position, rows, *by_part in found.collect()
    }


def _after_filling(rows: int, present: float, mean: float, variance: float, fill: float) -> Scaling:
    """Scale a column of which the share `present` has these moments, and the rest is `fill`."""
    gap, missing = fill - mean, 1 - present
    variance = present * (variance + missing * gap * gap)
    return _rounded(fill, mean + missing * gap, math.sqrt(variance * rows / max(rows - 1, 1)))


def _rounded(fill: float, mean: float, deviation: float) -> Scaling:
    """Drop the last bits of each sum, which depend on how the rows were partitioned.

    `Trainer` orders rows by a hash of their values, so a last bit would change every batch.
    """
    if deviation <= _ROUNDING_NOISE * abs(mean):
        deviation = 0.0
    _, exponent = math.frexp(deviation or mean)
    unit = math.ldexp(1.0, exponent - _KEPT_BITS)
    return Scaling(*(round(value / unit) * unit for value in (fill, mean, deviation)))


def _fit_categories(training: DataFrame, aliases: list[str]) -> dict[str, tuple[str, ...]]:
    if not aliases:
        return {}
    indexer = StringIndexer(
        inputCols=aliases, outputCols=[f"{s}_index" for s in aliases], stringOrderType="alphabetAsc"
    )
    labels = indexer.fit(training.select(*aliases).fillna(MISSING_CATEGORY)).labelsArray
    return dict(zip(aliases, map(tuple, labels), strict=True))
