"""A trained module in MLflow's PyTorch flavor, with a signature."""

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
from torch import nn

from sparkopt.optim.kfac import Recorder
from sparkopt.reporting.callback import RunInfo

logger = logging.getLogger("sparkopt")


def save_model(run: RunInfo, folder: Path, example: Any, requirements: list[str]) -> None:
    module = _for_serving(run.model)
    options: dict[str, Any] = {}
    if "serialization_format" in inspect.signature(mlflow.pytorch.save_model).parameters:
        options["serialization_format"] = "pickle"  # the default traces, which not all models bear
    mlflow.pytorch.save_model(
        module,
        str(folder),
        signature=_signature(module, run, example),
        # Given outright: to infer them, MLflow would load the model again in another process.
        pip_requirements=[*mlflow.pytorch.get_default_pip_requirements(), *requirements],
        **options,
    )


def _for_serving(model: nn.Module) -> nn.Module:
    """A copy without K-FAC's hooks, which would make loading it need this package."""
    served = copy.deepcopy(model).cpu().eval()
    for module in served.modules():
        for key, hook in list(module._forward_hooks.items()):
            if type(hook).__module__ == Recorder.__module__:
                del module._forward_hooks[key], module._forward_hooks_with_kwargs[key]
    return served


def _zeros(run: RunInfo) -> Any:
    batch = {key: np.zeros((2, *shape), dtype) for key, (shape, dtype) in run.input_shapes.items()}
    return batch.get(None, batch)


def _signature(module: nn.Module, run: RunInfo, example: Any) -> ModelSignature | None:
    try:
        example = _zeros(run) if example is None else example
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            if isinstance(example, Mapping):
                outputs = module(**{key: torch.as_tensor(part) for key, part in example.items()})
            else:
                outputs = module(torch.as_tensor(example))
        return infer_signature(_arrays(example), _arrays(outputs))
    except Exception as error:  # a finished run's model is worth keeping even so
        logger.warning(
            "The model is logged without a signature; give MLflowCallback an `input_example` that "
            "it accepts (%s).",
            error,
        )
        return None


def _arrays(value: Any) -> Any:
    if isinstance(value, tuple):
        value = {f"_{index}": part for index, part in enumerate(value, start=1)}
    if isinstance(value, Mapping):
        return {str(key): _arrays(part) for key, part in value.items() if part is not None}
    return torch.as_tensor(value).numpy(force=True)
