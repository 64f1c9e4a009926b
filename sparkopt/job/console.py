"""What the job prints, which includes every guess that it makes about a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession

from sparkopt.tables import ReadOptions, read_table


def say(*lines: str) -> None:
    """Print lines at once, since spark-submit reads them through a pipe."""
    print(*lines, sep="\n", flush=True)


def read_source(
    spark: SparkSession, path: str, options: ReadOptions, known_types: Mapping[str, str] = {}
) -> tuple[DataFrame, dict[str, str]]:
    """The rows and their types. With the training file's types, a column reads as it did there."""
    table = read_table(
        spark, path, replace(options, types={**known_types, **(options.types or {})})
    )
    for note in table.notes:
        say(note)
    return table.frame, dict(table.types)
