"""Collectives in the middle of a pass: `all_gather`, and the batch norm that is built on it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sparkopt.compat.torch_internals import BatchNorm
from sparkopt.devices.transfers import upload
from sparkopt.errors import NeedsBarrier, WorkerError
from sparkopt.optim.precision import wide
from sparkopt.params.plan import Plan

AllToAll = Callable[[Sequence[Any]], list[Any]]
"""Sends one object to each worker, and gives the one from each, by rank."""

_BUSY = True  # in place of a part, for a worker that is done, so that it goes on answering
_current: "Peers | None" = None  # not per thread, since CUDA runs the backward pass on its own


def all_gather(x: Tensor) -> Tensor:
    """Return every worker's rows of `x`, this worker's first. Gradients flow back to each.

    Call it in a model or a loss, and equally often on every worker. In one process and under BMUF
    it returns `x`. Synchronous training on several workers needs the barrier engine, which a
    `Trainer` with no engine named then takes.

    Example:
        Each row's own key is its positive, and the keys of the whole batch are its negatives.

        >>> def contrastive(queries, keys):
        ...     scores = queries @ all_gather(keys).T
        ...     positives = torch.arange(len(queries), device=queries.device)
        ...     return F.cross_entropy(scores, positives)
        >>> contrastive(torch.eye(2), torch.eye(2))
        tensor(0.3133)
    """
    if not isinstance(x, Tensor) or not x.dim():
        found = "a scalar" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise ValueError(
            f"all_gather takes a tensor whose first dimension is the rows, not {found}"
        )
    if _current is None:
        return x
    _current.gathers = True
    return _current.gather(x)


class _Part(NamedTuple):
    backward: bool
    tensor: Tensor


class Peers:
    """One worker's way to the others' rows of the same batch. It takes over `SyncBatchNorm`."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._plan, self.rank, self.ranks = plan, 0, range(plan.workers)
        self._all_to_all: AllToAll | None = None
        self._alone = plan.workers == 1 or not plan.synchronous
        self._gathered: list[Tensor] = []
        self._has_exchanged = False
        self.gathers = False  # whether the user's code has ever called `all_gather`
        self.are_idle = True  # whether no worker's pass is expected to need this one
        for module in _synchronised_norms(model, plan):
            _take_over(module, self._normalise)

    def connect(self, rank: int, all_to_all: AllToAll) -> None:
        self.rank, self._all_to_all = rank, all_to_all

    @contextmanager
    def reachable(self, uneven: bool) -> Iterator[None]:
        """Run passes. If some workers may take fewer, all answer the others until all are done."""
        global _current
        _current, self.are_idle = self, not (uneven or self._has_exchanged)
        try:
            yield
        finally:
            _current, self._gathered = None, []
        if uneven and self._all_to_all is not None and not self._alone:
            while any(self._all_to_all([None] * self._plan.workers)):
                pass

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a pass that the other workers do not take."""
        was_alone, self._alone = self._alone, True
        yield
        self._alone = was_alone

    def take_gathered(self) -> list[Tensor]:
        """The results of this pass's exchanges through which gradients must flow back."""
        gathered, self._gathered = self._gathered, []
        return gathered

    def gather(self, rows: Tensor, caller: str = "sparkopt.all_gather") -> Tensor:
        if self._alone:
            return rows
        if self._all_to_all is None:
            raise NeedsBarrier.of(caller)
        self._has_exchanged, self.are_idle = True, False
        gathered: Tensor = _Gather.apply(rows, self)
        if gathered.requires_grad:
            self._gathered.append(gathered)
        return gathered

    def exchange(self, outgoing: dict[int, _Part]) -> dict[int, Tensor]:
        """What each worker that is not done sends to this one, this one's first."""
        assert self._all_to_all is not None
        local = outgoing[self.rank]
        arrived = enumerate(self._all_to_all([outgoing.get(rank, _BUSY) for rank in self.ranks]))
        parts = {self.rank: local} | {rank: p for rank, p in arrived if isinstance(p, _Part)}
        if any(part.backward != local.backward for part in parts.values()):
            raise WorkerError(
                "The workers' passes differ in their calls of all_gather or SyncBatchNorm; make "
                "the same calls on every worker, whatever rows it has."
            )
        if len(shapes := {part.tensor.shape[1:] for part in parts.values()}) > 1:
            raise WorkerError(
                f"The workers gave all_gather rows of the shapes {sorted(map(list, shapes))}; pad "
                "them to one shape, or gather them after pooling."
            )
        return {rank: upload(part.tensor, local.tensor.device) for rank, part in parts.items()}

    def _normalise(self, norm: nn.SyncBatchNorm, x: Tensor) -> Tensor:
        """Batch norm with the statistics of all workers' rows, on any device."""
        running = norm.running_mean, norm.running_var
        if not norm.training and running[0] is not None:
            return F.batch_norm(x, *running, norm.weight, norm.bias, eps=norm.eps)
        if x.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {x.dim()}D input)")
        values = x.to(wide(x.dtype)).movedim(1, -1)
        variance, mean = torch.var_mean(values.flatten(0, -2), dim=0, correction=0)
        moments = torch.stack([torch.full_like(mean, x.numel() // len(mean)), mean, variance])
        counts, means, variances = self.gather(moments[None], "SyncBatchNorm").unbind(1)
        count = counts[:, 0].sum().item()
        if count == 1 and running[0] is not None:  # one value has no variance
            return F.batch_norm(x, *running, norm.weight, norm.bias, eps=norm.eps)
        shares = counts.detach() / count
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        if norm.training and norm.track_running_stats:
            _track(norm, mean.detach(), variance.detach() * count / (count - 1))
        normal = (values - mean) * (variance + norm.eps).rsqrt()
        normal = normal if norm.weight is None else normal * norm.weight
        normal = normal if norm.bias is None else normal + norm.bias
        return torch.empty_like(x).copy_(normal.movedim(-1, 1))  # in the layout of `x`


def local_batch_norms(model: nn.Module, plan: Plan) -> dict[str, nn.Module]:
    """Those in training mode that take their statistics from one worker's rows, by name."""
    synchronised = _synchronised_norms(model, plan)
    norms = ((name, m) for name, m in model.named_modules() if isinstance(m, BatchNorm))
    return {name: norm for name, norm in norms if norm.training and norm not in synchronised}


def _synchronised_norms(model: nn.Module, plan: Plan) -> list[nn.SyncBatchNorm]:
    modules = model.modules() if plan.synchronous else ()
    return [module for module in modules if isinstance(module, nn.SyncBatchNorm)]


def _take_over(
    norm: nn.SyncBatchNorm, forward: Callable[[nn.SyncBatchNorm, Tensor], Tensor]
) -> None:
    """A subclass keeps its own `forward`, and reaches this one through `super()`."""
    kind = type(norm)
    ours = type(kind.__name__, (nn.SyncBatchNorm,), {"forward": lambda m, x: forward(m, x)})
    norm.__class__ = ours if kind is nn.SyncBatchNorm else type(kind.__name__, (kind, ours), {})


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    rate = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), rate)
    norm.running_var.lerp_(variance.to(norm.running_var.dtype), rate)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, peers: Peers) -> Tensor:
        parts = peers.exchange(dict.fromkeys(peers.ranks, _Part(False, rows.detach())))
        ctx.peers, ctx.lengths = peers, {rank: len(part) for rank, part in parts.items()}
        return torch.cat(list(parts.values()))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        parts = (_Part(True, part) for part in gradient.split(list(ctx.lengths.values())))
        arrived = ctx.peers.exchange(dict(zip(ctx.lengths, parts, strict=True)))
        return torch.stack(list(arrived.values())).sum(0), None
