"""Blockwise model-update filtering (Chen and Huo, ICASSP 2016) around any optimizer."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparkopt.comm.process_groups import GroupHandle, add_across, copy_from_first, shared_sums
from sparkopt.errors import NonFiniteError
from sparkopt.optim.blocks import VARIANTS, BlockClock, BlockFilter, auto_momentum, is_averaged
from sparkopt.optim.checks import require_choice, require_integer, require_number
from sparkopt.optim.kfac import KFAC
from sparkopt.optim.precision import parameters_of, wide, wide_copy
from sparkopt.optim.several import as_one, members_of

_SETTINGS = ("block_momentum", "block_lr", "variant", "average_state")


class BMUF(Optimizer):
    """Each worker trains alone for a block of steps, then all apply the filtered mean change.

    It shares `param_groups` and `state` with `optimizer`, so a scheduler works on either. In a
    process group, construction copies rank 0's weights to all, and every rank must then make the
    same calls to `step` and `sync`. Do not wrap the model in DistributedDataParallel.

    Args:
        optimizer: The inner optimizer, which takes the local steps, or a list of optimizers over
            different parameters.
        block_momentum: The momentum η of the block update, in [0, 1). None is the paper's
            1 − 1/N for N workers. "auto" grows towards that from 0, as far as it is stable.
        sync_iter: The number of local steps in a block.
        block_lr: The rate ζ of the block update.
        variant: "classic", "nesterov" or "fairseq"; see `BlockFilter`.
        warmup_iterations: The number of steps before the first exchange. Rank 0's weights then
            replace all others, and the inner state starts afresh unless it is averaged.
        average_state: Also average the inner optimizer's state at the end of each block.
        process_group: The workers. None means the default group, if there is one.
        buffers: A module, or tensors, to average at the end of each block, such as batch-norm
            statistics. `Trainer` always averages the model's buffers.

    Example:
        Each local step adds 1. Every second step ends a block, whose momentum adds more.

        >>> weight = torch.zeros(1)
        >>> sgd = torch.optim.SGD([weight], lr=1)
        >>> optimizer = BMUF(sgd, block_momentum=0.5, sync_iter=2)
        >>> weight.grad = torch.tensor([-1.0])
        >>> for _ in range(4):
        ...     optimizer.step()
        ...     print(weight.item())
        1.0
        3.0
        4.0
        6.5
    """

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        block_momentum: float | Literal["auto"] | None = "auto",
        sync_iter: int = 50,
        block_lr: float = 1.0,
        *,
        variant: str = "nesterov",
        warmup_iterations: int = 0,
        average_state: bool = False,
        process_group: Any = None,
        buffers: nn.Module | Iterable[Tensor] | None = None,
    ) -> None:
        self.optimizer: Optimizer = as_one(optimizer)
        for member in members_of(self.optimizer):
            _check_inner(member)
        if block_momentum not in ("auto", None):
            require_number("block_momentum", block_momentum, 0, 1)
        require_integer("sync_iter", sync_iter, 1)
        require_number("block_lr", block_lr, ends="()")
        require_choice("variant", variant, VARIANTS)
        require_integer("warmup_iterations", warmup_iterations, 0)

        self.block_momentum = block_momentum
        self.block_lr = block_lr
        self.variant = variant
        self.average_state = average_state
        self.clock = BlockClock(int(sync_iter), int(warmup_iterations))
        self.velocity: dict[Tensor, Tensor] = {}
        # Usually empty, but some optimizers, such as Adagrad, cannot step from an empty state.
        self.initial_state = _copy_state(self.state) if warmup_iterations else {}
        self._start: dict[Tensor, Tensor] = {}  # the weights at the start of an open block
        self._group = GroupHandle(process_group)
        self._buffers: nn.Module | list[Tensor] = (
            buffers if isinstance(buffers, nn.Module) else [] if buffers is None else list(buffers)
        )
        # Sets up torch's hooks. Optimizer.__init__ would also make new parameter groups.
        super().__setstate__({})
        self._aligned = self._copy_first_rank()

    # Looked up on each use, because loading a state_dict replaces the inner optimizer's objects.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    def end_block(self, workers: int) -> BlockFilter:
        """Count the block that ends now, and return its update of the weights."""
        self.clock.blocks += not self.clock.warming_up
        momentum = self.block_momentum
        if momentum is None:
            momentum = 1 - 1 / workers
        elif isinstance(momentum, str):
            momentum = auto_momentum(workers, self.clock, self.param_groups)
        return BlockFilter(momentum, self.block_lr, self.variant)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a local step, and close the block if that completes it."""
        if self.clock.steps == 0 and not self._aligned:  # the group was made after construction
            self._aligned = self._copy_first_rank()
        if not self._start:
            self._start = {param: wide_copy(param, like=param) for param in parameters_of(self)}
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        completes_block = self.clock.steps_to_sync() == 1
        self.clock.advance(1)
        if completes_block:
            self._close_block()
        return loss

    def sync(self) -> None:
        """Close the block early, as at the end of training. The next block is a full one."""
        if self._start:
            self._close_block()
        self.clock.restart()

    def rebase(self) -> None:
        """Make the current weights the start of a full block, with no step pending."""
        self._start = {}
        self.clock.restart()

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        if self._start:
            for param in self.param_groups[-1]["params"]:
                self._start[param] = wide_copy(param, like=param)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state_dict of the inner optimizer, with BMUF's state under "bmuf"."""
        indices = {param: index for index, param in enumerate(parameters_of(self))}

        def by_index(entries: dict[Tensor, Any]) -> dict[int, Any]:
            return {indices[param]: entry for param, entry in entries.items()}

        block = {
            **{name: getattr(self, name) for name in _SETTINGS},
            "clock": asdict(self.clock),
            "start": by_index(self._start),
            "velocity": by_index(self.velocity),
            "initial_state": by_index(self.initial_state),
        }
        return {**self.optimizer.state_dict(), "bmuf": block}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "bmuf" not in state_dict:
            raise ValueError("BMUF did not write this state_dict: load it into bmuf.optimizer")
        inner = dict(state_dict)
        block = inner.pop("bmuf")
        self.optimizer.load_state_dict(inner)
        params = parameters_of(self)

        def by_param(saved: dict[int, Tensor]) -> dict[Tensor, Tensor]:
            return {params[i]: wide_copy(tensor, like=params[i]) for i, tensor in saved.items()}

        for name in _SETTINGS:
            setattr(self, name, block[name])
        self.clock = BlockClock(**block["clock"])
        self._start = by_param(block["start"])
        self.velocity = by_param(block["velocity"])
        self.initial_state = {params[i]: state for i, state in block["initial_state"].items()}

    def __getstate__(self) -> dict[str, Any]:
        kept = ("optimizer", "clock", "velocity", "initial_state", *_SETTINGS)
        private = ("_start", "_group", "_buffers", "_aligned")
        return {name: getattr(self, name) for name in kept + private}

    @torch.no_grad()
    def _close_block(self) -> None:
        group = self._group.get()
        if self.clock.warming_up:
            self._copy_first_rank()
            _require_finite(parameters_of(self), self.clock)
            self.velocity.clear()
        else:
            self._filter_weights(group)
            if group is not None:
                _average_buffers(group, self._buffer_list())
        if self.average_state and group is not None:
            self._average_inner_state(group)
        if self.clock.ends_warmup and not self.average_state:
            self.state.clear()
            self.state.update(_copy_state(self.initial_state))
        self._start = {}

    def _filter_weights(self, group: Any) -> None:
        # Displacements are summed, not weights, so that a frozen parameter stays exactly put.
        moves = [param - start for param, start in self._start.items()]
        workers = 1
        if group is not None:
            add_across(group, moves)
            workers = group.size()
        _require_finite(moves, self.clock)
        block_filter = self.end_block(workers)
        for (param, start), move in zip(self._start.items(), moves, strict=True):
            if param not in self.velocity:
                self.velocity[param] = torch.zeros_like(start)
            block_filter.apply(start, move.div_(workers).add_(start), self.velocity[param])
            param.copy_(start)

    def _average_inner_state(self, group: Any) -> None:
        """Average each entry over the ranks that have it: one may not have used the parameter."""
        params = parameters_of(self)
        entries = {
            (index, name): value
            for index, param in enumerate(params)
            for name, value in self.state.get(param, {}).items()
            if is_averaged(name, value)
        }
        messages = {}
        for key, value in entries.items():
            messages[*key, "sum"] = value.to(wide(value.dtype))
            messages[*key, "ranks"] = torch.ones(())
        totals = shared_sums(group, messages, params[0].device)
        for key, value in entries.items():
            value.copy_(totals[*key, "sum"] / totals[*key, "ranks"])

    def _copy_first_rank(self) -> bool:
        group = self._group.get()
        if group is not None:
            copy_from_first(group, parameters_of(self) + self._buffer_list())
        return group is not None

    def _buffer_list(self) -> list[Tensor]:
        buffers = self._buffers
        return list(buffers.buffers()) if isinstance(buffers, nn.Module) else buffers


def _check_inner(optimizer: Any) -> None:
    if isinstance(optimizer, BMUF):
        raise ValueError("BMUF cannot wrap BMUF: one filter already spans all the workers")
    if isinstance(optimizer, KFAC):
        raise ValueError(
            "BMUF cannot wrap KFAC, which needs gradients averaged at every step: use one of them"
        )
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"BMUF wraps a torch optimizer, not a {type(optimizer).__name__}")


def _copy_state(state: dict[Tensor, Any]) -> dict[Tensor, Any]:
    return {param: deepcopy(entries) for param, entries in state.items()}


def _require_finite(shared: list[Tensor], clock: BlockClock) -> None:
    """Every rank holds the same `shared` tensors, so they all stop together."""
    if not all(tensor.isfinite().all() for tensor in shared):
        raise NonFiniteError(
            f"A worker's weights became NaN or infinite by step {clock.steps}: "
            "lower the learning rate or block_momentum, or clip the gradients."
        )


def _average_buffers(group: Any, buffers: list[Tensor]) -> None:
    statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
    # In float64, so that a constant comes back unchanged.
    totals = [buffer.to(torch.float64, copy=True) for buffer in statistics]
    add_across(group, totals)
    for buffer, total in zip(statistics, totals, strict=True):
        buffer.copy_(total / group.size())
    copy_from_first(group, [buffer for buffer in buffers if not buffer.is_floating_point()])
