"""A worker's copy of the model: forward and backward passes over its rows."""

import pickle
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from sparkopt.worker import probes
from sparkopt.worker.changes import ChangeTracker, checksum, stamp
from sparkopt.worker.copies import Copies
from sparkopt.worker.evaluation import Evaluation, evaluate
from sparkopt.worker.measures import UNITS, Count
from sparkopt.worker.model import GlobalModel
from sparkopt.worker.modes import modes_kept
from sparkopt.worker.named_state import NamedState
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.program import Program
from sparkopt.worker.seeds import seed_generators
from sparkopt.worker.summary import Remark, Summary
from sparkopt.worker.tensors import Batch

_PROBED_STEPS = 3
_PROBED_ROWS = 16  # of the model, whose probe takes passes of its own


class Message(NamedTuple):
    """What a worker sends at the end of its passes."""

    vector: Tensor  # a gradient or weights in the flat layout, then a `Summary`
    remark: Remark


class Replica:
    """The user's model on one device, with its trained parameters as views of `weights`."""

    def __init__(self, pickled_program: bytes, plan: Plan, device: torch.device) -> None:
        program: Program = pickle.loads(pickled_program)
        self._copies = Copies(pickled_program, program, device)
        self.program, self.plan, self.device = program.to(device), plan, device
        layout, state = plan.layout, NamedState(program.roots)
        modules = dict(program.model.named_modules())
        self._batch_norms = [modules[name] for name in probes.mixing_layers(program.model)]
        for name, parameter in state.parameters.items():
            parameter.requires_grad_(name in layout.shapes)
        self.parameters = {name: state.parameters[name] for name in layout.shapes}
        self.weights = torch.empty(layout.size, dtype=layout.dtype, device=device)
        self._views = layout.views(self.weights)
        self._alias_weights()
        self._stamps = list(map(stamp, self.parameters.values()))
        self.changes = ChangeTracker(state, layout.shapes)

        self._vector = torch.empty(0, dtype=layout.exchange_dtype, device=device)
        self._flags: tuple[list[bool], Tensor] = [], self._vector  # seldom change
        self._remark, self._units = Remark(0.0), set[str | None]()  # since the last message
        self._steps_to_probe = _PROBED_STEPS
        self._has_probed_model = self._has_evaluated = False

    @property
    def loss_count(self) -> Tensor:
        """The count of the loss in the latest message."""
        return self._summary[1]

    def load(self, model: GlobalModel) -> None:
        if model.weights is not self.weights:
            self.weights.copy_(model.weights)
        self.changes.load(model)
        drifting = sum(buffer.numel() for buffer in model.buffers.values())
        length = len(self.weights) + Summary.length(len(self.parameters), drifting)
        if len(self._vector) != length:
            self._vector = self._vector.new_zeros(length)
            self._outgoing = self.plan.layout.views(self._vector)
            self._summary = self._vector[len(self.weights) :]

    def backward(
        self,
        packed: pa.RecordBatch | None,
        step: Step,
        rank: int,
        loss_scale: float,
        *,
        synchronous: bool,
        before_pass: Callable[[float], None] | None = None,
    ) -> tuple[Tensor, Count]:
        """Leave a gradient in the model, and give the loss's sum and count.

        In a synchronous step it is that of the sum divided by the rows of the global batch. In a
        local step it is that of this worker's own loss. `before_pass` is told the factor that
        turns the gradients of the coming pass into those of the mean over its rows.
        """
        for parameter in self.parameters.values():
            parameter.grad = None
        if packed is None:
            return self._vector.new_zeros(()), 0.0
        rows = step.batch.rows if synchronous else len(packed)
        probing = self._steps_to_probe > 0  # on every worker, since a rare class may be on any
        is_first = probing and rank == 0 and not self._has_probed_model
        self._has_probed_model |= is_first
        seed_generators(self.plan.seed, step.number, rank, self.device)
        if self.device.type == "cuda":
            self._alias_weights()  # cuDNN's recurrent layers move their weights
        # Only a checksum sees a write through `.data`. It is taken ever more seldom.
        compares = synchronous and rank == 0 and step.number.bit_count() == 1
        before = checksum(self.weights) if compares else None
        sums: list[Tensor] = []
        count: Count = 0.0
        first: tuple[Any, Batch] | None = None
        for batch, fraction in self._micro_batches([packed], rows, training=True):
            for module in self._batch_norms:
                module.training = batch.rows > 1
            if before_pass is not None:
                before_pass(rows / (loss_scale * batch.rows))
            with self.program.autocast(self.device):
                output = self.program.forward(batch.inputs)
                total, counted, unit = self.program.loss_of(output, batch, fraction)
            self._units.add(unit)
            if total.requires_grad:
                total.backward(torch.full_like(total, loss_scale / rows))
            sums.append(total.detach())
            count = count + counted
            if probing and first is None:
                first = output, batch
        overwritten = compares and checksum(self.weights) != before
        if overwritten or ((compares or step.ends_epoch) and synchronous and self._was_written()):
            self._remark.notices.append(_WEIGHTS_WRITTEN)
        if first is not None:
            self._probe(*first, packed, is_first)
            if is_first and count and all(p.grad is None for p in self.parameters.values()):
                self._remark.notices.append(_DETACHED)
        if not synchronous and (isinstance(count, Tensor) or count != rows):
            self._divide_by(count, rows)
        return reduce(torch.add, sums) if sums else self._vector.new_zeros(()), count

    def gradients(self) -> dict[str, Tensor]:
        present = ((name, parameter.grad) for name, parameter in self.parameters.items())
        return {name: g.to_dense() if g.is_sparse else g for name, g in present if g is not None}

    def gradient_message(self, loss: Tensor, count: Count, share: float, step: Step) -> Message:
        """The gradient that `backward` left. `share` is this worker's fraction of the rows."""
        gradients = self.gradients()
        for name, outgoing in self._outgoing.items():
            if name in gradients:
                outgoing.copy_(gradients[name])
            else:
                outgoing.zero_()
        return self._message(loss, count, gradients, share, step)

    def weights_message(self, loss: Tensor, count: Count, share: float, last: Step) -> Message:
        """This worker's term of the mean weights, in which it counts for `share`."""
        self._vector[: len(self.weights)].copy_(self.weights).mul_(share)
        return self._message(loss, count, (), share, last)

    def evaluate(self, batches: Iterable[pa.RecordBatch], rank: int, rows: int) -> Evaluation:
        """`rows` is the size of a batch of training, of which a summed loss is reported."""
        seed_generators(self.plan.seed, 0, rank, self.device)
        self._alias_weights()
        copies, self._has_evaluated = None if self._has_evaluated else self._copies, True
        with modes_kept(self.program.model):
            self.program.model.eval()
            micro_batches = self._micro_batches(batches, rows, training=False)
            found = evaluate(self.program, micro_batches, self.device, self._remark, copies)
        self._remark = Remark(0.0)
        # A layer may have merged its weights, and parted them again.
        self.changes.accept_watched()
        self._was_written()
        return found

    def _message(
        self, loss: Tensor, count: Count, used: Collection[str], share: float, step: Step
    ) -> Message:
        remark, self._remark = self._remark, Remark(0.0)
        remark.share = share
        drift = self.changes.drift(remark, step.ends_epoch)
        self._summary[0], self._summary[1] = loss, count
        flags = [bool(remark), *(unit in self._units for unit in UNITS)]
        flags += (name in used for name in self.parameters)
        self._units.clear()
        if flags != self._flags[0]:
            self._flags = flags, torch.tensor(flags).to(self._vector)
        self._summary[2 : 2 + len(flags)] = self._flags[1]
        if len(self._summary) > 2 + len(flags):
            self._summary[2 + len(flags) :] = 0 if drift is None else drift
        return Message(self._vector, remark)

    def _micro_batches(
        self, batches: Iterable[pa.RecordBatch], rows: int, training: bool
    ) -> Iterator[tuple[Batch, float]]:
        """Each as the model takes it, with its fraction of `rows`."""
        for packed in batches:
            size = self.plan.micro_batch_size or len(packed)
            for part in (packed.slice(start, size) for start in range(0, len(packed), size)):
                with self.program.autocast(self.device):
                    batch, kept, reason = self.program.prepare(
                        part, self.device, training, self.plan.layout.dtype
                    )
                if kept is not None:
                    self._remark.skipped_rows += len(part) - len(kept)
                    self._remark.why_skipped = reason
                if batch is not None:
                    yield batch, len(part) / rows

    def _divide_by(self, count: Count, rows: int) -> None:
        """Turn the gradient of a sum over `rows` into that of the sum over `count`."""
        counted = self._vector.new_empty(()).fill_(count)
        correction = torch.where(counted > 0, rows / counted, 0)
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                parameter.grad *= correction

    def _probe(self, output: Any, batch: Batch, packed: pa.RecordBatch, with_model: bool) -> None:
        program, plan, notices = self.program, self.plan, self._remark.notices
        self._steps_to_probe -= 1
        splits_rows = plan.workers > 1 or batch.rows < len(packed)

        def parts(rows: slice) -> Batch:
            if program.prepares_rows:
                return batch.part(rows)  # so that the user's functions see each row once
            return next(self._micro_batches([packed[rows]], 1, training=True))[0]

        with program.autocast(self.device):
            of_loss = list(probes.of_loss(self._copies, output, batch)) if splits_rows else []
            notices += of_loss
            if with_model:
                rows = min(batch.rows, _PROBED_ROWS)
                notices += probes.of_model(self._copies, parts, rows, splits_rows and not of_loss)

    def _was_written(self) -> bool:
        """Since the last call. Updates go through `weights`, and leave the parameters' stamps."""
        before, self._stamps = self._stamps, list(map(stamp, self.parameters.values()))
        return self._stamps != before

    def _alias_weights(self) -> None:
        for name, view in self._views.items():
            self.parameters[name].data = view


_DETACHED = (
    "The loss does not depend on any trained parameter, so nothing is being trained. Look for "
    "detach(), item(), numpy(), argmax or torch.no_grad() between the model and the loss."
)
_WEIGHTS_WRITTEN = (
    "The forward or backward pass writes to trained weights, and such a change is not kept in step "
    "across the workers. Express the constraint with torch.nn.utils.parametrize, or use BMUF."
)
