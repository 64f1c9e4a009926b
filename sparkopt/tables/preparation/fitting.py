"""Fit a table's preparation: split the rows, choose target and features, learn their statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkopt.errors import DataError
from sparkopt.spark.sessions import cached
from sparkopt.tables.names import counted, listed, match_column
from sparkopt.tables.preparation.columns import (
    Columns,
    axis_lengths,
    canonical,
    flatten,
    unused_name,
)
from sparkopt.tables.preparation.features import (
    Candidate,
    find_candidates,
    find_label,
    fit_statistics,
    select,
)
from sparkopt.tables.preparation.options import DataConfig
from sparkopt.tables.preparation.split import (
    IS_TRAINING,
    Examples,
    content_of,
    describe_split,
    mark_training,
    split_duplicates,
)
from sparkopt.tables.preparation.table import IS_MISSING, VECTOR, TablePreparation, read_column
from sparkopt.tables.preparation.target import LABEL, LabelSummary, choose_target, summarize_label
from sparkopt.tables.reading import sql

_WEIGHT = "w"


@dataclass(frozen=True)
class _Roles:
    """Which column is the label, which is the weight, and which may become features."""

    columns: Columns
    label: str | None
    weight: str | None
    candidates: list[Candidate]
    encodes_label: bool

    @property
    def label_type(self) -> T.DataType:
        """NullType if there is no label, or if it is passed to the model unchanged."""
        return self.columns[self.label][1] if self.label and self.encodes_label else T.NullType()

    def select(self, flat: DataFrame, columns: Columns) -> DataFrame:
        """The columns in use, in canonical form and under their aliases."""
        values = []
        for name, run in groupby(self.candidates, lambda c: c.alias.partition("[")[0]):
            cells = {c.alias: read_column(columns, c.name, c.kind) for c in run}
            values.append(f"{cells.get(name) or sql.array(cells.values())} as {name}")
        label = "true"  # with no label column, no row is left out for the lack of one
        if self.label:
            label = read_column(columns, self.label, "category" if self.encodes_label else "raw")
        values.append(f"{label} as {LABEL}")
        if self.weight:
            values.append(f"{read_column(columns, self.weight, 'number')} as {_WEIGHT}")
        return flat.selectExpr(*sql.wide(values))


@dataclass(frozen=True)
class _Totals:
    """What the first pass over the rows finds."""

    rows: int
    distinct_rows: int  # approximate
    training_rows: int  # those that have a label
    label: LabelSummary
    shapes: dict[str, tuple[int, ...]]  # the usual one of each array, by its alias


@contextmanager
def prepare_table(
    frame: DataFrame,
    validation: DataFrame | None,
    data: DataConfig,
    *,
    seed: int,
    has_transform: bool,
    may_cache: bool = True,
) -> Iterator[tuple[TablePreparation, Examples]]:
    """Fit a preparation on the training rows, and apply it to them and to the validation rows.

    Without `validation`, a share of `frame` is split off. The rows may be cached, so use the
    examples before the block ends.
    """
    flat, columns = flatten(frame)
    roles = _assign_roles(columns, data, has_transform)
    held_out = None if validation is None else roles.select(*flatten(validation))
    rows = mark_training(roles.select(flat, columns), held_out, data, seed)
    # Arrays alone need no statistics, so they are read too seldom to be worth caching.
    has_statistics = any(c.kind not in ("array", "bytes", "raw") for c in roles.candidates)
    with cached(rows, may_cache and has_statistics):
        marked, totals = rows, _totals(rows, roles)
        if validation is None and totals.distinct_rows < totals.rows / 2:
            marked = split_duplicates(rows, data, seed)
            totals = _totals(marked, roles)
        preparation, examples = _fit(marked, totals, roles, data)
        if validation is not None:
            examples.notes.extend(
                f"Validation, {n}" for n in preparation.describe_unseen(validation)
            )
        yield preparation, examples


def _assign_roles(columns: Columns, data: DataConfig, has_transform: bool) -> _Roles:
    label = find_label(columns, data)
    weight = match_column(data.weight, list(columns)) if data.weight else None
    if weight and weight == label:
        raise ValueError(f"{label!r} cannot be both the label and the weight: keep one role")
    reserved = [name for name in (label, weight) if name]
    candidates = find_candidates(columns, reserved, data, has_transform=has_transform)
    return _Roles(columns, label, weight, candidates, encodes_label=data.task != "custom")


def _fit(
    rows: DataFrame, totals: _Totals, roles: _Roles, data: DataConfig
) -> tuple[TablePreparation, Examples]:
    if totals.rows and not totals.label.present:
        raise DataError(f"label {roles.label!r} is missing in every row: name another label")
    validation_rows = totals.label.present - totals.training_rows
    notes = [describe_split(totals.training_rows, validation_rows, data)]
    if unlabelled := totals.rows - totals.label.present:
        notes.append(f"Left out {counted(unlabelled, 'row')} whose {roles.label!r} is missing")

    rows = rows.where(F.col(LABEL).isNotNull())
    target = None
    if roles.label and roles.encodes_label:
        target, lines, respelt = choose_target(
            rows, roles.label, roles.label_type, totals.label, data
        )
        notes += lines
        rows = rows.replace([*respelt], [*respelt.values()], [LABEL]) if respelt else rows
    else:
        label = f"the label {roles.label!r} as it is" if roles.label else "no label"
        notes.append(f"Task: your own, with {label}")
    if empty := [c.name for c in roles.candidates if not all(totals.shapes.get(c.alias, ()))]:
        raise DataError(f"column {empty[0]!r} is empty in most rows: add it to data.exclude")
    kept, left_out = select(rows.where(IS_TRAINING), totals.training_rows, roles.candidates, data)
    rows, kept = _retype(rows, kept)
    features, target = fit_statistics(rows.where(IS_TRAINING), kept, totals.shapes, target, data)
    preparation = TablePreparation(features, target, data.match_spellings)
    _check_width(preparation, data)

    notes += _describe(preparation, kept, left_out, data)
    training, validation, inputs = _encode(rows, preparation, kept, roles)
    return preparation, Examples(
        training=training,
        validation=validation,
        training_rows=totals.training_rows,
        unlabelled_rows=unlabelled,
        features=inputs,
        label=roles.label,
        weight=roles.weight,
        notes=notes,
    )


def _totals(rows: DataFrame, roles: _Roles) -> _Totals:
    """Count the rows, summarize the label and find the usual shape of each array, in one job."""
    shapes = {}
    for candidate in roles.candidates:
        if candidate.kind == "array":
            lengths = axis_lengths(F.col(candidate.alias), roles.columns[candidate.name][1])
            medians = F.array(*(F.percentile_approx(n, 0.5) for n in lengths))
            shapes[candidate.alias] = medians.alias(candidate.alias)  # Spark 3.5 cannot name it
    count, distinct, training, label, *found = rows.agg(
        F.count("*"),
        F.approx_count_distinct(F.xxhash64(*content_of(rows))),
        F.count_if(F.col(IS_TRAINING) & F.col(LABEL).isNotNull()),
        summarize_label(roles.label_type),
        *shapes.values(),
    ).collect()[0]
    by_alias = dict(zip(shapes, map(tuple, found), strict=True))
    return _Totals(count, distinct, training, LabelSummary(**label.asDict()), by_alias)


def _retype(rows: DataFrame, kept: list[Candidate]) -> tuple[DataFrame, list[Candidate]]:
    """Numbers that turned out to be codes become text, like any other category."""
    are_codes = (c.alias for c in kept if c.kind == "category" and "[" in c.alias)
    codes = {alias: f"code{number}" for number, alias in enumerate(are_codes)}
    texts = (f"{canonical(old, T.DoubleType(), 'category')} as {new}" for old, new in codes.items())
    return rows.selectExpr("*", *texts), [
        replace(c, alias=codes.get(c.alias, c.alias)) for c in kept
    ]


def _check_width(preparation: TablePreparation, data: DataConfig) -> None:
    width = sum(feature.width for feature in preparation.features)
    if width > data.max_width:
        widest = max(preparation.features, key=lambda feature: feature.width)
        raise DataError(
            f"a row has {width:,} values, {widest.width:,} of them from {widest.name!r}, and the "
            f"limit is {data.max_width:,}: add it to data.exclude, or raise data.max_width"
        )


def _encode(
    rows: DataFrame, preparation: TablePreparation, kept: list[Candidate], roles: _Roles
) -> tuple[DataFrame, DataFrame, list[str]]:
    """The training rows, the validation rows and their input columns, under the user's names."""
    if preparation.target:
        rows = preparation.target.encode(rows)
    pairs = zip(kept, preparation.features, strict=True)
    renamed = {c.alias: c.name for c, feature in pairs if feature.passes_through}
    if preparation.has_vector:
        rows = preparation.add_vector(rows, [candidate.alias for candidate in kept])
        renamed = {VECTOR: unused_name("features", roles.columns)} | renamed
    inputs = list(renamed.values())
    if roles.label:
        renamed[LABEL] = roles.label
    if roles.weight:
        renamed[_WEIGHT] = roles.weight
    training, validation = (
        rows.where(F.col(IS_TRAINING) == side).select(*renamed).toDF(*renamed.values())
        for side in (True, False)
    )
    return training, validation, inputs


def _describe(
    preparation: TablePreparation,
    kept: list[Candidate],
    left_out: dict[str, list[str]],
    data: DataConfig,
) -> list[str]:
    headings = {
        "number": "Numbers, standardised" if data.standardize else "Numbers, as they are",
        "category": "Categories, one-hot",
        "date": "Dates, as the time and its place in the year, week and day",
        "array": "Arrays, as they are",
        "bytes": "Bytes, for the transform",
        "raw": "Columns, as they are",
    }
    groups = {
        heading: [f.name for f in preparation.features if f.kind == kind]
        for kind, heading in headings.items()
    }
    gaps = [candidate for candidate in kept if candidate.missing]
    groups[f"Missing values filled with the {data.fill}"] = [
        candidate.name for candidate in gaps if candidate.kind != "category"
    ]
    features = preparation.features
    groups["Missing values also flagged"] = [f.name for f in features if IS_MISSING in f.scalings]
    groups["Long tails, also on a log scale"] = [f.name for f in features if f.log_unit]
    groups["Missing values made a category"] = [c.name for c in gaps if c.kind == "category"]
    groups |= {f"Left out, {reason}": names for reason, names in left_out.items()}
    return [f"{heading}: {listed(names, most=30)}" for heading, names in groups.items() if names]
