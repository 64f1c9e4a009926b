"""A fitted preparation: plain values that turn a table into features under any Spark version."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import groupby

from pyspark.ml.feature import OneHotEncoder, StringIndexerModel, VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from sparkopt.errors import DataError
from sparkopt.spark.sessions import require_spark_ml
from sparkopt.tables.names import counted, match_column, shown
from sparkopt.tables.preparation.columns import (
    Columns,
    Kind,
    can_read_as,
    canonical,
    date_parts,
    flatten,
    unused_name,
)
from sparkopt.tables.preparation.target import Target, normalized
from sparkopt.tables.reading import sql

MISSING_CATEGORY = "(missing)"
LOG, IS_MISSING = "log", "is_missing"  # parts of a number
VECTOR = "vector"
_NAMED_VALUES = 5
_FEW_COLUMNS = 6
_NO_LABEL = " "  # a blank value is missing, so this padding matches no category


@dataclass(frozen=True)
class Scaling:
    """How one number is filled in where it is missing, and then standardised."""

    fill: float
    mean: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Feature:
    """One column as the model gets it. Its kind decides which of the other fields are set."""

    name: str
    kind: Kind
    scalings: dict[str, Scaling] = field(default_factory=dict)  # by part; see `numeric_parts`
    categories: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    log_unit: float | None = None  # the size from which the part "log" is logarithmic

    @property
    def passes_through(self) -> bool:
        return self.kind in ("array", "bytes", "raw")

    @property
    def width(self) -> int:
        if self.passes_through:
            return math.prod(self.shape)
        return len(self.scalings) + len(self.categories)

    @property
    def category_keys(self) -> tuple[str, ...]:
        """`categories` in lower case and without spaces, for matching other spellings."""
        keys = list(map(normalized, self.categories))
        copies = Counter(keys)
        # Categories that become equal get a key with a space, which no value can match.
        return tuple(key if copies[key] == 1 else f" {place}" for place, key in enumerate(keys))


@dataclass(frozen=True)
class TablePreparation:
    """All that was learnt about the columns from the training rows."""

    features: tuple[Feature, ...]
    target: Target | None  # None if the label, where there is one, is used as it is
    match_spellings: bool = False  # whether "Male" counts as the category "male"

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """An array that is the only feature keeps its shape; anything else is joined flat."""
        first = self.features[0]
        if self.is_raw or (len(self.features) == 1 and first.passes_through):
            return first.shape or None
        return (sum(feature.width for feature in self.features),)

    @property
    def outputs(self) -> int | None:
        return self.target.outputs if self.target else None

    @property
    def is_raw(self) -> bool:
        """Whether the model gets the columns as they are, each on its own."""
        return self.features[0].kind == "raw"

    @property
    def has_vector(self) -> bool:
        """Whether it has numbers, dates or categories, which are joined into one input."""
        return not all(feature.passes_through for feature in self.features)

    def add_features(self, frame: DataFrame) -> tuple[DataFrame, list[str]]:
        """`frame` with the model's inputs among its columns, and their names."""
        flat, columns = flatten(frame)
        values = [read_column(columns, feature.name, feature.kind) for feature in self.features]
        # An array stays under its own name, for Trainer's messages.
        arrays = {f.name: v for f, v in zip(self.features, values, strict=True) if f.passes_through}
        present = {name.casefold(): name for name in frame.columns}
        added = {name: value for name, value in arrays.items() if name.casefold() not in present}
        inputs = [present.get(name.casefold(), name) for name in arrays]
        if self.has_vector:
            vector = unused_name("features", [*frame.columns, *(f.name for f in self.features)])
            flat, inputs = self.add_vector(flat, values), [vector, *inputs]
            added[vector] = VECTOR
        kept = *flat.columns[: len(frame.columns)], *added.values()
        return flat.selectExpr(*kept).toDF(*frame.columns, *added), inputs

    def describe_unseen(self, frame: DataFrame) -> list[str]:
        """Say which values of `frame` were no category in training, and what becomes of them."""
        features = {f"x{n}": f for n, f in enumerate(self.features) if f.kind == "category"}
        if not features:
            return []
        flat, columns = flatten(frame)
        values = [
            f"{_or_missing(read_column(columns, feature.name, 'category'))} as {alias}"
            for alias, feature in features.items()
        ]
        indexed = _add_indices(flat.selectExpr(*values), features, self.match_spellings)
        return _describe_unseen(indexed, features)

    def add_vector(self, frame: DataFrame, values: Sequence[str]) -> DataFrame:
        """Add VECTOR and its parts to a frame of plain names. `values` are canonical, as SQL."""
        require_spark_ml(frame)
        added: list[Column] = []
        inputs: list[str] = []
        categories: dict[str, Feature] = {}
        joined = (
            pair for pair in zip(self.features, values, strict=True) if not pair[0].passes_through
        )
        for are_categories, run in groupby(joined, lambda pair: pair[0].kind == "category"):
            if not are_categories:
                inputs.append(f"part{len(added)}")
                added.append(_scaled(list(run), inputs[-1]))
                continue
            for feature, value in run:
                categories[alias := f"part{len(added)}"] = feature
                inputs.append(f"{alias}_hot")
                added.append(F.expr(f"{_or_missing(value)} as {alias}"))
        frame = frame.select("*", *added)
        if categories:
            frame = _add_one_hot(_add_indices(frame, categories, self.match_spellings), categories)
        return VectorAssembler(inputCols=inputs, outputCol=VECTOR).transform(frame)


def _scaled(numbers: Sequence[tuple[Feature, str]], alias: str) -> Column:
    """One vector of the parts of these numbers and dates, filled in and standardised."""
    inputs = [(place, part) for place, (f, _) in enumerate(numbers) for part in f.scalings]
    scalings = (astuple(numbers[place][0].scalings[part]) for place, part in inputs)
    fill, mean, scale = map(sql.constants, zip(*scalings, strict=True))
    units = sql.constants(numbers[place][0].log_unit or 1 for place, _ in inputs)
    formulas = numeric_parts("x", "number", f"{units}[i]") | date_parts("x")
    used = sorted({part for _, part in inputs})
    parts = sql.constants((used.index(part) for _, part in inputs), "int")
    chosen = sql.case(
        [(f"{parts}[i] = {n}", formulas[part]) for n, part in enumerate(used)], "null"
    )
    sources = sql.gather(sql.array(value for _, value in numbers), (place for place, _ in inputs))
    scaled = f"(coalesce({chosen}, {fill}[i]) - {mean}[i]) / {scale}[i]"
    vector = array_to_vector(F.expr(f"transform({sources}, (x, i) -> {scaled})"))
    # Without the size, VectorAssembler would run a job to find it.
    return vector.alias(alias, metadata={"ml_attr": {"num_attrs": len(inputs)}})


def numeric_parts(value: str, kind: Kind, log_unit: str | None = None) -> dict[str, str]:
    """SQL for the inputs that a number or a date can supply. A feature's `scalings` choose some."""
    parts = date_parts(value) if kind == "date" else {"value": value}
    if log_unit:
        # A logarithm that takes zero too. Spark 3.5's asinh is inexact below zero, then infinite.
        parts[LOG] = f"signum({value}) * asinh(abs({value}) / {log_unit})"
    return parts | {IS_MISSING: f"double({value} is null)"}


def read_column(columns: Columns, name: str, kind: Kind) -> str:
    """SQL for the canonical value of the column that `name` matches, if it reads as `kind`."""
    column, data_type = columns[name if name in columns else match_column(name, columns)]
    if not can_read_as(kind, data_type):
        raise DataError(
            f"column {name!r} is {data_type.simpleString()} here, but of the kind {kind!r} in the "
            "training rows: convert it, or give its type in read.types"
        )
    return canonical(column, data_type, kind)


def _or_missing(category: str) -> str:
    return f"coalesce({category}, {sql.literal(MISSING_CATEGORY)})"


def _add_one_hot(frame: DataFrame, columns: Collection[str]) -> DataFrame:
    """Add `COLUMN_hot` for each `COLUMN_index`. An unseen value becomes all zeros."""
    indices, hot = ([f"{column}_{step}" for column in columns] for step in ("index", "hot"))
    # The encoder drops the last index. It finds the sizes in the metadata, so `fit` reads no rows.
    return OneHotEncoder(inputCols=indices, outputCols=hot).fit(frame).transform(frame)


def _describe_unseen(frame: DataFrame, columns: Mapping[str, Feature]) -> list[str]:
    """Count the values that are not among the known ones, and name the commonest, in one job."""
    cells = []
    for column, feature in columns.items():
        exact, index, size = f"{column}_place", f"{column}_index", len(feature.categories)
        cells.append(
            f"struct('{column}' as column, {column} as value, {exact} >= {size} as unseen, "
            f"if({index} < {size}, int({index}), null) as match)"
        )
    unseen = frame.selectExpr(f"inline(array({', '.join(cells)}))").where("unseen")
    group = Window.partitionBy("column", F.isnull("match"))
    commonest = (
        unseen.groupBy("column", "value", "match")
        .count()
        .withColumn("total", F.sum("count").over(group))
        .withColumn("rank", F.row_number().over(group.orderBy(F.desc("count"), "value")))
        .where(F.col("rank") <= _NAMED_VALUES)
    )
    examples = defaultdict(list)
    for row in sorted(commonest.collect(), key=lambda row: (row.column, row.rank)):
        feature, rows = columns[row.column], counted(row.total, "row")
        if row.match is None:
            finding = f"no category of training matches in {rows}, such as"
            example = shown(row.value)
        else:
            finding = f"another spelling was matched in {rows}, such as"
            example = f"{shown(row.value)} for {shown(feature.categories[row.match])}"
        examples[f"{feature.name!r}: {finding}"].append(example)
    return [f"{finding} {', '.join(named)}." for finding, named in examples.items()]


def _add_indices(frame: DataFrame, columns: Mapping[str, Feature], respelt: bool) -> DataFrame:
    """Add `COLUMN_index`: the place of each value or, if `respelt`, of another spelling of it.

    An unseen value comes just after the known ones.
    """
    keys = {f"{column}_key": column for column in columns if respelt}
    as_keys = (F.regexp_replace(F.lower(c), r"(?U)\s", "").alias(key) for key, c in keys.items())
    labels = {column: feature.categories for column, feature in columns.items()}
    labels |= {key: columns[column].category_keys for key, column in keys.items()}
    frame, indices = _add_places(frame.select("*", *as_keys), labels), []
    for column, feature in columns.items():
        size = len(feature.categories)
        nearest = f"{column}_key_place, " if respelt else ""
        metadata = {"ml_attr": {"type": "nominal", "num_vals": size + 1}}
        index = F.expr(f"least({column}_place, {nearest}{size})")
        indices.append(index.alias(f"{column}_index", metadata=metadata))
    return frame.select("*", *indices)


def _add_places(frame: DataFrame, labels: Mapping[str, Sequence[str]]) -> DataFrame:
    """Add `COLUMN_place`, which lies past the column's labels for any other value.

    An indexer for each column would deepen the plan until the JVM's stack overflows. One for many
    needs lists of one length, so those within a factor of two are padded and share it.
    """
    alike = defaultdict(list)
    for column, known in labels.items():
        alike[len(known).bit_length()].append(column)
    for columns in alike.values():
        if len(columns) <= _FEW_COLUMNS:  # pyspark sends one list faster than a table of them
            for c in columns:
                indexer = StringIndexerModel.from_labels(list(labels[c]), c, f"{c}_place", "keep")
                frame = indexer.transform(frame)
            continue
        longest = max(len(labels[column]) for column in columns)
        padded = [[*labels[c], *[_NO_LABEL] * (longest - len(labels[c]))] for c in columns]
        places = [f"{column}_place" for column in columns]
        indexer = StringIndexerModel.from_arrays_of_labels(padded, columns, places, "keep")
        frame = indexer.transform(frame)
    return frame
