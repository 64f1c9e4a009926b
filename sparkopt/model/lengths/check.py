"""Whether a program's batches may be cut by length, and what a pass of its model costs.

A few real rows run as one padded batch, and then apart and trimmed. Any difference shows that the
program mixes rows, reads its padding or draws random numbers other than dropout's. Then, and at
any error or change of state, its batches stay whole.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from sparkopt.compat.torch_internals import DispatchMode
from sparkopt.data.tensors import Batch
from sparkopt.model.changes.fingerprints import Fingerprint
from sparkopt.model.changes.snapshots import Snapshot
from sparkopt.model.lengths.passes import Padded
from sparkopt.model.named_state import NamedState
from sparkopt.model.program import PRECISIONS, Program
from sparkopt.params.plan import WHOLE, Trimming

_SAMPLE_ROWS = 4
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
    if padded.used and not padded.is_worth_cutting:
        return None
    if padded.used:
        with (
            undone(),
            suppress(Exception),
        ):  # the real pass raises again, unless cutting was to blame
            return _check(padded, program, forward, agree)
    return WHOLE


def _check(
    padded: Padded, program: Program, forward: Callable[[Batch], Any], agree: Agree
) -> Trimming:
    batch, fills = padded.batch, padded.fills()
    lengths, widths = padded.lengths(fills), list(padded.used)
    order = np.argsort(lengths.sum(1), kind="stable")
    sample = order[np.unique(np.linspace(0, batch.rows - 1, _SAMPLE_ROWS).astype(int))]
    # An odd length, on which a model that halves the length fails now and not later.
    trimming = Trimming(fills, shortest=int(lengths[sample[0]].max()) | 1)

    def work(trimming: Trimming, longest: int | None = None) -> tuple[int, int]:
        with _Operators() as operators, FlopCounterMode(display=False) as flops:
            forward(padded.cut(sample[:1], trimming, longest))
        return flops.get_total_flops(), operators.count

    work(WHOLE)  # in which a model fills its caches
    (most_flops, most_operators), (flops, operators) = work(WHOLE), work(trimming)
    saved = sum(max(width - trimming.shortest, 0) for width in widths)
    weights = sum(parameter.numel() for parameter in program.model.parameters())
    cost = (_FLOPS_A_WEIGHT * weights + _FLOPS_AN_OPERATOR * operators) * saved
    # A recurrent model runs operators for each position, so more passes would take it longer.
    is_recurrent = most_operators - operators >= saved
    if is_recurrent or cost >= (most_flops - flops) * batch.rows * sum(widths):
        return WHOLE

    whole = padded.cut(np.sort(sample), WHOLE)._replace(fraction=1.0)
    groups = (np.sort(rows) for rows in np.split(sample, [1, max(len(sample) - 1, 1)]) if len(rows))
    cut = (padded.cut(rows, trimming) for rows in groups)
    passes = [part._replace(fraction=part.rows / whole.rows) for part in cut]
    with _state_unchanged(program), _Operators():
        if not agree(whole, passes, _tolerance(program)):
            return WHOLE
    with suppress(Exception):
        work(trimming, longest=_SHORTEST)
        trimming = trimming._replace(shortest=min(trimming.shortest, _SHORTEST))
    return trimming._replace(pass_cost=cost // (most_flops - flops))


def are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    difference = (first.double() - second.double()).norm()
    return first.shape == second.shape and bool(difference <= tolerance * first.double().norm())


def _tolerance(program: Program) -> float:
    dtypes = *program.preparation.dtypes.layers, PRECISIONS[program.precision] or torch.float64
    return _ROUNDING[min(dtype.itemsize for dtype in dtypes)]


@contextmanager
def _state_unchanged(program: Program) -> Iterator[None]:
    """Raises if the passes change it, as they would a counter, since there will be more of them."""
    state = NamedState(program.roots)
    attributes = [Snapshot(vars(owner)) for owner in state.owners.values()]
    weights = [(Fingerprint.of(tensor), tensor) for tensor in state.parameters.values()]
    yield
    is_written = any(was.differs_from(tensor, by_value=True) for was, tensor in weights)
    if is_written or any(snapshot.is_written(by_value=True) for snapshot in attributes):
        raise RuntimeError("a pass changes the model")


class _Operators(DispatchMode):
    """Counts them, and gives dropout its mean, also in a pass that checkpointing runs again."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        return func(*args, **(kwargs or {}))
