"""Output folders: which may be written to, and the reports that go beside the model."""

from __future__ import annotations

import importlib.util
import itertools
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparkopt.checkpoint.storage import Folder, local_path

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkopt import FitResult

TENSORBOARD = "tensorboard"
_UNFINISHED = "unfinished"
_RUN_MARK = "_sparkopt_run"
_PREDICTIONS_MARK = "_sparkopt_predictions"  # Parquet readers skip names with this first character
_SUMMARY, _CURVES = "summary.json", "curves.png"


class RunFolder:
    """A training job's output. It holds a result once summary.json, written last, is there.

    A killed job leaves no result, so the same command may take its folder again. With `overwrite`
    an old result stays until the new one is ready, and files that others put there stay for good.
    """

    def __init__(self, uri: str, *, overwrite: bool) -> None:
        self.folder = Folder(uri)
        names = _names_if_ours(self.folder, _RUN_MARK)
        if _SUMMARY in names and not overwrite:
            raise ValueError(f"{uri} already holds a model: pass --overwrite or another --output")
        self._had_result = _SUMMARY in names

    def claim(self) -> None:
        """Mark the folder as ours, which also shows before training that it can be written."""
        self.folder.write(_RUN_MARK, b"")
        if self._had_result:
            self.folder.delete(TENSORBOARD)

    def write(self, model: dict[str, bytes], result: FitResult, summary: dict[str, Any]) -> None:
        logs = {
            "metrics.jsonl": _json_lines(result.history),
            "validations.jsonl": _json_lines(result.validations),
            "steps.jsonl": _json_lines(result.steps),
        }
        for name in (_SUMMARY, _CURVES):
            self.folder.delete(name)
        for name, content in (model | logs).items():
            self.folder.write(name, content)
        if importlib.util.find_spec("matplotlib"):
            with tempfile.TemporaryDirectory() as scratch:
                result.plot(Path(scratch, _CURVES))
                self.folder.write(_CURVES, Path(scratch, _CURVES).read_bytes())
        self.write_summary(summary)
        self.folder.delete(_UNFINISHED)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.folder.write(_SUMMARY, json.dumps(summary, indent=2, default=str).encode() + b"\n")

    def write_unfinished(self, model: dict[str, bytes]) -> Folder:
        """Keep a partly trained model where it neither replaces a result nor passes for one."""
        folder = self.folder / _UNFINISHED
        for name, content in model.items():
            folder.write(name, content)
        return folder


def fresh_run_path(data_path: str | None) -> str:
    """runs/NAME for the data's name, numbered if that is taken."""
    stem = Path("runs", Path(data_path or "sample").stem.strip("*") or "run")
    paths = (stem if n == 1 else Path(f"{stem}-{n}") for n in itertools.count(1))
    return str(next(path for path in paths if not path.exists()))


def check_predictions_folder(folder: Folder, *, overwrite: bool) -> None:
    names = _names_if_ours(folder, _PREDICTIONS_MARK)
    if names and not overwrite:
        raise ValueError(f"{folder} already exists: pass --overwrite or another --output")
    # Spark empties the folder, so anything else in it would be lost.
    if others := [name for name in names if not name.startswith(("part-", "_", "."))]:
        raise ValueError(f"--overwrite would delete {others[0]} in {folder}: name another --output")


def write_predictions(scored: DataFrame, folder: Folder) -> None:
    """On a cluster a bare path may be another place to Spark than to us, so Spark checks it too."""
    if path := local_path(folder.uri):
        with suppress(OSError):
            Path(path).rmdir()  # Spark refuses even an empty folder
    is_ours = _PREDICTIONS_MARK in folder.names()
    scored.write.parquet(folder.uri, mode="overwrite" if is_ours else "error")
    folder.write(_PREDICTIONS_MARK, b"")


def _json_lines(records: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _names_if_ours(folder: Folder, mark: str) -> list[str]:
    try:
        names = folder.names()
    except NotADirectoryError:
        raise ValueError(f"{folder} is a file: name a folder with --output") from None
    if names and mark not in names:
        raise ValueError(
            f"{folder} holds files that this command did not write: name another --output"
        )
    return names
