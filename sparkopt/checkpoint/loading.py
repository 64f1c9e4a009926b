"""Putting stored weights into a model that is to score, on a worker and one tensor at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from sparkopt.checkpoint.tensor_files import StoredTensor, bytes_in
from sparkopt.checkpoint.weights import Weights
from sparkopt.errors import CheckpointError
from sparkopt.model.building import checksums_of
from sparkopt.model.named_state import NamedState, is_extra_state
from sparkopt.model.program import Program
from sparkopt.params.state import ATTRIBUTE, read_all

_BATCH_BYTES = 64 << 20


def in_batches(weights: Weights) -> Iterator[dict[str, Any]]:
    """Extra state comes last, since it has the last word on the attributes that it covers."""
    batch, size = dict[str, Any](), 0
    for name in sorted(weights.stored, key=is_extra_state):
        batch[name] = read_all(value := weights.stored[name])
        size += bytes_in(value) if isinstance(value, StoredTensor) else 0
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    yield batch


def fit_one_batch(weights: Weights) -> bool:
    return sum(map(bytes_in, _tensors(weights))) < _BATCH_BYTES


def can_be_read(weights: Weights) -> bool:
    """By this process. It verifies their files."""
    try:
        for tensor in _tensors(weights):
            for file, *_ in tensor.pieces:
                file.verify()
    except OSError:
        return False
    return True


def load_into(program: Program, weights: Weights, batches: Iterable[Mapping[str, Any]]) -> None:
    """The model may wrap the one that was trained."""
    model = _trained_part(program.model, weights)
    model.train()  # in which a layer that merges weights was read
    if weights.built:
        _check_rest(model, weights.built["checksums"])
    state = NamedState(program.roots | {"": model})
    for batch in batches:
        state.set_each({n: value for n, value in batch.items() if _is_for(state, n)})


def _tensors(weights: Weights) -> list[StoredTensor]:
    return [value for value in weights.stored.values() if isinstance(value, StoredTensor)]


def _trained_part(model: nn.Module, weights: Weights) -> nn.Module:
    """The outermost module that has every stored tensor, and each parameter in its shape."""
    names, ours = set(weights.names.values()), model.state_dict(keep_vars=True)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    known = ours.keys() | parameters.keys()
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if all(prefix + name in known for name in names):
            for name in (name for name in names if prefix + name in parameters):
                shapes = list(weights.stored[name].shape), list(parameters[prefix + name].shape)
                if shapes[0] != shapes[1]:
                    raise _of_another_model(f"{name!r} is {shapes[0]}, the model's {shapes[1]}")
            return module
    raise _of_another_model(f"{min(names - known)!r} is not among the model's")


def _check_rest(model: nn.Module, checksums: Mapping[str, str]) -> None:
    """A tensor of another dtype cannot be compared, and is taken on trust."""
    ours = checksums_of(model) if checksums else {}
    for name, theirs in checksums.items():
        if (own := ours.get(name, theirs)) != theirs and own.split()[0] == theirs.split()[0]:
            raise _of_another_model(f"run left {name!r} as it was built, and the model's differs")


def _is_for(state: NamedState, name: str) -> bool:
    """The loss's tensors have no place here, nor perhaps the transform's."""
    owners = state.owners if name.startswith(ATTRIBUTE) else state.modules
    return name.removeprefix(ATTRIBUTE).rpartition(".")[0] in owners


def _of_another_model(how: str) -> CheckpointError:
    return CheckpointError(
        f"The weights are of another model: their {how}; make it as it was made for training."
    )
