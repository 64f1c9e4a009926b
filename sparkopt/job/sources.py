"""Reading a source aloud: the job prints every guess that it makes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession

from sparkopt.job.reading import ReadOptions, read_table


def say(*lines: str) -> None:
    # Flushed, because spark-submit reads this through a pipe.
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
