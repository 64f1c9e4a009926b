"""A worker's copy of the model: forward and backward passes over its rows."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sparkopt.worker.model import GlobalModel
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.program import Program, accuracy, total_and_count
from sparkopt.worker.summary import Summary, drift_of
from sparkopt.worker.tensors import Batch, to_batch


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


class Replica:
    """The user's model on one device, with its trained parameters as views of `weights`.

    `message` is what the worker sends: a gradient or weights in the flat layout, then a `Summary`.
    """

    def __init__(self, program: Program, plan: Plan, device: torch.device) -> None:
        self.program, self.plan, self.device = program.to(device), plan, device
        model, layout = program.model, plan.layout
        if not model.training:
            model.train()
        # Modules that the user put in evaluation mode, such as frozen batch norms, stay in it.
        self._trained_modules = [module for module in model.modules() if module.training]
        self._batch_norms = [m for m in self._trained_modules if isinstance(m, _BatchNorm)]

        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in layout.shapes)
        self.parameters = {name: model.get_parameter(name) for name in layout.shapes}
        self.weights = torch.empty(layout.size, dtype=layout.dtype, device=device)
        self._views = layout.views(self.weights)
        self._alias_weights()

        buffers = list(persistent_buffers(model).values())
        length = layout.size + Summary.length(len(self.parameters), buffers)
        self.message = torch.zeros(length, dtype=layout.exchange_dtype, device=device)
        self._outgoing = layout.views(self.message)
        self._summary = self.message[layout.size :]
        self._flags: tuple[list[bool], Tensor] = [], self.message.new_empty(0)  # seldom change

    @property
    def loss_count(self) -> Tensor:
        """The count of the loss in the latest message."""
        return self._summary[1]

    def load(self, model: GlobalModel) -> None:
        if model.weights is not self.weights:
            self.weights.copy_(model.weights)
        self._agreed = {name: buffer.to(self.device) for name, buffer in model.buffers.items()}
        for name, buffer in self._agreed.items():
            self.program.model.get_buffer(name).copy_(buffer)

    def backward(
        self,
        packed: pa.RecordBatch | None,
        step: Step,
        rank: int,
        divisor: int | None,
        loss_scale: float,
        before_pass: Callable[[float], None] | None = None,
    ) -> tuple[Tensor, Tensor | float]:
        """Leave the gradient of `loss_scale * sum / divisor` in the model; give sum and count.

        With no divisor, the loss's own count divides it. `before_pass` is told the factor that
        turns the gradients of the coming pass into those of the mean over its rows.
        """
        for parameter in self.parameters.values():
            parameter.grad = None
        if packed is None:
            return self.message.new_zeros(()), 0.0
        scale = loss_scale / (divisor or len(packed))
        sums: list[Tensor] = []
        loss_count: Tensor | float = 0.0
        self._seed(step.number, rank)
        if self.device.type == "cuda":
            self._alias_weights()  # cuDNN's recurrent layers move their weights
        for batch in self._micro_batches(packed):
            for module in self._batch_norms:
                module.training = batch.rows > 1
            if before_pass is not None:
                before_pass(1 / (scale * batch.rows))
            with self.program.autocast(self.device):
                output = self.program.forward(batch.inputs, self.device, training=True)
                total, count = total_and_count(self.program.loss, output, batch)  # type: ignore[arg-type]
            if total.requires_grad:
                total.backward(torch.full_like(total, scale))
            sums.append(total.detach())
            loss_count = loss_count + count
        if divisor is None and (isinstance(loss_count, Tensor) or loss_count != len(packed)):
            counted = self.message.new_empty(()).fill_(loss_count)
            correction = torch.where(counted > 0, len(packed) / counted, 0)
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.grad *= correction
        return reduce(torch.add, sums), loss_count

    def gradients(self) -> dict[str, Tensor]:
        present = ((name, parameter.grad) for name, parameter in self.parameters.items())
        return {name: g.to_dense() if g.is_sparse else g for name, g in present if g is not None}

    def gradient_message(self, loss: Tensor, count: Tensor | float, share: float) -> Tensor:
        """The gradient that `backward` left. `share` is this worker's fraction of the rows."""
        gradients = self.gradients()
        for name, outgoing in self._outgoing.items():
            if name in gradients:
                outgoing.copy_(gradients[name])
            else:
                outgoing.zero_()
        return self._summarized(loss, count, gradients, share)

    def weights_message(self, loss: Tensor, count: Tensor | float, share: float) -> Tensor:
        """This worker's term of the mean weights, in which it counts for `share`."""
        self.message[: len(self.weights)].copy_(self.weights).mul_(share)
        return self._summarized(loss, count, (), share)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[pa.RecordBatch], rank: int) -> dict[str, np.ndarray]:
        """A [sum, count] for the loss and for each metric."""
        program = self.program
        measures = {"loss": program.loss, **program.metrics}
        totals: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros(2, dtype=torch.float64, device=self.device)
        )
        self._seed(0, rank)
        self._alias_weights()
        program.model.eval()
        try:
            for batch in (batch for packed in batches for batch in self._micro_batches(packed)):
                with program.autocast(self.device):
                    output = program.forward(batch.inputs, self.device, training=False)
                    values = {"accuracy": accuracy(output, batch)} | {
                        name: total_and_count(measure, output, batch)  # type: ignore[arg-type]
                        for name, measure in measures.items()
                    }
                for name, value in values.items():
                    if value is not None:
                        totals[name][0] += value[0]
                        totals[name][1] += value[1]
        finally:
            for module in self._trained_modules:
                module.training = True
        return {name: pair.cpu().numpy() for name, pair in totals.items()}

    def _summarized(
        self, loss: Tensor, count: Tensor | float, used: Collection[str], share: float
    ) -> Tensor:
        self._summary[0], self._summary[1] = loss, count
        if (flags := [name in used for name in self.parameters]) != self._flags[0]:
            self._flags = flags, torch.tensor(flags).to(self.message)
        drifts = [
            drift_of(self.program.model.get_buffer(name), before, self.message.dtype) * share
            for name, before in self._agreed.items()
        ]
        torch.cat([self._flags[1], *drifts], out=self._summary[2:])
        return self.message

    def _micro_batches(self, packed: pa.RecordBatch) -> Iterator[Batch]:
        size = self.plan.micro_batch_size or len(packed)
        for start in range(0, len(packed), size):
            yield to_batch(packed.slice(start, size), self.plan.layout.dtype, self.device)

    def _alias_weights(self) -> None:
        for name, view in self._views.items():
            self.parameters[name].data = view

    def _seed(self, step: int, rank: int) -> None:
        digest = hashlib.blake2s(f"{self.plan.seed} {step} {rank}".encode(), digest_size=4)
        seed = int.from_bytes(digest.digest())
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
