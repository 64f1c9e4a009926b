"""How a model's tensors are named outside sparkopt. A checkpoint stores it, for `load_weights`."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from sparkopt.compat.torch_internals import without_compiled_wrapper
from sparkopt.compat.transformers_internals import is_pretrained_model
from sparkopt.model.named_state import NamedState, is_extra_state


def names_of_keys(model: nn.Module) -> dict[str, str]:
    """Our name for each key of the state dict. A tied tensor has several, and hooks may rename."""
    names, entries = _names_by_id(model), model.state_dict(keep_vars=True).items()
    keys = {key: key if is_extra_state(key) else names.get(id(value)) for key, value in entries}
    return {key: name for key, name in keys.items() if name}


def describe_state_dict(model: nn.Module) -> dict[str, Any]:
    """`files` has the text of the configuration that transformers or PEFT would save.

    `keys` is from `names_of_keys`, and `adapter` is the same for the keys that PEFT would save.
    """
    inner, found = without_compiled_wrapper(model), dict[str, Any](keys=names_of_keys(model))
    with suppress(Exception):  # what they cannot save is still trained, and exported without files
        if is_pretrained_model(inner):
            found["files"] = _files_of_transformers(inner)
        elif isinstance(inner, getattr(sys.modules.get("peft"), "PeftModel", ())):
            found |= _adapter(inner, _names_by_id(model))
    return found


def _names_by_id(model: nn.Module) -> dict[int, str]:
    state = NamedState({"": model})
    return {id(tensor): name for name, tensor in (state.parameters | state.buffers()).items()}


def _files_of_transformers(model: Any) -> dict[str, str]:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__]
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(model.dtype).split(".")[1]
    files = {"config.json": json.dumps(config, indent=2)}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _adapter(model: Any, names: Mapping[int, str]) -> dict[str, Any]:
    """With any trained parameter of the base model, which PEFT loads although it saves none."""
    from peft import get_peft_model_state_dict

    tensors: Mapping[str, Tensor] = get_peft_model_state_dict(
        model, model.state_dict(keep_vars=True), model.active_adapter, save_embedding_layers=False
    )
    keys = {key: names[id(tensor)] for key, tensor in tensors.items()}
    trained = ((key, names[id(p)]) for key, p in model.named_parameters() if p.requires_grad)
    keys |= {key: name for key, name in trained if name not in keys.values()}
    config = model.peft_config[model.active_adapter].to_dict() | {"inference_mode": True}
    text = json.dumps(config, indent=2, default=sorted)  # its sets of names
    return {"adapter": keys, "files": {"adapter_config.json": text}}
