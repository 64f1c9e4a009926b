"""`sparkopt export`: weights as the files that transformers, PEFT and safetensors load."""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sparkopt.checkpoint.tensor_files import StoredTensor, TensorsContent, bytes_in
from sparkopt.checkpoint.weights import INDEX, Weights
from sparkopt.storage.folders import Content, Folder
from sparkopt.storage.model_folders import WEIGHTS
from sparkopt.storage.replacement import Replacement

_MARK, _ADAPTER = "_sparkopt_export", "adapter_model.safetensors"
_OURS = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_)?config\.json"
)


def export(weights: Weights, output: str, *, overwrite: bool, file_bytes: float) -> list[str]:
    """Gives what to tell the user. Other files in `output`, such as a tokenizer's, are kept."""
    folder, files = Folder(output), _files(weights, file_bytes)
    replacement = Replacement(folder, lambda name: bool(_OURS.fullmatch(name)))
    if any(map(_OURS.fullmatch, names := folder.names())):
        if _MARK not in names:
            raise ValueError(f"{folder} holds a model that was not exported: name another --output")
        if not overwrite:
            raise ValueError(
                f"{folder} already holds a model: pass --overwrite or another --output"
            )
    folder.claim(_MARK)
    replacement.clear()
    with replacement.writing() as aside:
        for name, content in files.items():
            aside.write(name, content)
    said = [f"Wrote {', '.join(files)} to {folder}"]
    if _is_partial(weights):
        said.append(f"{WEIGHTS} has only what training changed: load it with strict=False")
    if lacking := _lacking_for_loaders(weights):
        said.append(f"Wrote nothing for from_pretrained, since the run did not store {lacking}")
    if others := sorted(weights.keys() - _tensors(weights, weights.names).keys()):
        said.append(f"Left out what is not a tensor, which load_weights gives: {', '.join(others)}")
    return said


def _files(weights: Weights, file_bytes: float) -> dict[str, Content]:
    names, texts, metadata = weights.names, weights.files, weights.metadata()
    if "config.json" in texts:  # transformers ties weights itself
        names = {key: name for key, name in names.items() if key == name or name not in names}
        if not _is_partial(weights):  # and knows nothing of torch.compile's prefix
            names = {key.replace("_orig_mod.", ""): name for key, name in names.items()}
    groups = _in_files(tensors := _tensors(weights, names), file_bytes)
    files: dict[str, Content] = {
        name: TensorsContent(group, metadata) for name, group in groups.items()
    }
    if len(groups) > 1:
        places = {key: name for name, group in groups.items() for key in group}
        total = {"total_size": sum(map(bytes_in, tensors.values()))}
        files[INDEX] = json.dumps({"metadata": total, "weight_map": places}, indent=2).encode()
    if _lacking_for_loaders(weights):  # they would make up the tensors that are missing
        return files
    if weights.adapter:
        files[_ADAPTER] = TensorsContent(_tensors(weights, weights.adapter), {"format": "pt"})
    return files | {name: text.encode() for name, text in texts.items() if _OURS.fullmatch(name)}


def _tensors(weights: Weights, names: Mapping[str, str]) -> dict[str, Any]:
    found = ((key, weights.stored.get(name)) for key, name in names.items())
    return {key: value for key, value in found if isinstance(value, StoredTensor | Tensor)}


def _in_files(tensors: Mapping[str, Any], file_bytes: float) -> dict[str, dict[str, Any]]:
    groups, size = [dict[str, Any]()], 0
    for key, tensor in tensors.items():
        if groups[-1] and size + bytes_in(tensor) > file_bytes:
            groups, size = [*groups, {}], 0
        groups[-1][key] = tensor
        size += bytes_in(tensor)
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    name = f"model-{{:05d}}-of-{len(groups):05d}.safetensors"
    return {name.format(number): group for number, group in enumerate(groups, 1)}


def _lacking_for_loaders(weights: Weights) -> str | None:
    """The first frozen tensor that transformers or PEFT would need."""
    frozen = weights.built["checksums"] if weights.built and weights.files else {}
    needed = weights.adapter.values() or frozen
    return next((name for name in needed if name not in weights.stored), None)


def _is_partial(weights: Weights) -> bool:
    return bool(weights.built and weights.built["checksums"])
