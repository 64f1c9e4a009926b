"""Saving a fit's two MLflow models: the module itself, and a pyfunc that scores raw rows.

They carry a copy of this package, to load where none is installed. It travels as an archive that
goes last on Python's path, so that an installed one wins. MLflow puts plain `code_paths` first,
where they would replace the host program's own version.
"""

import copy
import inspect
import io
import logging
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import resources
from importlib.metadata import version
from importlib.resources.abc import Traversable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import mlflow.pyfunc
import numpy as np
import pandas as pd
import torch
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import ColSpec, Schema
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparkopt.compat.torch_internals import remove_forward_hooks
from sparkopt.data.selection import Selection, Source
from sparkopt.devices.rng import fork_rng
from sparkopt.model.pickling import pack_for_workers
from sparkopt.optim.kfac import Recorder
from sparkopt.reporting.callback import RunInfo
from sparkopt.reporting.mlflow_scoring import (
    PARTS,
    RowModel,
    plain_cell,
    require_columns,
    required_columns,
)
from sparkopt.scoring.outputs import fields_of
from sparkopt.scoring.scorer import ScoringOptions

# This import calls `basicConfig(level=ERROR)`, which would hide every later warning of the process.
# That call does nothing while the root logger has a handler.
logging.root.addHandler(_null_handler := logging.NullHandler())
try:
    from mlflow.pytorch import pickle_module
finally:
    logging.root.removeHandler(_null_handler)

logger = logging.getLogger("sparkopt")

_ARCHIVE = "sparkopt.zip"
# Importing the pickle module is the only step in which the PyTorch flavor runs a model's own code.
_PICKLE_MODULE = f"""\
import os
import sys

from mlflow.pytorch.pickle_module import *

sys.path.append(os.path.join(os.path.dirname(__file__), "{_ARCHIVE}"))
"""
_LOADER = f"""\
import os
import sys


def _load_pyfunc(path, model_config=None):
    sys.path.append(os.path.join(path, "{_ARCHIVE}"))
    from sparkopt.reporting.mlflow_scoring import RowModel

    return RowModel.load(path, model_config or {{}})
"""


class Dependencies(NamedTuple):
    """What the user says that a logged model needs."""

    requirements: list[str]
    code_paths: list[str]

    def pinned(self, *packages: str) -> list[str]:
        """The pip requirements. To infer them, MLflow would load the model in another process."""
        given = [*mlflow.pytorch.get_default_pip_requirements(), *self.requirements]
        named = {re.split(r"[^\w.-]", requirement)[0].lower() for requirement in given}
        return [*given, *(f"{name}=={version(name)}" for name in packages if name not in named)]


def save_model(run: RunInfo, example: Any, needs: Dependencies, folder: Path) -> None:
    module = _for_serving(run)
    code_paths, requirements = list(needs.code_paths), needs.pinned()
    options: dict[str, Any] = {}
    if "serialization_format" in inspect.signature(mlflow.pytorch.save_model).parameters:
        options["serialization_format"] = "pickle"  # the default, tracing, fails on some
    with tempfile.TemporaryDirectory(prefix="sparkopt-") as scratch:
        if _needs_package(module):
            finder, options["pickle_module"] = _write_pickle_module(Path(scratch))
            code_paths += [str(finder), str(_write_archive(Path(scratch)))]
            requirements = needs.pinned("numpy", "pyarrow")
        mlflow.pytorch.save_model(
            module,
            str(folder),
            code_paths=code_paths or None,
            signature=_module_signature(module, run, example),
            pip_requirements=requirements,
            **options,
        )


def _for_serving(run: RunInfo) -> nn.Module:
    """A copy that torch can save, without K-FAC's hooks, which would need this package to load."""
    assert run.model is not None
    served = copy.deepcopy(run.model, _computed_weights(run.model)).cpu().eval()
    for module in reversed(list(served.modules())):
        if parametrize.is_parametrized(module):
            _remove_parametrizations(module)
        remove_forward_hooks(module, defined_in=Recorder.__module__)
    return served


def _computed_weights(model: nn.Module) -> dict[int, Any]:
    """Copies of what `weight_norm` and pruning leave in a module, which `deepcopy` refuses."""
    values = [value for module in model.modules() for value in vars(module).values()]
    values += [item for value in values if isinstance(value, list) for item in value]
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    return {id(value): value.detach().clone() for value in computed}


def _remove_parametrizations(module: Any) -> None:
    """Like `remove_parametrizations`, which would also change the class of the user's module."""
    with torch.no_grad():
        values = {name: getattr(module, name).clone() for name in module.parametrizations}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        setattr(module, name, nn.Parameter(value, value.is_floating_point()))


def _zeros(run: RunInfo) -> Any:
    batch = {key: np.zeros((2, *shape), dtype) for key, (shape, dtype) in run.input_shapes.items()}
    return batch.get(None, batch)


def _module_signature(module: nn.Module, run: RunInfo, example: Any) -> ModelSignature | None:
    if example is None and any(s.role == "cell" or s.pad is not None for s in _input_sources(run)):
        return None  # its shapes vary or are unknown, and a signature would fix them
    try:
        example = _zeros(run) if example is None else example
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            if isinstance(example, Mapping):
                inputs: Any = {key: torch.as_tensor(part) for key, part in example.items()}
                outputs = module(**inputs)
            else:
                outputs = module(inputs := torch.as_tensor(example))
        return infer_signature(_arrays(inputs), _arrays(outputs))
    except Exception as error:  # a finished run's model is worth keeping even so
        logger.warning(
            "The model is logged without a signature; give MLflowCallback an `input_example` that "
            "it accepts (%s).",
            error,
        )
        return None


def _arrays(value: Any) -> Any:
    fields = {".".join(path): field for path, field in fields_of(value, None).items()}
    arrays = {name: torch.as_tensor(field).numpy(force=True) for name, field in fields.items()}
    return arrays.get("", arrays)


def check_example(run: RunInfo, rows: pd.DataFrame) -> None:
    assert run.program is not None
    required = required_columns(_input_sources(run), run.program.needs_target)
    require_columns(rows, required, "MLflowCallback's example_rows")


def save_pyfunc(run: RunInfo, rows: pd.DataFrame | None, needs: Dependencies, folder: Path) -> None:
    assert run.program is not None
    parts = {  # what `RowModel` needs, as plain values that a later version of the package can read
        "model": _for_serving(run),
        "transform": run.program.transform,
        "collate_fn": run.program.collate_fn,
        "sources": list(map(asdict, _input_sources(run))),
        "has_label": run.program.needs_target,
        "dtypes": {keyword: dtype for keyword, (_, dtype) in (run.input_shapes or {}).items()},
    }
    with tempfile.TemporaryDirectory(prefix="sparkopt-") as scratch:
        data, loader = Path(scratch, "scoring"), Path(scratch, "sparkopt_loader.py")
        data.mkdir()
        (data / PARTS).write_bytes(pack_for_workers(parts))
        _write_archive(data)
        loader.write_text(_LOADER, encoding="utf-8")
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=loader.stem,
            data_path=str(data),
            code_paths=[str(loader), *needs.code_paths],
            signature=None if rows is None else _pyfunc_signature(parts, run, rows),
            pip_requirements=needs.pinned("numpy", "pandas", "pyarrow"),
            model_config=asdict(ScoringOptions()),
        )


def _input_sources(run: RunInfo) -> list[Source]:
    sources = run.selection.sources if run.selection else ()
    return [source for source in sources if source.role in ("input", "cell")]


def _pyfunc_signature(
    parts: dict[str, Any], run: RunInfo, rows: pd.DataFrame
) -> ModelSignature | None:
    sources = _input_sources(run)
    required = required_columns(sources, parts["has_label"])
    try:
        rows = rows[[name for name in Selection(tuple(sources)).columns if name in rows]].copy()
        for name in rows.select_dtypes(object):
            rows[name] = rows[name].map(plain_cell)
        # Copies, since scoring moves the user's functions and changes their modes.
        functions = {key: copy.deepcopy(parts[key]) for key in ("transform", "collate_fn")}
        with fork_rng():
            found = infer_signature(rows, RowModel(parts | functions, {}).predict(rows))
    except Exception as error:  # a finished run's model is worth keeping even so
        logger.warning(
            "The pyfunc model is logged without a signature; give MLflowCallback `example_rows` "
            "that it can score (%s).",
            error,
        )
        return None
    inputs = (ColSpec(col.type, col.name, required=col.name in required) for col in found.inputs)
    return ModelSignature(Schema([*inputs]), found.outputs)


def _write_archive(folder: Path) -> Path:
    with zipfile.ZipFile(folder / _ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in _source_files(resources.files("sparkopt"), "sparkopt"):
            archive.writestr(name, file.read_bytes())
    return folder / _ARCHIVE


def _write_pickle_module(folder: Path) -> tuple[Path, ModuleType]:
    """Return the file that puts the archive on the path, and a module of its name to save with."""
    path = folder / "sparkopt_pickle.py"
    path.write_text(_PICKLE_MODULE, encoding="utf-8")
    module = ModuleType(path.stem)
    vars(module).update(vars(pickle_module), __name__=path.stem)
    return path, module


def _needs_package(module: nn.Module) -> bool:
    """Whether its pickle names this package, as a built-in model or a call of `all_gather` does."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    buffer = io.BytesIO()
    _WithoutTensors(buffer).dump(module)
    return b"sparkopt" in buffer.getvalue()


class _WithoutTensors(cloudpickle.Pickler):
    def persistent_id(self, part: Any) -> int | None:
        return 0 if isinstance(part, Tensor) else None


def _source_files(folder: Traversable, prefix: str) -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _source_files(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{prefix}/{entry.name}", entry
