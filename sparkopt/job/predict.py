"""`sparkopt predict`: prepare the rows as in training, score them, and write Parquet."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from torch import nn

import sparkopt
from sparkopt.job.config import PredictConfig
from sparkopt.job.console import read_source, say
from sparkopt.job.models import NextWord, Scores
from sparkopt.job.output import count_predictions, open_predictions, write_predictions
from sparkopt.job.session import fail_on_stall, session_for, spark_session
from sparkopt.job.stored import StoredModel, load_model
from sparkopt.job.user_code import load_function
from sparkopt.spark.redaction import redact
from sparkopt.storage.hadoop_files import HadoopFiles
from sparkopt.storage.uris import local_path
from sparkopt.tables import ReadOptions
from sparkopt.tables.names import counted
from sparkopt.tables.preparation.columns import quoted, unused_name
from sparkopt.tables.preparation.target import add_likeliest
from sparkopt.tables.preparation.text import TextPreparation
from sparkopt.tables.reading.files import literal_path

_Predict = Callable[..., DataFrame]  # `_predict`, with the model and the command's options bound


def predict(
    model_path: str,
    data: str,
    output: str,
    config: PredictConfig,
    *,
    column: str = "prediction",
    overwrite: bool = False,
    trust_code: bool = False,
    **options: Any,
) -> None:
    """Write `data` with its predictions as Parquet. `options` are those of `sparkopt.predict`."""
    output = os.path.expanduser(output)  # noqa: PTH111 (Path would break a URI)
    with session_for(model_path, output) as early_session:
        stored, model = load_model(model_path, trust_code=trust_code, secrets=config.model)
        if early_session is None:  # check a local folder before Spark takes its time to start
            open_predictions(output, None, overwrite=overwrite)
        for key in ("transform", "collate_fn"):
            if name := getattr(stored, key):
                options[key] = load_function(name, f"the model's {key}")
        weights = model_path if stored.build_on_workers else None
        score = partial(_predict, model, weights=weights, pad=stored.pad or None, **options)
        with spark_session() as spark:
            folder = open_predictions(output, spark, overwrite=overwrite)
            _check_apart(data, output)
            timeout = options.get("timeout")
            with fail_on_stall(spark, "read the data", timeout):
                frame = _read(spark, data, config.read, stored)
            # `score` has the time limit. A second one would cancel its job with no explanation.
            with fail_on_stall(spark, "score the data", math.inf):
                if stored.text:
                    scored = _score_lines(frame, stored.text, score, column)
                else:
                    scored = _score_table(frame, stored, score, column)
            if stored.table:
                with fail_on_stall(spark, "read the data", timeout):
                    say(*stored.table.describe_unseen(frame))
            write_predictions(scored, output, folder, timeout)
            rows, predicted = count_predictions(scored, output, column)
    say(f"Wrote {counted(rows, 'row')} with the column {column!r} to {output}")
    if predicted < rows:
        say(f"No prediction for {counted(rows - predicted, 'invalid row')}")


def _predict(
    model: Any, wrap: Callable[[nn.Module], nn.Module], rows: DataFrame, **options: Any
) -> DataFrame:
    wrapped = wrap(model) if isinstance(model, nn.Module) else lambda: wrap(model())
    return sparkopt.predict(wrapped, rows, **options)


def _read(spark: SparkSession, data: str, options: ReadOptions, stored: StoredModel) -> DataFrame:
    if stored.text:
        return spark.read.text(literal_path(spark, data))
    return read_source(spark, data, options, stored.column_types, stored.conventions).frame


def _score_table(frame: DataFrame, stored: StoredModel, score: _Predict, column: str) -> DataFrame:
    """Add the prediction for each row, and for classes its probability."""
    preparation = stored.table
    assert preparation is not None
    added = [column, f"{column}_probability"]
    if any(unused_name(name, frame.columns) != name for name in added):
        raise ValueError(f"the data already has a column {column!r}: name another with --column")
    prepared, found = preparation.add_features(frame)
    inputs = list(stored.inputs) or found
    scores = unused_name("scores", [*prepared.columns, *inputs, column])
    rows = _swap_names(prepared, found, inputs)
    scored = score(Scores, rows, features=stored.as_features(inputs), output=scores)
    scored = scored.toDF(*prepared.columns, scores)
    if preparation.target:
        decoded = preparation.target.decode(scored, scores, column)
    else:
        decoded = scored.withColumnRenamed(scores, column)
    kept = [*frame.columns, *(name for name in added if name in decoded.columns)]
    return decoded.select(*map(quoted, kept))


def _score_lines(
    lines: DataFrame, text: TextPreparation, score: _Predict, column: str
) -> DataFrame:
    """Predict the likeliest word after each line."""
    if column.casefold() == "text":
        raise ValueError("the lines are in the column 'text': name another with --column")
    scores = unused_name("scores", [column])
    scored = score(NextWord, text.prompts(lines), features="numbers", output=scores)
    return add_likeliest(scored.drop("numbers"), scores, text.vocabulary, column).drop(scores)


def _swap_names(rows: DataFrame, found: list[str], wanted: list[str]) -> DataFrame:
    """Give the input columns the names that `collate_fn` saw, swapping with any that has one."""
    pairs = list(zip(found, wanted, strict=True))
    swapped = {new.casefold(): old for old, new in pairs} | {a.casefold(): b for a, b in pairs}
    return rows.toDF(*(swapped.get(name.casefold(), name) for name in rows.columns))


def _check_apart(data: str, output: str) -> None:
    source, target = (_absolute_uri(uri).rstrip("/") + "/" for uri in (data, output))
    if source.startswith(target):
        raise ValueError(
            f"writing to {redact(output)} would delete the data: name another --output"
        )


def _absolute_uri(uri: str) -> str:
    """One spelling for `hdfs:/x`, `hdfs:///x` and `hdfs://host/x`."""
    with suppress(OSError):
        return local_path(uri) or HadoopFiles(uri).root
    return uri
