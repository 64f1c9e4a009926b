"""The output folders of `train` and `predict`: whether they are safe to use, and their files."""

import importlib.util
import itertools
import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from sparkopt.errors import DataError
from sparkopt.job.secrets import conceal, without_secrets
from sparkopt.job.session import fail_on_stall
from sparkopt.reporting.result import FitResult
from sparkopt.spark.redaction import redact
from sparkopt.spark.sessions import is_connect
from sparkopt.storage.folders import Content, Folder
from sparkopt.storage.model_folders import (
    CURVES,
    FILES,
    LOGS,
    RUN_MARK,
    SUMMARY,
    TENSORBOARD,
    UNFINISHED,
    model_replacement,
)
from sparkopt.storage.replacement import ASIDE, Replacement
from sparkopt.storage.spark_folders import require_shared, spark_folder
from sparkopt.storage.uris import escape_glob, local_path
from sparkopt.tables.preparation.columns import quoted

_PREDICTIONS_MARK = "_sparkopt_predictions"  # Parquet readers skip names with this first character
_FROM_SPARK = re.compile(r"\.?(part-|_(?!sparkopt_))")  # the dot is that of a checksum's file

# Spark hands Parquet the schema through Hadoop's configuration, which replaces each ${name} in it.
# Hadoop gives a value back untouched once it meets a variable that refers to itself.
_VERBATIM = {"sparkopt.verbatim": "${sparkopt.verbatim}"}


class RunFolder:
    """A training job's output. It holds a result once summary.json is there.

    A killed job leaves no result, so the same command may take its folder again. With `overwrite`
    an old result stays until the new one is whole, and files that others put there are kept.
    """

    def __init__(self, uri: str, *, overwrite: bool) -> None:
        with _writing_to(uri):
            self.folder = Folder(uri)
            self._replacement = model_replacement(self.folder)
            self._had_result = SUMMARY in _list_output(self.folder, RUN_MARK, self._replacement)
        if self._had_result and not overwrite:
            raise ValueError(
                f"{self.folder} already holds a model: pass --overwrite or another --output"
            )
        self._replacement.check(FILES)

    @property
    def log_dir(self) -> str:
        """For TensorBoard. A first run writes in place, so that a resumed one continues there."""
        return ((self._replacement.aside if self._had_result else self.folder) / TENSORBOARD).uri

    @property
    def is_saved(self) -> bool:
        return self._replacement.is_committed

    def claim(self) -> None:
        """Mark the folder as ours, which also shows before training that it can be written."""
        with _writing_to(self.folder.uri):
            self.folder.claim(RUN_MARK)
            self._replacement.clear()

    def write(
        self, model: Mapping[str, Content], result: FitResult, summary: dict[str, Any]
    ) -> None:
        files = dict(model)
        for name, kind in LOGS.items():
            files[name] = "".join(json.dumps(row) + "\n" for row in getattr(result, kind)).encode()
        if importlib.util.find_spec("matplotlib"):
            with tempfile.TemporaryDirectory() as scratch:
                result.plot(Path(scratch, CURVES))
                files[CURVES] = Path(scratch, CURVES).read_bytes()
        files[SUMMARY] = _summary_json(summary)
        _replace(self._replacement, files, keep=[] if self._had_result else [TENSORBOARD])

    def write_summary(self, summary: dict[str, Any]) -> None:
        keep = [*FILES, TENSORBOARD]
        _replace(model_replacement(self.folder), {SUMMARY: _summary_json(summary)}, keep)

    def write_unfinished(self, model: Mapping[str, Content]) -> Folder:
        """Save a partly trained model in a subfolder, where nobody takes it for the result."""
        folder = self.folder / UNFINISHED
        replacement = model_replacement(folder)
        replacement.clear()
        _replace(replacement, model, keep=[])
        return folder


def fresh_run_path(data_path: str | None) -> str:
    """runs/NAME for the data's name, numbered if that is taken."""
    stem = Path("runs", Path(conceal(data_path or "sample")).stem.strip("*") or "run")
    paths = (stem if n == 1 else Path(f"{stem}-{n}") for n in itertools.count(1))
    return str(next(path for path in paths if not path.exists()))


@contextmanager
def _writing_to(uri: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write to {uri} ({error}): check --output and its permissions"
        raise OSError(redact(message)) from None


def _list_output(folder: Folder, mark: str, replacement: Replacement) -> list[str]:
    """List a folder that is empty or has our `mark`, after finishing any interrupted save."""
    try:
        names = [name for name in folder.names() if not name.startswith(ASIDE)]
    except NotADirectoryError:
        raise ValueError(f"{folder} is a file: name a folder with --output") from None
    if names and mark not in names:
        raise ValueError(
            f"{folder} holds files that this command did not write: name another --output"
        )
    replacement.recover()
    return folder.names()


def _replace(replacement: Replacement, files: Mapping[str, Content], keep: list[str]) -> None:
    with replacement.writing(keep) as aside:
        for name, content in files.items():
            aside.write(name, content)


def _summary_json(summary: dict[str, Any]) -> bytes:
    return json.dumps(without_secrets(summary), indent=2, default=str).encode() + b"\n"


def open_predictions(uri: str, spark: SparkSession | None, *, overwrite: bool) -> Folder | None:
    """Check the folder, or return None if only a Spark Connect server can see it."""
    with _writing_to(uri):
        try:
            folder = spark_folder(uri, spark)
        except OSError:
            if is_connect(spark):
                return None
            raise
        names = _list_output(folder, _PREDICTIONS_MARK, _predictions_replacement(folder))
    if _has_rows(names) and not overwrite:
        raise ValueError(f"{folder} already exists: pass --overwrite or another --output")
    if others := [name for name in names if not name.startswith(("part-", "_", "."))]:
        raise ValueError(f"{folder} also holds {others[0]}: move it, or name another --output")
    return folder


def recover_predictions(source: str, spark: SparkSession) -> None:
    """If `source` is a folder of predictions whose save was interrupted, finish that save."""
    folder = None
    if local_path(source) or not is_connect(spark):
        with suppress(OSError):  # a source need not be a folder, and its reader explains faults
            found = spark_folder(source, spark)
            folder = found if found.exists(_PREDICTIONS_MARK) else None
    if folder:
        _predictions_replacement(folder).recover()


def write_predictions(
    scored: DataFrame, uri: str, folder: Folder | None, timeout: float | None
) -> None:
    """`folder` is what `open_predictions` gave for `uri`."""
    if folder is not None and _is_shared(folder, scored.sparkSession):
        with replacing_predictions(folder) as aside:
            _write_parquet(scored, aside.uri, timeout)
        return
    try:  # the folder's files cannot be checked from here, so nothing may be replaced
        _write_parquet(scored, uri, timeout)
    except DataError as error:
        if "PATH_ALREADY_EXISTS" not in str(error.__cause__):
            raise
        problem = f"{redact(uri)} already exists, and Spark Connect cannot look into it"
        raise ValueError(f"{problem}: name another --output") from None


@contextmanager
def replacing_predictions(folder: Folder) -> Iterator[Folder]:
    """The old predictions stay until the block has written the new ones."""
    replacement = _predictions_replacement(folder)
    with _writing_to(folder.uri):
        folder.write(_PREDICTIONS_MARK, b"")  # first, so that a killed command may come again
        replacement.clear()
    with replacement.writing() as aside:
        yield aside
        if not _has_rows(aside.names()):
            raise OSError(
                f"the executors did not write to the driver's {folder}: name shared storage "
                "with --output, such as hdfs:///scored"
            )


def _write_parquet(rows: DataFrame, uri: str, timeout: float | None) -> None:
    """Write a new folder, without letting Hadoop expand ${...} in the names of columns."""
    fields = rows.schema.fields
    if "${" in rows.schema.json():
        # Hadoop gives up after 20 variables, so put the guard early: on a column with at most one.
        first = min(fields, key=lambda field: max(1, field.json().count("$")))
        guarded = quoted(first.name).alias(first.name, metadata=first.metadata | _VERBATIM)
        rows = rows.select(guarded, *(quoted(field.name) for field in fields if field is not first))
    # No counter moves while a slow model scores a batch, so there is no limit unless one is given.
    with fail_on_stall(rows.sparkSession, "score the data", timeout or math.inf):
        rows.write.options(**_VERBATIM).parquet(uri, mode="error")


def count_predictions(scored: DataFrame, uri: str, column: str) -> tuple[int, int]:
    """The rows that were written to `uri`, and those of them that have a prediction."""
    schema = StructType().add(column, scored.schema[column].dataType, metadata=_VERBATIM)
    written = scored.sparkSession.read.options(**_VERBATIM).schema(schema).parquet(escape_glob(uri))
    rows, predicted = written.agg(F.count("*"), F.count(quoted(column))).collect()[0]
    return rows, predicted


def _predictions_replacement(folder: Folder) -> Replacement:
    return Replacement(folder, lambda name: bool(_FROM_SPARK.match(name)))


def _has_rows(names: list[str]) -> bool:
    return any(name.startswith("part-") for name in names)


def _is_shared(folder: Folder, spark: SparkSession) -> bool:
    if is_connect(spark):
        try:
            require_shared(folder, spark)
        except OSError:
            return False
    return True
