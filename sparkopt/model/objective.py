"""The three parts of a pass: forward, loss and backward."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparkopt.data.tensors import Batch
from sparkopt.devices.gpus import is_out_of_memory
from sparkopt.devices.transfers import map_tensors
from sparkopt.errors import SparkOptError
from sparkopt.model.forward import Forward
from sparkopt.model.losses import gathering
from sparkopt.model.losses.gathering import Rows, refusal
from sparkopt.model.losses.measured import (
    Called,
    Form,
    Measure,
    Measured,
    call_cross_entropy,
    is_torchs,
    models_loss,
    of_rows,
    total_and_count,
)
from sparkopt.model.losses.model_terms import OF_A_MODEL, form_of_model
from sparkopt.model.losses.terms import Replace, Terms, call
from sparkopt.model.losses.trace import TRIAL_ROWS, Run, form_of
from sparkopt.model.losses.whole_batch import BatchOutputs, BatchTotals, TermTotals
from sparkopt.model.metric_objects import functions_in
from sparkopt.model.program import Program, autocast
from sparkopt.params.plan import LossNeeds

WholeBatch = BatchTotals | BatchOutputs | None
"""What a pass knows of the other rows of its batch."""


class Output(NamedTuple):
    """The result of a forward pass."""

    value: Any  # what the model returned
    terms: Terms | None = None  # of its loss, if it computes that itself
    is_repeat: bool = True  # of a pass whose outputs the other workers have


class Sample(NamedTuple):
    arguments: Any  # an output, a target and a weight
    rows: int


class Objective:
    """A program on its device. The caller wraps `forward` and `loss` in one `autocast`.

    Attributes:
        form: That of the loss in training, once `find_forms` has given it.
        sample: The arguments of a metric in a trial pass, on which the driver can call it.
    """

    def __init__(
        self,
        program: Program,
        device: torch.device,
        compiles: bool = False,
        batch_norms: Collection[nn.Module] = (),
    ) -> None:
        """The `batch_norms` use their running statistics to train on a single row."""
        self.program, self.device, self.form = program, device, Form()
        self._forward = Forward(program, compiles, batch_norms)
        self._compiles, self.is_compiled = compiles, self._forward.is_compiled
        self.sample: Sample | None = None

    def autocast(self) -> AbstractContextManager[Any]:
        precision = self.program.precision
        return nullcontext() if precision is None else autocast(self.device, precision)

    def forward(self, batch: Batch, training: bool, replace: Replace | None = None) -> Output:
        if batch.seed is not None:
            torch.default_generator.manual_seed(batch.seed)
        if self.program.loss is not None:
            return Output(self._forward(batch, training))
        with (terms := Terms(in_model=True, replace=replace)):
            return Output(self._forward(batch, training), terms)

    def call(self, output: Output, batch: Batch, replace: Replace | None = None) -> Called:
        if output.terms is not None:
            return Called(models_loss(output.value, batch.rows), output.terms.found, [])
        assert self.program.loss is not None
        arguments = self.program.loss, output.value, batch.target
        return call_cross_entropy(*arguments) or call(*arguments, replace)

    def loss(self, batch: Batch, whole: WholeBatch, output: Output | None = None) -> Measured:
        """As a sum and a count, which add up over the parts of a global batch.

        It runs the forward pass too, unless an earlier one's `output` is given.
        """
        replace = whole.for_pass(batch.rows) if isinstance(whole, BatchTotals) else None
        output = output or self.forward(batch, True, replace)
        if isinstance(whole, BatchOutputs):
            assert self.program.loss is not None
            return whole.loss(self.program.loss, output.value, batch, output.is_repeat)
        needs = LossNeeds.NOTHING if replace is None else LossNeeds.TOTALS
        if self.form.needs > needs or (called := self._on_part(output, batch, replace)) is None:
            needs = self.form.needs if self.form.needs > needs else LossNeeds.OUTPUTS
            return Measured(torch.zeros((), device=self.device), 0.0, None, needs)
        if replace is not None:
            return of_rows(called.value, batch)._replace(unit=len(called.path))
        measured = total_and_count(called, self.form, batch)
        return measured._replace(unit=None) if self.form.is_trusted else measured

    @torch.no_grad()
    def for_others(self, output: Output, batch: Batch, needs: LossNeeds) -> TermTotals | Rows:
        """What the other passes of the batch need of this one."""
        if needs is LossNeeds.TOTALS:
            copied = output._replace(value=map_tensors(Tensor.clone, output.value))
            called = self._on_part(copied if output.terms is None else output, batch)
            return TermTotals.of(called or Called(None, {}, []), self.form, batch.rows)
        rows = Rows.of(output.value, batch, self.form).mapped(Tensor.detach)
        if self.form.obstacle:
            raise refusal("loss", self.form.obstacle)
        if rows.nbytes / batch.fraction > gathering.LARGEST_GATHER:
            raise refusal("loss", gathering.too_large())
        return rows

    def backward(self, loss: Measured, scale: float, gathered: Sequence[Tensor]) -> None:
        """Add `scale` times the gradient of the loss's sum to the parameters' `.grad`.

        A loss that counted nothing has no graph. The other workers still wait for gradients of the
        tensors that this pass `gathered` from them.
        """
        if loss.gradients:
            outputs, gradients = zip(*loss.gradients, strict=True)
            torch.autograd.backward(outputs, gradients)
        elif loss.total.requires_grad:
            loss.total.backward(torch.full_like(loss.total, scale))
        elif gathered:
            torch.autograd.backward(gathered, list(map(torch.zeros_like, gathered)))

    def find_forms(
        self, repeated: Callable[[int], Batch], batch_size: int, training: bool
    ) -> dict[str, Form]:
        """Of the loss and the metric functions, from passes over so many copies of one row."""
        loss, metrics = self.program.loss, {} if training else functions_in(self.program.metrics)
        measures = ({} if loss is None else {"loss": loss}) | metrics
        forms = {name: Form() for name, measure in measures.items() if is_torchs(measure)}
        traced = {name: measure for name, measure in measures.items() if name not in forms}
        # Without a graph the passes need less memory, but a model may differentiate in its own.
        for has_graph in (False, True) if training else (False,):
            with suppress(Exception), torch.set_grad_enabled(has_graph), self._uncompiled():
                return forms | self._traced(traced, repeated, batch_size, training)
        # A real pass will raise the error again, unless the repeated row was its cause.
        return {"loss": OF_A_MODEL} | forms | dict.fromkeys(traced, Form(LossNeeds.OUTPUTS))

    def _traced(
        self,
        measures: Mapping[str, Measure],
        repeated: Callable[[int], Batch],
        batch_size: int,
        training: bool,
    ) -> dict[str, Form]:
        def trial(rows: int, replace: Replace) -> Called:
            return self.call(self.forward(batch := repeated(rows), training, replace), batch)

        forms = {"loss": form_of_model(trial)} if self.program.loss is None else {}
        runs: list[list[Run]] = []
        for rows in TRIAL_ROWS if measures else ():
            output = self.forward(batch := repeated(rows), training).value
            runs.append([Run(measure, output, batch) for measure in measures.values()])
            if not (training or self.sample):
                self.sample = Sample((output, batch.target, batch.weight), rows)
        for (name, measure), two, three in zip(measures.items(), *runs, strict=False):
            forms[name] = form_of(measure, two, three, batch_size)
        return forms

    def _uncompiled(self) -> AbstractContextManager[Any]:
        """Other shapes would be compiled again. Before torch 2.6 that cannot be helped."""
        may_compile = self._compiles or "torch._dynamo" in sys.modules
        if may_compile and hasattr(torch.compiler, "set_stance"):
            return torch.compiler.set_stance("force_eager")
        return nullcontext()

    def _on_part(
        self, output: Output, batch: Batch, replace: Replace | None = None
    ) -> Called | None:
        """None if the loss fails on a part of the batch, or takes a path that was not traced."""
        try:
            called = self.call(output, batch, replace)
        except Exception as error:
            is_clear = isinstance(error, SparkOptError) or is_out_of_memory(error)
            if is_clear or self.form.path is None:
                raise
            return None
        return called if self.form.holds_for(called) else None
