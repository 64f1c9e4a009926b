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
from sparkopt.model.state_dicts import names_of_keys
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
    model, ours = _trained_part(program.model, weights)
    model.train()  # in which a layer that merges weights was read
    state = NamedState(program.roots | {"": model})
    names = {name: ours[key] for key, name in weights.names.items()}
    _check(model, weights, names)
    for batch in batches:
        renamed = {names.get(name, name): value for name, value in batch.items()}
        state.set_each({n: value for n, value in renamed.items() if _is_for(state, n)})


def _tensors(weights: Weights) -> list[StoredTensor]:
    return [value for value in weights.stored.values() if isinstance(value, StoredTensor)]


def _trained_part(model: nn.Module, weights: Weights) -> tuple[nn.Module, dict[str, str]]:
    """The outermost module that has every key, with our name for each of its own."""
    for module in model.modules():
        if weights.keys() <= (names := names_of_keys(module)).keys():
            return module, names
    missing = min(weights.keys() - names_of_keys(model).keys())
    raise _of_another_model(f"{missing!r} is not among the model's")


def _check(model: nn.Module, weights: Weights, names: Mapping[str, str]) -> None:
    """Each parameter must be stored in its shape, or else be as `build` made it for the run."""
    built = weights.built["checksums"] if weights.built else {}
    stored = {ours: weights.stored[name] for name, ours in names.items()}
    for name, parameter in model.named_parameters():
        if name in stored and (shape := list(stored[name].shape)) != list(parameter.shape):
            raise _of_another_model(f"{name!r} is {shape}, the model's {list(parameter.shape)}")
        if name not in stored and name not in built:
            raise _of_another_model(f"names lack the model's {name!r}")
    checksums = checksums_of(model) if built else {}
    for name, theirs in built.items():
        own = checksums.get(name, theirs.split()[0])
        if own != theirs and own.split()[0] == theirs.split()[0]:  # other dtypes cannot be compared
            raise _of_another_model(f"run left {name!r} as it was built, and the model's differs")


def _is_for(state: NamedState, name: str) -> bool:
    """The loss's tensors have no place here, nor perhaps the transform's."""
    owners = state.owners if name.startswith(ATTRIBUTE) else state.modules
    return name.removeprefix(ATTRIBUTE).rpartition(".")[0] in owners


def _of_another_model(how: str) -> CheckpointError:
    return CheckpointError(
        f"The weights are of another model: their {how}; make it as it was made for training."
    )
