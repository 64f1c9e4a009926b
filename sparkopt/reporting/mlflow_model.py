"""A trained module as MLflow stores it: bare, in the PyTorch flavor, and as a pyfunc model."""

import copy
import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlflow.pytorch
import numpy as np
import torch
from mlflow.models import ModelSignature, infer_signature
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparkopt.optim.kfac import Recorder
from sparkopt.reporting.callback import RunInfo
from sparkopt.reporting.mlflow_scoring import save_row_model
from sparkopt.worker.outputs import fields_of

logger = logging.getLogger("sparkopt")


def save_model(run: RunInfo, example: Any, requirements: list[str], folder: Path) -> None:
    module = _for_serving(run.model)
    options: dict[str, Any] = {}
    if "serialization_format" in inspect.signature(mlflow.pytorch.save_model).parameters:
        options["serialization_format"] = "pickle"  # the default traces, which not all models bear
    mlflow.pytorch.save_model(
        module,
        str(folder),
        signature=_signature(module, run, example),
        pip_requirements=_with_torch(requirements),
        **options,
    )


def save_pyfunc(run: RunInfo, requirements: list[str], folder: Path) -> None:
    save_row_model(_for_serving(run.model), run, folder, _with_torch(requirements))


def _with_torch(requirements: list[str]) -> list[str]:
    """Given outright: to infer them, MLflow would load the model again in another process."""
    return [*mlflow.pytorch.get_default_pip_requirements(), *requirements]


def _for_serving(model: nn.Module) -> nn.Module:
    """A copy that torch can save, without K-FAC's hooks, which would need this package to load."""
    served = copy.deepcopy(model, _computed_weights(model)).cpu().eval()
    for module in reversed(list(served.modules())):
        if parametrize.is_parametrized(module):
            _fix_parametrized(module)
        for key, hook in list(module._forward_hooks.items()):
            if type(hook).__module__ == Recorder.__module__:
                del module._forward_hooks[key], module._forward_hooks_with_kwargs[key]
    return served


def _computed_weights(model: nn.Module) -> dict[int, Any]:
    """Copies of what `weight_norm` and pruning leave in a module, which `deepcopy` refuses."""
    values = [value for module in model.modules() for value in vars(module).values()]
    values += [item for value in values if isinstance(value, list) for item in value]
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    return {id(value): value.detach().clone() for value in computed}


def _fix_parametrized(module: Any) -> None:
    """`remove_parametrizations` would change the class, which the user's module shares."""
    with torch.no_grad():
        values = {name: getattr(module, name).clone() for name in module.parametrizations}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        setattr(module, name, nn.Parameter(value, value.is_floating_point()))


def _zeros(run: RunInfo) -> Any:
    batch = {key: np.zeros((2, *shape), dtype) for key, (shape, dtype) in run.input_shapes.items()}
    return batch.get(None, batch)


def _signature(module: nn.Module, run: RunInfo, example: Any) -> ModelSignature | None:
    sources = run.selection.sources if run.selection else ()
    is_padded = any(source.role == "input" and source.pad is not None for source in sources)
    if example is None and (is_padded or any(source.role == "cell" for source in sources)):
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
    fields = {".".join(path): own for path, own in fields_of(value, None).items()}
    arrays = {name: torch.as_tensor(own).numpy(force=True) for name, own in fields.items()}
    return arrays.get("", arrays)
