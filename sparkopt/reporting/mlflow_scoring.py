"""An MLflow pyfunc model that scores the raw rows of a pandas DataFrame, as `predict` would."""

import pickle
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import resources
from importlib.metadata import version
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import nn

from sparkopt.data.selection import Selection, Source
from sparkopt.errors import DataError
from sparkopt.reporting.callback import RunInfo
from sparkopt.worker.device import task_device
from sparkopt.worker.pickling import pack_for_workers
from sparkopt.worker.scoring import Form, Scorer, ScoringOptions

_PARTS = "parts.pkl"
# The package travels as an archive. MLflow 2 takes each file in `code_paths` for a top-level
# module and unloads any of that name, which for ours would be Python's `numbers` and others.
_LOADER = """\
import os
import sys


def _load_pyfunc(path, model_config=None):
    sys.path.append(os.path.join(path, "sparkopt.zip"))  # last, so that an installed one wins
    from sparkopt.reporting.mlflow_scoring import RowModel

    return RowModel(path, model_config or {})
"""


def save_row_model(module: nn.Module, run: RunInfo, folder: Path, requirements: list[str]) -> None:
    import mlflow.pyfunc

    assert run.program is not None and run.selection is not None
    sources = [source for source in run.selection.sources if source.role in ("input", "cell")]
    parts = {  # plain values, so that a later version of the package can read them
        "model": module,
        "transform": run.program.transform,
        "collate_fn": run.program.collate_fn,
        "sources": list(map(asdict, sources)),
        "has_label": run.program.needs_target,
        "dtypes": {keyword: dtype for keyword, (_, dtype) in (run.input_shapes or {}).items()},
    }
    with tempfile.TemporaryDirectory(prefix="sparkopt-") as scratch:
        data, loader = Path(scratch, "scoring"), Path(scratch, "sparkopt_loader.py")
        data.mkdir()
        (data / _PARTS).write_bytes(pack_for_workers(parts))
        with zipfile.ZipFile(data / "sparkopt.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, file in _source_files(resources.files("sparkopt"), "sparkopt"):
                archive.writestr(name, file.read_bytes())
        loader.write_text(_LOADER, encoding="utf-8")
        pinned = [f"{name}=={version(name)}" for name in ("numpy", "pandas", "pyarrow")]
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=loader.stem,
            data_path=str(data),
            code_paths=[str(loader)],
            pip_requirements=[*requirements, *_not_in(requirements, pinned)],
            model_config=asdict(ScoringOptions()),
        )


def _source_files(folder: Traversable, prefix: str) -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _source_files(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{prefix}/{entry.name}", entry


def _not_in(requirements: list[str], pinned: list[str]) -> list[str]:
    named = {re.split(r"[^\w.-]", requirement)[0].lower() for requirement in requirements}
    return [pin for pin in pinned if pin.partition("=")[0] not in named]


class RowModel:
    """What `mlflow.pyfunc.load_model` wraps. `options` are those of `ScoringOptions`."""

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        parts = pickle.loads(Path(path, _PARTS).read_bytes())
        self._options = ScoringOptions(**options)
        self._program = self._options.program(
            parts["model"], parts["transform"], parts["collate_fn"]
        )
        self._sources = [Source(**fields) for fields in parts["sources"]]
        self._has_label: bool = parts["has_label"]
        self._dtypes: dict[str | None, str] = parts["dtypes"]
        self._scorers: dict[Selection, Scorer] = {}
        self._forms: dict[Selection, Form | None] = {}

    def predict(self, rows: Any) -> pd.DataFrame:
        """A column for each field of the output, or else the one column `prediction`."""
        rows = _as_frame(rows)
        selection = self._selection(rows)
        if rows.empty:
            return pd.DataFrame(index=rows.index)
        columns = {
            name: _column(rows[name], source, self._dtypes.get(source.keyword))
            for source in selection.sources
            for name in source.columns
        }
        if selection not in self._scorers:
            device = task_device(None, self._options.device)
            self._scorers[selection] = Scorer(self._program, selection, self._options, device)
        scorer = self._scorers[selection]
        form = self._forms[selection] = self._forms.get(selection) or scorer.form(columns)
        outputs = pa.chunked_array(scorer.score(columns, form))
        fields = {"prediction": outputs}
        if pa.types.is_struct(outputs.type):
            fields = dict(zip((own.name for own in outputs.type), outputs.flatten(), strict=True))
        return pd.DataFrame({name: own.to_pylist() for name, own in fields.items()}, rows.index)

    def _selection(self, rows: pd.DataFrame) -> Selection:
        """A `collate_fn` gets the columns that there are, since any but the first may be labels."""
        sources = []
        for source in self._sources:
            may_be_label = source.keyword == "labels" or (source.role == "cell" and self._has_label)
            missing = [name for name in source.columns if name not in rows.columns]
            if missing and (source is self._sources[0] or not may_be_label):
                raise DataError(
                    f"The rows have no column {missing[0]!r}, only {list(rows.columns)[:20]}; "
                    "pass the columns that the model was trained on."
                )
            if not missing:
                sources.append(source)
        return Selection(tuple(sources))


def _as_frame(rows: Any) -> pd.DataFrame:
    if isinstance(rows, Mapping):
        return pd.DataFrame({name: list(values) for name, values in rows.items()})
    if not isinstance(rows, pd.DataFrame | list):
        raise DataError(f"Pass a pandas DataFrame of named columns, not {type(rows).__name__}.")
    return pd.DataFrame(rows)


def _column(series: pd.Series, source: Source, dtype: str | None) -> pa.Array:
    """Numbers take the type that they had in training, since JSON writes the float 1.0 as 1."""
    try:
        values = series.map(_plain) if series.dtype == object else series
        array = pa.array(values, from_pandas=True)
        if isinstance(array, pa.ChunkedArray):
            array = array.combine_chunks()
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if source.role == "input" and dtype not in (None, "object"):
            is_whole = dtype == "int64"
            array = array.cast(_of_numbers(array.type, is_whole), safe=is_whole)
    except pa.ArrowException as error:
        raise DataError(f"Column {series.name!r} is not as it was in training: {error}") from None
    if source.pad is not None and not pa.types.is_list(array.type):
        raise DataError(f"Column {series.name!r} holds {array.type}, but the model takes arrays.")
    return array


def _plain(cell: Any) -> Any:
    if hasattr(cell, "toArray"):  # an ML vector
        return cell.toArray()
    return cell.tolist() if isinstance(cell, np.ndarray) and cell.ndim > 1 else cell


def _of_numbers(kind: pa.DataType, is_whole: bool) -> pa.DataType:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(_of_numbers(kind.value_type, is_whole))
    return pa.int64() if is_whole else pa.float64()
