"""Sending each bucket of the gradient as soon as the backward pass has finished it, as DDP does."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from sparkopt.compat.torch_internals import version_of
from sparkopt.params.plan import Plan
from sparkopt.params.store import LARGE_GRADIENT, ParameterStore, write_gradient

_WARM_UP_STEPS = 3  # which only watch, and send nothing early


class Overlap:
    """Buckets are sent last first. Those that a pass has not sent go at the end of the step.

    A gradient is taken for finished once autograd has added to it as often as in any earlier pass,
    which under reentrant checkpointing can be more than once. What is sent is a copy, so the user's
    hooks find `.grad` as in a plain loop, and a wrong guess costs only a second exchange.
    """

    def __init__(self, plan: Plan, store: ParameterStore, send: Callable[[slice], None]) -> None:
        self._store, self._send = store, send
        self._buckets = [(b, [part.name for part in plan.layout.parts(b)]) for b in plan.buckets]
        self._names = [name for _, names in self._buckets for name in names]
        self._expected, self._arrived = Counter[str](), Counter[str]()
        self._warm_up_steps, self._guesses_well = _WARM_UP_STEPS, True
        self._unsent = 0  # of the buckets that this pass may send
        self._copied: dict[str, tuple[Tensor | None, int]] = {}  # each gradient, and its version
        self._dense: dict[str, Tensor] = {}
        self.is_stale = False  # whether a gradient of the latest pass changed after it was sent
        self._hooks = [
            store.parameters[name].register_post_accumulate_grad_hook(partial(self._arrive, name))
            for name in self._names
        ]
        store.overlap = self._last_backward_pass

    def close(self) -> None:
        """Python's collector may not see a cycle that goes through a hook."""
        self._store.overlap = None
        while self._hooks:
            self._hooks.pop().remove()

    def copy_again(self) -> None:
        """Put this worker's gradients back in the outgoing vector, in place of their sums."""
        self.is_stale = False
        self._store.write_gradients(self._names)

    @contextmanager
    def _last_backward_pass(self) -> Iterator[None]:
        if not self._guesses_well:
            yield
            return
        self._arrived.clear()
        self._unsent = len(self._buckets) * bool(self._expected)
        self._stream = self._current_stream()
        try:
            yield
        finally:
            self._unsent = 0
        has_changed = not all(map(self._is_as_copied, self._copied))
        self._copied.clear()
        self.is_stale = has_changed and not self._warm_up_steps
        # If it was not autograd's doing, the user's code changes gradients behind it.
        self._guesses_well = not (has_changed and self._arrived <= self._expected)
        self._expected |= self._arrived
        self._warm_up_steps = max(self._warm_up_steps - 1, 0)

    def _arrive(self, name: str, parameter: Tensor) -> None:
        self._arrived[name] += 1
        self._make_dense(name, parameter)
        if self._unsent and self._current_stream() != self._stream:
            self._unsent = 0  # autograd joins the model's own streams only when it ends
        while self._unsent and self._is_finished(self._buckets[self._unsent - 1][1]):
            self._unsent -= 1
            self._send_bucket(*self._buckets[self._unsent])

    def _is_finished(self, names: list[str]) -> bool:
        return all(self._arrived[name] >= self._expected[name] for name in names)

    def _send_bucket(self, bucket: slice, names: list[str]) -> None:
        self._store.write_gradients(names)
        for name in names:
            gradient = self._store.parameters[name].grad
            self._copied[name] = gradient, 0 if gradient is None else version_of(gradient)
        if not self._warm_up_steps:
            self._store.already_sent.update(names)
            self._send(bucket)

    def _make_dense(self, name: str, parameter: Tensor) -> None:
        """Hooks must not see that a large embedding gave only its rows; see `Lookups`."""
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse and gradient.numel() >= LARGE_GRADIENT:
            if name not in self._dense:
                self._dense[name] = torch.empty_like(parameter)
            parameter.grad = write_gradient(gradient, self._dense[name])

    def _is_as_copied(self, name: str) -> bool:
        (copied, version), now = self._copied[name], self._store.parameters[name].grad
        if now is None or now is not copied:
            return now is copied
        if version_of(now) != version or not self._warm_up_steps:
            return version_of(now) == version
        # A write through `.data` shows only in the values, which are not yet overwritten by sums.
        place = self._store.outgoing[name]
        values = write_gradient(now, torch.empty_like(place))
        return torch.allclose(place, values, 0, 0, equal_nan=True)

    def _current_stream(self) -> object:
        weights = self._store.weights
        return torch.cuda.current_stream(weights.device) if weights.is_cuda else None
