"""The parameter store: it gives a replica its weights, and takes its gradients to the shards.

This one is flat: a worker holds all the weights in one vector, and all the gradients in another.
`params.sparse` extends it to embeddings whose gradients are sent by row, and `params.fully_sharded`
to a model of which a worker holds only a part.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from sparkopt.comm import wire
from sparkopt.comm.collectives import Collectives, ReduceScatter
from sparkopt.devices.transfers import copy_each
from sparkopt.params.layout import is_channels_last
from sparkopt.params.lookups import Lookups
from sparkopt.params.plan import Plan

LARGE_GRADIENT = 1 << 16  # values; for a smaller one a hook costs more than it saves
_LARGE_ON_A_GPU = 1 << 22  # smaller ones are copied together, in one launch
_FEWEST_RELEASED = 128 << 20  # bytes


class ParameterStore:
    """Most trained parameters are views of `weights`. The others are copied before each step.

    Those others have a narrower dtype, another memory format, or a place in cuDNN's own buffer.

    Attributes:
        parameters: The model's trained parameters, by name, in the order of the layout.
        outgoing: Each dense parameter's part of the vector that `reduce_scatter` sends.
        tail: The rest of that vector, in which the caller sends numbers of its own.
        tail_on_host: A second tail, if connected workers on GPUs set `has_tail_on_host`.
        overlap: An engine that sends gradients during the backward pass sets this. It is entered
            around the last such pass of a step, and adds what it sends to `already_sent`.
    """

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], plan: Plan, device: torch.device
    ) -> None:
        self._plan = plan
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in plan.layout.shapes)
        self.has_tail_on_host = False
        self.tail_on_host: Tensor | None = None
        self.overlap: Callable[[], AbstractContextManager[None]] | None = None
        self._take_over(model, parameters, device)

    def _take_over(
        self, model: nn.Module, parameters: Mapping[str, Tensor], device: torch.device
    ) -> None:
        plan, layout = self._plan, self._plan.layout
        self.parameters = {name: parameters[name] for name in layout.shapes}
        self.weights = flat_vector(layout.size, layout.dtype, device)
        self._views = layout.views(self.weights)

        modules = model.modules() if self.weights.is_cuda else ()
        self.of_cudnn = {p for m in modules if isinstance(m, nn.RNNBase) for p in m.parameters()}
        self.copied = [
            name
            for name, parameter in self.parameters.items()
            if name in layout.narrow or parameter in self.of_cudnn or is_channels_last(parameter)
        ]
        self._addresses = {n: v.data_ptr() for n, v in self._views.items() if n not in self.copied}
        for name in self._addresses:
            self.parameters[name].data = self._views[name]

        self._lookups = Lookups(model.modules() if plan.synchronous and self.weights.is_cpu else ())
        self._buffer = self.tail = self.weights.new_empty(0, dtype=layout.exchange_dtype)
        self.outgoing: dict[str, Tensor] = {}
        self.already_sent: set[str] = set()
        self._has_hooks = False

    # The weights

    def load(self, weights: Tensor) -> None:
        if weights is not self.weights:
            self.weights.copy_(weights)

    def before_passes(self) -> None:
        """Bring the model's parameters up to date with `weights`."""
        if self.copied:
            copy_each((self.parameters[name].data, self._views[name]) for name in self.copied)

    def after_passes(self, keeps_writes: bool) -> bool:
        """Gives whether a pass assigned to a parameter's `.data`, which has to be undone."""
        addresses, parameters = self._addresses.items(), self.parameters
        assigned = [name for name, address in addresses if parameters[name].data_ptr() != address]
        if keeps_writes and (self.copied or assigned):
            copy_each((self._views[name], parameters[name]) for name in (*self.copied, *assigned))
        for name in assigned:
            parameters[name].data = self._views[name]
        return bool(assigned)

    # The gradients

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def prepare_reduce_scatter(self, tail_length: int, length_on_host: int) -> None:
        """Call it before the backward pass, which writes large gradients straight to `outgoing`."""
        size = self._plan.layout.dense_size
        self._vector = self.buffer(size + tail_length)
        self.tail = self._vector[size:]
        if self.has_tail_on_host:
            self.tail_on_host = torch.zeros(length_on_host, dtype=self.tail.dtype, device="cpu")
        if not (self._has_hooks or self.overlap):
            self._has_hooks = True
            for name, place in self.outgoing.items():
                if place.numel() >= (LARGE_GRADIENT if place.is_cpu else _LARGE_ON_A_GPU):
                    hook = partial(_move_gradient, self.outgoing, name)
                    self.parameters[name].register_post_accumulate_grad_hook(hook)

    @contextmanager
    def taking_gradients(self, may_send: bool) -> Iterator[None]:
        """Around a backward pass. It `may_send` gradients if no later pass adds to them."""
        self._lookups.by_rows = True
        try:
            with self.overlap() if may_send and self.overlap else nullcontext():
                yield
        finally:
            self._lookups.by_rows = False

    def used(self) -> list[bool]:
        """Whether each trained parameter has a gradient."""
        return [parameter.grad is not None for parameter in self.parameters.values()]

    def gradients(self) -> dict[str, Tensor]:
        """Those of the passes so far, in the form that a `Shard` takes."""
        found = ((name, parameter.grad) for name, parameter in self.parameters.items())
        return {name: self._for_shard(name, grad) for name, grad in found if grad is not None}

    def reduce_scatter(self) -> Collectives:
        """Send the gradients and the `tail` to the shards, which get them by `Shard.receive`."""
        self.write_gradients(self.outgoing.keys() - self.already_sent)
        self.already_sent.clear()
        yield ReduceScatter(self._vector, self.tail_on_host)

    def write_gradients(self, names: Iterable[str]) -> None:
        """To their places in `outgoing`."""
        together = []
        for name in names:
            gradient, place = self.parameters[name].grad, self.outgoing[name]
            if place.is_cpu or gradient is None or gradient is place or gradient.is_sparse:
                write_gradient(gradient, place)
            else:
                together.append((place, gradient))
        if together:
            copy_each(together)

    def buffer(self, length: int) -> Tensor:
        """Memory for a vector to send, which is kept from one round to the next."""
        if length > len(self._buffer):
            self._buffer, layout = self._buffer.new_zeros(length), self._plan.layout
            self.outgoing |= layout.views_of([slice(0, layout.dense_size)], [self._buffer])
        return self._buffer[:length]

    def release(self) -> None:
        """Free the gradients, and a large buffer, until the next step."""
        self.zero_grad()
        if self._buffer.is_cpu and self._buffer.nbytes >= _FEWEST_RELEASED:
            self._vector = self._buffer = self.tail = self._buffer.new_empty(0)
            self.outgoing.clear()

    def _for_shard(self, name: str, gradient: Tensor) -> Tensor:
        return gradient.to_dense() if gradient.is_sparse else gradient


def write_gradient(gradient: Tensor | None, place: Tensor) -> Tensor:
    if gradient is None:
        return place.zero_()
    if gradient.is_sparse and gradient.dtype == place.dtype:
        return place.zero_().add_(gradient)
    return place if gradient is place else place.copy_(gradient.to_dense())


def _move_gradient(outgoing: Mapping[str, Tensor], name: str, parameter: Tensor) -> None:
    """A hook, so that a worker never holds the gradient twice."""
    gradient, place = parameter.grad, outgoing[name]
    if gradient is None or gradient is place or gradient.requires_grad:
        return
    if gradient.dtype == place.dtype:  # a narrow one adds up in its own dtype, as in a plain loop
        parameter.grad = write_gradient(gradient, place)


def flat_vector(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return wire.allocate(size * dtype.itemsize).view(dtype)
    return torch.empty(size, dtype=dtype, device=device)
