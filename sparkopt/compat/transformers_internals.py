"""What transformers keeps for a model outside the model, under private names.

A model's `__init__` registers its optional outputs, such as the router logits of a balancing loss.
Hooks then collect those in a global variable. Nothing here imports transformers.
"""

import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import nn


def is_pretrained_model(value: object) -> bool:
    return isinstance(value, getattr(_modeling(), "PreTrainedModel", ()))


def register_outputs(model: nn.Module) -> None:
    """As `__init__` does, from transformers 4.54 on."""
    registry: Any = getattr(_modeling(), "_CAN_RECORD_REGISTRY", None)
    if registry is not None:
        key = str(type(model)) if type(registry) is dict else model
        registry[key] = model._can_record_outputs


def blocks_named_by(model: nn.Module) -> set[nn.Module]:
    """The layers that its pretrained parts would keep on one device, and their embeddings."""
    found: set[Any] = set()
    part: Any
    for part in filter(is_pretrained_model, model.modules()):
        kinds = part._no_split_modules or ()
        found |= {module for module in part.modules() if type(module).__name__ in kinds}
        with suppress(NotImplementedError):
            found |= {part.get_input_embeddings(), part.get_output_embeddings()}
    return found - {None}


def as_global(value: object) -> tuple[ModuleType, str] | None:
    """Its module and its name, if `value` is a global that a copy cannot stand in for."""
    home = sys.modules.get("transformers.utils.output_capturing")
    for name in ("_active_collector", "_CAN_RECORD_REGISTRY"):
        if home is not None and value is vars(home).get(name):
            return home, name
    return None


def _modeling() -> ModuleType | None:
    return sys.modules.get("transformers.modeling_utils")
