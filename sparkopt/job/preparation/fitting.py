"""Fit a table's preparation: split the rows, choose target and features, learn their statistics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from sparkopt.errors import DataError
from sparkopt.job.config import Config, DataConfig
from sparkopt.job.preparation.columns import (
    Columns,
    axis_lengths,
    canonical,
    flat_columns,
    unused_name,
)
from sparkopt.job.preparation.selection import (
    Candidate,
    find_candidates,
    find_label,
    select,
)
from sparkopt.job.preparation.split import (
    IS_TRAINING,
    Examples,
    content_of,
    describe_split,
    mark_training,
    spread_copies,
)
from sparkopt.job.preparation.statistics import fit_statistics
from sparkopt.job.preparation.table import TablePreparation, read_column
from sparkopt.job.preparation.target import LABEL, choose_target, label_statistics
from sparkopt.job.reading import match_column
from sparkopt.job.reading.names import counted, listed

_WEIGHT = "w"


@dataclass(frozen=True)
class _Roles:
    columns: Columns
    label: str
    weight: str | None
    candidates: list[Candidate]

    def slots(self, frame: DataFrame) -> DataFrame:
        """The columns in use, in canonical form and under plain names."""
        columns = flat_columns(frame)
        values = [read_column(columns, c.name, c.kind).alias(c.slot) for c in self.candidates]
        values.append(read_column(columns, self.label, "category").alias(LABEL))
        if self.weight:
            values.append(read_column(columns, self.weight, "number").alias(_WEIGHT))
        return frame.select(*values)


@contextmanager
def prepare_table(
    frame: DataFrame, validation: DataFrame | None, config: Config
) -> Iterator[tuple[TablePreparation, Examples]]:
    """The examples may rest on a cache, which lasts until the block ends."""
    roles = _assign_roles(frame, config)
    held_out = None if validation is None else roles.slots(validation)
    rows = mark_training(roles.slots(frame), held_out, config.data, config.trainer.seed)
    # Arrays alone need no statistics, so they are read too seldom to be worth caching.
    if any(candidate.kind not in ("array", "bytes") for candidate in roles.candidates):
        rows.persist()
    try:
        marked, totals = rows, _totals(rows, roles)
        if validation is None and totals.distinct_rows < totals.rows / 2:
            marked = spread_copies(rows, config.data, config.trainer.seed)
            totals = _totals(marked, roles)
        yield _fit(marked, totals, roles, config.data)
    finally:
        rows.unpersist()


def _assign_roles(frame: DataFrame, config: Config) -> _Roles:
    columns, data = flat_columns(frame), config.data
    label = find_label(columns, data)
    weight = match_column(data.weight, list(columns)) if data.weight else None
    if weight == label:
        raise ValueError(f"{label!r} cannot be both the label and the weight: keep one role")
    reserved = [label, weight] if weight else [label]
    has_transform = config.trainer.transform is not None
    candidates = find_candidates(columns, reserved, data, has_transform=has_transform)
    return _Roles(columns, label, weight, candidates)


def _fit(
    rows: DataFrame, totals: Row, roles: _Roles, data: DataConfig
) -> tuple[TablePreparation, Examples]:
    if totals.rows and not totals.labelled:
        raise DataError(f"label {roles.label!r} is missing in every row: name another label")
    validation_rows = totals.labelled - totals.training
    notes = [describe_split(totals.training, validation_rows, data)]
    if unlabelled := totals.rows - totals.labelled:
        notes.append(f"Left out {counted(unlabelled, 'row')} whose {roles.label!r} is missing")

    rows = rows.where(F.col(LABEL).isNotNull())
    training = rows.where(IS_TRAINING)
    label_type = roles.columns[roles.label][1]
    target, target_notes = choose_target(rows, roles.label, label_type, totals, data)
    shapes = {c.slot: _shape(totals, c) for c in roles.candidates if c.kind == "array"}
    kept, left_out = select(training, totals.training, roles.candidates, data)
    rows = _retype(rows, kept)
    features, target = fit_statistics(rows.where(IS_TRAINING), kept, shapes, target, data)
    preparation = TablePreparation(features, target)
    _check_width(preparation, data)

    notes += target_notes + _describe(preparation, kept, left_out, data)
    training, validation, inputs = _encode(rows, preparation, kept, roles)
    return preparation, Examples(
        training=training,
        validation=validation,
        training_rows=totals.training,
        validation_rows=validation_rows,
        unlabelled_rows=unlabelled,
        features=inputs,
        label=roles.label,
        weight=roles.weight,
        notes=notes,
    )


def _totals(rows: DataFrame, roles: _Roles) -> Row:
    """Row counts, the label's statistics and the usual shape of each array, in one job."""
    shapes = []
    for candidate in roles.candidates:
        lengths = axis_lengths(F.col(candidate.slot), roles.columns[candidate.name][1])
        if lengths:
            medians = [F.percentile_approx(length, 0.5) for length in lengths]
            shapes.append(F.array(*medians).alias(candidate.slot))
    return rows.agg(
        F.count("*").alias("rows"),
        F.approx_count_distinct(F.xxhash64(*content_of(rows))).alias("distinct_rows"),
        F.count_if(F.col(IS_TRAINING) & F.col(LABEL).isNotNull()).alias("training"),
        *label_statistics(roles.columns[roles.label][1]),
        *shapes,
    ).collect()[0]


def _shape(totals: Row, candidate: Candidate) -> tuple[int, ...]:
    shape = tuple(totals[candidate.slot])
    if not all(shape):
        raise DataError(f"column {candidate.name!r} is empty in most rows: add it to data.exclude")
    return shape


def _retype(rows: DataFrame, kept: list[Candidate]) -> DataFrame:
    """Numbers that turned out to be codes become text, like any other category."""
    codes = [c.slot for c in kept if c.kind == "category"]
    return rows.withColumns(
        {slot: canonical(F.col(slot), rows.schema[slot].dataType, "category") for slot in codes}
    )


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
    """Both sides and the input columns, under the names that the user knows."""
    by_slot = tuple(
        replace(f, name=c.slot) for f, c in zip(preparation.features, kept, strict=True)
    )
    rows = preparation.target.encode(rows)
    rows, slots = replace(preparation, features=by_slot).encode(rows, [F.col(c.slot) for c in kept])
    names = {candidate.slot: candidate.name for candidate in kept}
    inputs = [names.get(slot) or unused_name("features", roles.columns) for slot in slots]
    renamed = dict(zip(slots, inputs, strict=True)) | {LABEL: roles.label}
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
    }
    groups = {
        heading: [f.name for f in preparation.features if f.kind == kind]
        for kind, heading in headings.items()
    }
    gaps = [candidate for candidate in kept if candidate.missing]
    groups[f"Missing values filled with the {data.fill}"] = [
        candidate.name for candidate in gaps if candidate.kind != "category"
    ]
    groups["Missing values made a category"] = [c.name for c in gaps if c.kind == "category"]
    groups |= {f"Left out, {reason}": names for reason, names in left_out.items()}
    return [f"{heading}: {listed(names, most=30)}" for heading, names in groups.items() if names]
