"""The store of a model of which each worker holds some rows of every parameter.

torch's `fully_shard` gathers a block's weights before its pass, and frees them after it. It expects
all workers to take the same passes through the same blocks, and ours need not. So every exchange
begins with a meeting, at which each worker says which one it wants, and all take part in each.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from sparkopt.comm.collectives import Collectives, ReduceScatter, evenly
from sparkopt.comm.group import Group
from sparkopt.compat.torch_internals import (
    finish_backward,
    gradient_hooks,
    is_view,
    keep_shard_in,
    padded_shard,
    sharded_parameters,
    version_of,
)
from sparkopt.devices.transfers import map_tensors, tensors_in
from sparkopt.errors import WorkerError
from sparkopt.params.blocks import find_blocks
from sparkopt.params.plan import Plan, Segments
from sparkopt.params.store import ParameterStore, flat_vector

_NOTHING, _GATHER, _REDUCE = range(3)  # a request is one of these, plus three times its block


class FullyShardedStore(ParameterStore):
    """`weights` has only this worker's rows, and the model's parameters are not its to hand out.

    Attributes:
        group: The engine sets it before the first pass.
        segments: This worker's rows of the summed gradient of each trained parameter.
        seconds: Those spent in exchanges.
    """

    group: Group

    def __init__(
        self,
        model: nn.Module,
        parameters: dict[str, Tensor],
        plan: Plan,
        device: torch.device,
        rank: int,
    ) -> None:
        """The parameters that it shards are taken out of `parameters`, and emptied."""
        self._rank, self.seconds, self._steps = rank, 0.0, 0
        self._used: set[str] = set()
        super().__init__(model, parameters, plan, device)
        for block in self._blocks:
            for name in block.names:
                del parameters[name]

    def _take_over(
        self, model: nn.Module, parameters: Mapping[str, Tensor], device: torch.device
    ) -> None:
        plan, layout = self._plan, self._plan.layout
        self.parameters, self.of_cudnn, self.copied = {}, set(), []
        lengths = [where.stop - where.start for where in plan.slices(self._rank)]
        padding = max(cut[0].stop - cut[0].start for cut in plan.cuts)  # of the last shard
        memory = flat_vector(sum(lengths) + padding, layout.dtype, device)
        starts = dict(zip(layout.shapes, accumulate(lengths, initial=0), strict=False))
        self.weights, self._gradient = memory[: sum(lengths)], memory.new_empty(sum(lengths))
        self.segments: Segments = self._gradient.split(lengths)
        self._segments = dict(zip(layout.shapes, self.segments, strict=True))

        names = {parameter: name for name, parameter in parameters.items()}
        scalars: Any = {parameter for parameter in model.parameters() if not parameter.dim()}
        policy = MixedPrecisionPolicy(reduce_dtype=layout.exchange_dtype)
        self._blocks: list[_Block] = []
        with _mesh(self._rank, plan.workers, device) as mesh:
            for module in find_blocks(model):
                whole = dict(module.named_parameters())
                fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=scalars)
                originals: Any = {p: whole[path] for path, p in module.named_parameters()}
                block = _Block(module, originals, names, self._used)
                for name, record in block.trained.items():
                    keep_shard_in(record, memory[starts[name] :])
                    hook = partial(_move_gradient, self._segments[name])
                    record.sharded_param.register_post_accumulate_grad_hook(hook)
                self._connect(module, 3 * len(self._blocks))
                self._blocks.append(block)

    def _connect(self, module: Any, number: int) -> None:
        module.set_custom_all_gather(_Exchange(partial(self._ask, number + _GATHER)))
        module.set_custom_reduce_scatter(_Exchange(partial(self._ask, number + _REDUCE)))
        module.set_reduce_scatter_unused_params(True, recurse=False)  # so that lengths agree
        module.set_gradient_divide_factor(1.0)

    # The weights

    def before_passes(self) -> None:
        self._steps += 1
        for block in self._blocks:
            block.compares = self._steps.bit_count() == 1

    def after_passes(self, keeps_writes: bool) -> bool:
        """Gives whether a pass wrote to gathered weights, which are about to be dropped."""
        root = self._blocks[-1]
        if root.has_gradients():  # torch found no tensor in the output, and missed the pass back
            finish_backward(root.module)
        self.serve()
        root.module.reset_iter_state()  # a forward pass alone leaves some gathered
        return any([block.was_written() for block in self._blocks])  # noqa: C419

    # The gradients

    def zero_grad(self) -> None:
        self._gradient.zero_()
        self._used.clear()

    def prepare_reduce_scatter(self, tail_length: int, length_on_host: int) -> None:
        self.tail = self.weights.new_zeros(tail_length, dtype=self._plan.layout.exchange_dtype)

    @contextmanager
    def taking_gradients(self, may_send: bool) -> Iterator[None]:
        yield

    def used(self) -> list[bool]:
        return [name in self._used for name in self._plan.layout.shapes]

    def reduce_scatter(self) -> Collectives:
        """The gradients have been summed during the passes."""
        yield ReduceScatter(self.tail)

    # The exchanges

    def serve(self) -> None:
        """Take part in the others' exchanges until none wants one. Do so before any collective."""
        while self._meet(_NOTHING):
            pass

    def _ask(self, request: int, output: Tensor, given: Tensor) -> None:
        if request % 3 == _GATHER:  # `given` is this worker's part of `output`
            self._meet(request, output)
        else:
            self._meet(request, given)
            output.copy_(given.view(self._plan.workers, -1)[self._rank])

    @torch.no_grad()
    def _meet(self, wanted: int, vector: Tensor | None = None) -> bool:
        """Gives whether any worker wanted an exchange."""
        began_at = time.perf_counter()
        requests = torch.zeros(self._plan.workers, dtype=torch.float32, device="cpu")
        requests[self._rank] = wanted
        self.group.all_reduce_on_host(requests)
        for request in sorted(set(map(int, requests.tolist())) - {_NOTHING}):
            if request == wanted and vector is not None:
                self._exchange(request, vector)
            else:
                self._stand_in(request, self._blocks[request // 3])
        self.seconds += time.perf_counter() - began_at
        return bool(requests.any())

    def _exchange(self, request: int, vector: Tensor) -> None:
        vector = vector.view(torch.uint8) if request % 3 == _GATHER else vector
        collective = self.group.all_gather if request % 3 == _GATHER else self.group.reduce_scatter
        collective(vector, evenly(len(vector), self._plan.workers))

    def _stand_in(self, request: int, block: "_Block") -> None:
        """Send what torch would have sent: this worker's rows, or a gradient of zeros."""
        workers, like = self._plan.workers, self.weights
        with _on_no_stream(like.device):
            if request % 3 == _GATHER:
                rows = [padded_shard(r).view(torch.uint8) for r in block.records]
                vector = like.new_empty(workers, sum(map(len, rows)), dtype=torch.uint8)
                torch.cat(rows, out=vector[self._rank])
                self._exchange(request, vector.view(-1))
                return
            lengths = [len(padded_shard(record)) for record in block.trained.values()]
            vector = like.new_zeros(workers, sum(lengths), dtype=self._plan.layout.exchange_dtype)
            self._exchange(request, vector.view(-1))
            for name, sums in zip(block.trained, vector[self._rank].split(lengths), strict=True):
                self._segments[name] += sums[: len(self._segments[name])].to(like.dtype)


class _Block:
    """A module after `fully_shard`, which has replaced its parameters and dropped their hooks.

    Attributes:
        compares: Whether to look for writes through `.data`, which no version counter shows.
    """

    def __init__(
        self,
        module: Any,
        originals: Mapping[Tensor, Tensor],
        names: Mapping[Tensor, str],
        used: set[str],
    ) -> None:
        """`originals` has the parameter that each of the module's has replaced."""
        self.module, self.records = module, sharded_parameters(module)
        replaced = [originals[record.sharded_param] for record in self.records]
        self.names = [names[original] for original in replaced]
        pairs = zip(self.names, self.records, strict=True)
        self.trained = {name: r for name, r in pairs if r.sharded_param.requires_grad}
        self.compares = self._differs = False
        self._gathered: list[Tensor] = []
        self._versions: list[int] = []
        self._set_ups = [_retire(names[original], original, used) for original in replaced]
        module.register_forward_pre_hook(self._before_forward)
        module.register_forward_hook(self._after_forward, prepend=True)

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._gathered)

    def was_written(self) -> bool:
        before, self._versions = self._versions, list(map(version_of, self._gathered))
        differs, self._differs = self._differs, False
        return differs or before != self._versions

    def _before_forward(self, *_: Any) -> None:
        if not self._gathered:
            self._gathered = [record.unsharded_param for record in self.records]
            self._versions = list(map(version_of, self._gathered))
            for set_up, gathered in zip(self._set_ups, self._gathered, strict=True):
                set_up(gathered)
        if self.compares:
            self._before = [parameter.detach().sum() for parameter in self._gathered]

    def _after_forward(self, _: nn.Module, __: Any, output: Any) -> Any:
        torch.clear_autocast_cache()  # which would collect a narrow copy of every block
        if self.compares:
            pairs = zip(self._gathered, self._before, strict=True)
            self._differs |= not all(p.detach().sum().isclose(was, 0, 0, True) for p, was in pairs)
        freed = set(map(_storage_of, self._gathered))

        def needs_copy(tensor: Tensor) -> bool:
            """In place on a view, an operator would drop the hook that gathers on the way back."""
            return (tensor.requires_grad and is_view(tensor)) or _storage_of(tensor) in freed

        if any(map(needs_copy, tensors_in(output))):
            return map_tensors(lambda t: t.clone() if needs_copy(t) else t, output)
        return output


class _Exchange:
    """What `fully_shard` calls in place of a collective."""

    def __init__(self, carry_out: Callable[[Tensor, Tensor], None]) -> None:
        self._carry_out = carry_out

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return flat_vector(size[0], dtype, device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._carry_out(output_tensor, input_tensor)


def _storage_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _retire(name: str, original: Tensor, used: set[str]) -> Callable[[Tensor], None]:
    """Free a parameter that has been replaced. Code that still holds it must not go unnoticed.

    Gives a function that passes its attributes and its hooks on to the gathered one.
    """
    on_gradient, after_accumulation = gradient_hooks(original)

    def set_up(gathered: Tensor) -> None:
        vars(gathered).update(vars(original))
        if gathered.requires_grad:
            for hook in on_gradient:
                gathered.register_hook(hook)
            for hook in (*after_accumulation, lambda _: used.add(name)):
                gathered.register_post_accumulate_grad_hook(hook)

    def refuse(_: Tensor) -> None:
        raise WorkerError(
            f"shard_model=True replaces the model's parameters, and a pass used {name!r} through "
            "an older reference, such as a list; leave a penalty on weights to weight_decay."
        )

    nothing = original.new_full((), math.nan if original.is_floating_point() else 0)
    original.data = nothing.expand(original.shape)
    if original.requires_grad:
        original.register_hook(refuse)
    return set_up


def _move_gradient(segment: Tensor, parameter: Any) -> None:
    segment += parameter.grad.to_local().detach().view(-1)
    parameter.grad = None


@contextmanager
def _on_no_stream(device: torch.device) -> Iterator[None]:
    """torch orders its own streams, but knows nothing of what the block does on the current one."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    yield
    synchronize()


@contextmanager
def _mesh(rank: int, workers: int, device: torch.device) -> Iterator[DeviceMesh]:
    """Its process group carries nothing, and is gone before the user's code could find it."""
    dist.init_process_group("fake", rank=rank, world_size=workers, store=dist.HashStore())
    try:
        yield DeviceMesh(device.type, list(range(workers)))
    finally:
        dist.destroy_process_group()
