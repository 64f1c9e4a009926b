"""Whether a program's batches may be cut by length, and what a pass of its model costs.

A few real rows run as one padded batch, and then apart and trimmed. Any difference shows that the
program mixes rows or reads its padding. Then its batches stay whole, as they do after any error,
change of state, or random draw other than dropout's.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from sparkopt.compat.torch_internals import DispatchMode
from sparkopt.data.tensors import Batch
from sparkopt.devices.rng import RngState
from sparkopt.model.changes.fingerprints import Fingerprint
from sparkopt.model.changes.snapshots import Snapshot
from sparkopt.model.lengths.passes import Padded
from sparkopt.model.named_state import NamedState, same
from sparkopt.model.program import Program
from sparkopt.params.plan import WHOLE, Trimming

_FEWEST_WEIGHTS = 50_000  # a smaller model cannot repay even the check
_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
_SHORTEST = 8  # positions, unless the model needs more
_ROUNDING = {8: 1e-5, 4: 2e-4, 2: 5e-2}  # by a float's bytes; transformers' losses are in float32
# What a further pass costs on a CPU, in the FLOPs of a forward pass that take as long.
_FLOPS_A_WEIGHT, _FLOPS_AN_OPERATOR = 40, 200_000

Agree = Callable[[Batch, list[Batch], float], bool]
"""Whether a batch and its passes give the same result, to a relative tolerance."""


def check(
    batch: Batch,
    program: Program,
    forward: Callable[[Batch], Any],
    agree: Agree,
    undone: Callable[[], AbstractContextManager[None]],
) -> Trimming | None:
    """None if the batch has too little padding to tell. Its passes run within `undone`."""
    padded = Padded(batch)
    if not padded.used:
        return WHOLE
    if batch.rows == 1 or not padded.is_worth_cutting:
        return None
    if weights_of_layers(program.model) >= _FEWEST_WEIGHTS:
        # The real pass raises an error again, unless cutting was to blame.
        with undone(), _without_autocast(program), suppress(Exception):
            return _check(padded, program, forward, agree)
    return WHOLE


def weights_of_layers(model: nn.Module) -> int:
    """Those outside embeddings, which each position has to pass through."""
    layers = (module for module in model.modules() if not isinstance(module, _EMBEDDINGS))
    return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))


def _check(
    padded: Padded, program: Program, forward: Callable[[Batch], Any], agree: Agree
) -> Trimming:
    fills, rows = padded.fills(), padded.batch.rows
    lengths = padded.settle(fills)
    order = np.argsort(lengths.sum(1), kind="stable")
    # The first row comes twice, so that rows which meet only if they are alike do meet.
    padded = padded.sample(order[[0, 0, rows // 2, -1]])
    # One copy keeps a position of padding, so a model that needs an even length fails on either.
    exact, longer = Trimming(fills), Trimming(fills, shortest=int(lengths[order[0]].max()) + 1)

    def work(trimming: Trimming, length: int | None = None) -> tuple[int, int]:
        with _Operators() as operators, FlopCounterMode(display=False) as flops:
            forward(padded.cut([0], trimming, length))
        return flops.get_total_flops(), operators.count

    work(WHOLE)  # in which a model fills its caches
    (most_flops, most_operators), (flops, operators) = work(WHOLE), work(longer)
    saved = sum(max(width - longer.shortest, 0) for width in padded.used)
    # A recurrent model runs operators for each position, so more passes would take it longer.
    if most_flops <= flops or most_operators - operators >= saved:
        return WHOLE
    weights = sum(parameter.numel() for parameter in program.model.parameters())
    pass_flops = _FLOPS_A_WEIGHT * weights + _FLOPS_AN_OPERATOR * operators
    pass_cost = pass_flops * saved // (most_flops - flops)
    if pass_cost >= rows * sum(padded.used):
        return WHOLE

    passes = [padded.cut([0], exact), padded.cut([1], longer), padded.cut([2, 3], exact)]
    tolerance = _ROUNDING[program.preparation.dtypes.layers[-1].itemsize]
    with _state_unchanged(program), _Operators():
        if not agree(padded.batch, passes, tolerance):
            return WHOLE
    with suppress(Exception):
        work(exact, length=_SHORTEST)
        return Trimming(fills, min(longer.shortest, _SHORTEST), pass_cost)
    return longer._replace(pass_cost=pass_cost)


def are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    first, second = first.double(), second.double()
    if ((first >= 0) & (first <= 1)).all():  # confident probabilities hide a difference
        first, second = first.logit(), second.logit()
    return first.shape == second.shape and bool((first - second).norm() <= tolerance * first.norm())


@contextmanager
def _without_autocast(program: Program) -> Iterator[None]:
    """Its rounding would hide a small difference."""
    precision, program.precision = program.precision, None
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        program.precision = precision


@contextmanager
def _state_unchanged(program: Program) -> Iterator[None]:
    """Raises if the passes move a counter, say, or draw numbers that may choose another path."""
    state, draws = NamedState(program.roots), RngState.now()
    attributes = [Snapshot(vars(owner)) for owner in state.owners.values()]
    weights = [(Fingerprint.of(tensor), tensor) for tensor in state.parameters.values()]
    yield
    is_written = any(was.differs_from(tensor, by_value=True) for was, tensor in weights)
    is_written |= any(snapshot.is_written(by_value=True) for snapshot in attributes)
    if is_written or not same(draws, RngState.now()):
        raise RuntimeError("a pass changes some state")


class _Operators(DispatchMode):
    """Counts them, and gives dropout its mean, also in a pass that checkpointing runs again."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        return func(*args, **(kwargs or {}))
