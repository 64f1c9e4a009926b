"""One block of BMUF."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparkopt.algorithms.base import Phases, ReplicaPhase, Report, Round, StepFigures, Worker
from sparkopt.algorithms.bmuf.state import FilteredModel, inner_optimizer, state_terms
from sparkopt.comm.collectives import (
    AllReduces,
    Collectives,
    DriverResults,
    GatherObject,
    Keyed,
    ReduceToDriver,
    run_phase,
)
from sparkopt.devices.transfers import to_host
from sparkopt.model.totals import LossSum, Totals
from sparkopt.optim.blocks import BlockFilter
from sparkopt.params.gradients import check_finite, peaks, scale, values_of, write_probes
from sparkopt.params.plan import Plan, Step
from sparkopt.params.shard import Shard
from sparkopt.params.state import ParameterStates
from sparkopt.params.store import ParameterStore

# A block's log has a row for each step: its `StepFigures`, and then for each parameter a number
# that is finite if the gradient was. It is read only after the sum, so that a GPU never waits.
_FIGURES = len(StepFigures._fields)


@dataclass(frozen=True)
class Block(Round[Report]):
    """Local steps, and then the filtered move towards the workers' mean weights."""

    steps: Sequence[Step]
    block_filter: BlockFilter
    averages_state: bool = False
    warm_up: bool = False  # worker 0's weights replace the others', and the momentum starts again
    next_state: ParameterStates | None = None  # replaces the inner optimizer's

    @property
    def description(self) -> str:
        return f"steps {self.steps[0].number} to {self.steps[-1].number}"

    def phases(self, plan: Plan) -> Phases[Report]:
        layout, steps, batches = plan.layout, self.steps, [step.batch for step in self.steps]
        log_shape = len(steps), _FIGURES + len(layout.shapes)

        def on_each_replica(worker: Worker) -> Collectives:
            rank, replica, rows_of = worker.rank, worker.replica, worker.rows_of
            shard, store, rows = inner_optimizer(worker), replica.store, 0
            log = store.weights.new_zeros(log_shape, dtype=layout.exchange_dtype)
            for step, entry in zip(steps, log, strict=True):
                loss = yield from replica.forward_backward(step, rank, rows_of, shard.loss_scale)
                if loss.rows:
                    run_phase(_local_step(shard, store, loss, step, entry))
                    rows += loss.rows
            if self.next_state is not None:
                shard.load_optimizer_state(self.next_state)

            # Each worker sends its term of a mean that is weighted by rows, and then its log.
            share = float(rank == 0) if self.warm_up else rows / sum(b.rows for b in batches)
            lengths = [layout.size, replica.totals_lengths[0], log.numel()]
            weights, totals, entries = (vector := store.buffer(sum(lengths))).split(lengths)
            self.write_weights(worker, out=weights).mul_(share)
            entries.copy_(log.view(-1))
            state = state_terms(shard.state().optimizer, share) if self.averages_state else None
            if side_effects := replica.report(LossSum(), share, steps[-1], out=totals):
                yield GatherObject(side_effects)
            yield from self.send(worker, vector, state)

        def conclude(model: FilteredModel, results: DriverResults) -> Report:
            mean, (rest, state_totals) = self.receive(plan, model, results)
            rest, probe = to_host((rest, mean.sum()))  # the block's one wait for a GPU
            tail, log = rest.tensor_split([len(rest) - math.prod(log_shape)])
            totals, log = Totals(plan, tail), log.view(log_shape)
            figures = [] if totals.is_void else _checked_figures(plan, steps, mean, log, probe)
            self.move(model, mean)
            layout.round(model.weights)
            model.state_totals = state_totals or {}
            return Report(figures, model.end_round(plan, totals, results))

        on_replicas = ReplicaPhase(on_each_replica, batches, reads_local=True, changes_local=True)
        return Phases(on_replicas, (), conclude)

    # How the weights travel. `CompressedBlock` overrides all four methods.

    def write_weights(self, worker: Worker, out: Tensor) -> Tensor:
        return out.copy_(worker.replica.store.weights)

    def send(self, worker: Worker, vector: Tensor, state: Keyed | None) -> Collectives:
        yield ReduceToDriver(vector, state)

    def receive(
        self, plan: Plan, model: FilteredModel, results: DriverResults
    ) -> tuple[Tensor, ReduceToDriver]:
        """The flat vector for `move`, and the sum of all else."""
        total, state = results.reduce_to_driver()
        mean, rest = total.tensor_split([plan.layout.size])
        return mean, ReduceToDriver(rest, state)

    def move(self, model: FilteredModel, received: Tensor) -> None:
        if self.warm_up:
            model.weights.copy_(received)
            model.velocity.zero_()
        else:
            start = model.weights.to(received.dtype)  # a copy only of weights in half precision
            self.block_filter.apply(start, received, model.velocity)
            model.weights.copy_(start)


def _local_step(
    shard: Shard, store: ParameterStore, loss: LossSum, step: Step, entry: Tensor
) -> AllReduces[None]:
    """Update this worker's weights from its own mean loss, and fill in the log's `entry`."""
    entry[0].fill_(loss.total)  # assigning a number would make the host wait
    entry[1].fill_(loss.count)
    if not isinstance(loss.count, Tensor) and loss.count == 0:
        store.zero_grad()  # as in a synchronous step, no parameter then moves
    elif isinstance(loss.count, Tensor) or loss.count != loss.rows:  # by which the passes divided
        correction = torch.where(entry[1] > 0, loss.rows / entry[1], 0)
        scale([p.grad for p in store.parameters.values() if p.grad is not None], correction)
    gradients, overflowed = store.gradients(), False
    values = values_of(gradients)
    if shard.plan.scales_loss:  # where overflow is routine, and the host must know of it
        overflowed = bool((yield from shard.overflows(values.values())))
    elif values:
        write_probes(values, store.parameters, out=entry[_FIGURES:])
    yield from shard.update(gradients, step, overflowed)
    if shard.grad_norm is not None:
        entry[2] = shard.grad_norm * (loss.rows / step.batch.rows)


def _checked_figures(
    plan: Plan, steps: Sequence[Step], weights: Tensor, log: Tensor, sum_of_weights: Tensor
) -> list[StepFigures]:
    """Raises for the first step at which a loss or a gradient was not finite."""
    layout = plan.layout
    if not log[:, 0].add(log[:, _FIGURES:].sum(1)).isfinite().all():
        for step, entry in zip(steps, log.tolist(), strict=True):
            check_finite(
                step.number, entry[0], dict(zip(layout.shapes, entry[_FIGURES:], strict=True))
            )
    if not math.isfinite(sum_of_weights):
        check_finite(steps[-1].number, 0.0, peaks(layout.views(weights)))
    return [
        StepFigures(loss, count, math.nan if plan.clip_norm is None else norm)
        for loss, count, norm in log[:, :_FIGURES].tolist()
    ]
