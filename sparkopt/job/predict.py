"""`sparkopt predict`: the stored preparation, the model, then the label's own values again."""

from __future__ import annotations

import os
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from torch import Tensor, nn

from sparkopt import predict as add_outputs
from sparkopt.checkpoint.storage import Folder, local_path
from sparkopt.job.console import read_source, say
from sparkopt.job.output import check_predictions_folder, write_predictions
from sparkopt.job.session import spark_session
from sparkopt.job.stored import load_model
from sparkopt.job.user_code import load_function
from sparkopt.tables import ReadOptions
from sparkopt.tables.names import counted
from sparkopt.tables.preparation.columns import quoted, unused_name
from sparkopt.tables.preparation.table import TablePreparation
from sparkopt.tables.preparation.target import add_likeliest
from sparkopt.tables.preparation.text import TextPreparation


def predict(
    model_path: str,
    data: str,
    output: str,
    read: ReadOptions,
    *,
    column: str = "prediction",
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write `data` with its predictions as Parquet. `options` go to `sparkopt.predict`."""
    stored, model = load_model(model_path)
    output = os.path.expanduser(output)  # noqa: PTH111 (Path would break a URI)
    folder = Folder(output)
    check_predictions_folder(folder, overwrite=overwrite)
    _check_apart(data, output)
    if stored.transform:
        options["transform"] = load_function(stored.transform, "the model's transform")
    with spark_session() as spark:
        if stored.text:
            scored = score_lines(spark.read.text(data), stored.text, model, column, **options)
        elif stored.table:
            frame, _ = read_source(spark, data, read, stored.column_types)
            scored = score_table(frame, stored.table, model, column, **options)
        write_predictions(scored, folder)
        written = spark.read.parquet(output)
        rows, predicted = written.agg(F.count("*"), F.count(quoted(column))).collect()[0]
    say(f"Wrote {counted(rows, 'row')} with the column {column!r} to {output}")
    if predicted < rows:
        say(f"No prediction for {counted(rows - predicted, 'invalid row')}")


def score_table(
    frame: DataFrame, preparation: TablePreparation, model: nn.Module, column: str, **options: Any
) -> DataFrame:
    added = [column, f"{column}_probability"]
    if any(unused_name(name, frame.columns) != name for name in added):
        raise ValueError(f"the data already has a column {column!r}: name another with --column")
    prepared, features = preparation.add_features(frame)
    scores = unused_name("scores", [*prepared.columns, column])
    scored = add_outputs(model, prepared, features=features, output=scores, **options)
    decoded = preparation.target.decode(scored, scores, column)
    kept = [*frame.columns, *(name for name in added if name in decoded.columns)]
    return decoded.select(*map(quoted, kept))


def score_lines(
    lines: DataFrame, preparation: TextPreparation, model: nn.Module, column: str, **options: Any
) -> DataFrame:
    """The likeliest word after each line."""
    if column.casefold() == "text":
        raise ValueError("the lines are in the column 'text': name another with --column")
    prompts, scores = preparation.prompts(lines), unused_name("scores", [column])
    scored = add_outputs(_NextWord(model), prompts, features="numbers", output=scores, **options)
    scored = scored.drop("numbers")
    return add_likeliest(scored, scores, preparation.vocabulary, column).drop(scores)


class _NextWord(nn.Module):
    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        self.language_model = language_model

    def forward(self, words: Tensor) -> Tensor:
        return self.language_model(words)[:, :, -1]


def _check_apart(data: str, output: str) -> None:
    source, target = ((local_path(uri) or uri).rstrip("/") + "/" for uri in (data, output))
    if source.startswith(target):
        raise ValueError(f"writing to {output} would delete the data: name another --output")
