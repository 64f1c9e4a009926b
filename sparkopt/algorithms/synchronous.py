"""Synchronous steps: the gradient is summed at the shards, which update and share the weights."""

import math
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from sparkopt.algorithms.base import (
    Algorithm,
    Footprint,
    Offload,
    Phases,
    Placement,
    ReplicaPhase,
    Report,
    Round,
    ShardPhase,
    StateSource,
    StepFigures,
    Worker,
)
from sparkopt.comm.collectives import (
    AllReduces,
    Collectives,
    DriverResults,
    GatherObject,
    ShardResults,
)
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.totals import Totals
from sparkopt.params.gradients import Gradients, check_finite, peaks, scale
from sparkopt.params.plan import Plan, Step
from sparkopt.params.shard import Precondition, Shard
from sparkopt.params.state import State, UpdateState, cut_state, join_states


def synchronous_step(
    plan: Plan, step: Step, precondition: Precondition | None = None
) -> Phases[Report]:
    """One update from one global batch, on any engine."""

    def on_each_replica(worker: Worker) -> Collectives:
        rank, replica, model, _, rows_of, gathered = worker
        # A loss over the whole batch all-gathers what it needs of the other workers' rows in here.
        loss = yield from replica.forward_backward(step, rank, rows_of, model.loss_scale, gathered)
        share = loss.rows / step.batch.rows  # this worker's weight in the mean of the buffers
        if side_effects := replica.report(loss, share, step, out=replica.store.tail):
            yield GatherObject(side_effects)
        yield from replica.store.reduce_scatter()

    def on_each_shard(shard: Shard, results: ShardResults) -> Collectives:
        gradients, totals, overflowed = yield from _mean_gradients(shard, results, step)
        # Clipping and layer-wise optimizers, such as LARS, all-reduce their norms in here.
        yield from shard.update(gradients, step, overflowed, precondition)
        # Whole weights at an epoch's end undo what a pass may have written to only some replicas.
        yield shard.all_gather((totals, shard.loss_scale, shard.grad_norm), whole=step.ends_epoch)

    def conclude(model: GlobalModel, results: DriverResults) -> Report:
        totals, model.loss_scale, norm = results.all_gather(into=model.weights)
        figures = StepFigures(totals.loss, totals.count, math.nan if norm is None else norm)
        return Report([figures], model.end_round(plan, totals, results), totals.unread)

    reductions = plan.shard_reductions + (precondition is not None)
    return Phases(
        ReplicaPhase(on_each_replica, [step.batch], gathers=plan.gathers_for_loss),
        [ShardPhase(on_each_shard, reductions)],
        conclude,
    )


def _mean_gradients(
    shard: Shard, results: ShardResults, step: Step
) -> AllReduces[tuple[Gradients, Totals, bool]]:
    """A shard's gradients of the batch's mean loss, the totals, and whether fp16 overflowed."""
    plan, rows = shard.plan, step.batch.rows
    gradients, vectors, sums = shard.receive(results)
    totals = Totals(plan, sums.tail, sums.on_host)
    overflowed = plan.scales_loss and bool((yield from shard.overflows(vectors)))
    if totals.count not in (0, rows):
        scale(vectors, rows / totals.count)  # the replicas divided by the rows
    # As in a plain loop, a parameter that no pass used has no gradient, and takes no step.
    used = compress(plan.layout.shapes, totals.used) if totals.count and not totals.is_void else ()
    gradients = {name: gradients[name] for name in used if name in gradients}
    if totals.unread is None and not totals.is_void:  # or else `read` will look
        probes = () if plan.scales_loss else (vector.sum() for vector in vectors)
        if not all(map(math.isfinite, (totals.loss, *probes))):
            check_finite(step.number, totals.loss, peaks(gradients))
    return gradients, totals, overflowed and bool(totals.count)


@dataclass(frozen=True)
class SynchronousStep(Round[Report]):
    step: Step

    @property
    def description(self) -> str:
        return f"step {self.step.number}"

    def phases(self, plan: Plan) -> Phases[Report]:
        return synchronous_step(plan, self.step)

    def read(self, result: Report, plan: Plan) -> Report:
        if result.unread is None:
            return result
        (figures,), (loss, *probes) = result.steps, result.unread.tolist()
        by_name = zip(plan.layout.shapes, probes, strict=True) if figures.counted else ()
        check_finite(self.step.number, loss, dict(by_name))
        return Report([figures._replace(loss=loss)], result.side_effects)


class Synchronous(Algorithm):
    """Each worker owns a shard of the weights and of the optimizer's state."""

    def place(self, state: State) -> Placement:
        update = state.update
        assert update is not None
        model = GlobalModel.of(state, self.plan.layout)
        if self.plan.scales_loss:
            model.loss_scale = update.loss_scale.value
        return Placement(model, shard=lambda rank: self._cut(update, rank), stored=state.stored)

    def collect(self, engine: StateSource, offload: Offload) -> State:
        state = offload(engine.model().state(self.plan.layout))
        state.update = join_states(map(engine.shard_state, self._distinct_shards()), self.plan)
        return state

    def evaluation_weights(self) -> Round[Tensor]:
        return _EvaluationWeights()

    def footprint(self, state_bytes: int) -> Footprint:
        layout, shards = self.plan.layout, len(self._distinct_shards())
        weights, gradient = (n * layout.dtype.itemsize for n in (layout.size, layout.dense_size))
        return Footprint(
            weights + gradient + state_bytes // shards, weights + max(2 * weights, state_bytes)
        )

    def _cut(self, update: UpdateState, rank: int) -> UpdateState:
        return cut_state(update, self.plan, rank)

    def _distinct_shards(self) -> range:
        return range(self.plan.workers if self.plan.sharded else 1)


class _EvaluationWeights(Round[Tensor]):
    description = "gather the weights to evaluate"

    def phases(self, plan: Plan) -> Phases[Tensor]:
        def on_each_shard(shard: Shard, _: ShardResults) -> Collectives:
            yield shard.all_gather_evaluation_weights()

        def conclude(model: GlobalModel, results: DriverResults) -> Tensor:
            results.all_gather(into=(weights := torch.empty_like(model.weights)))
            return weights

        return Phases(None, [ShardPhase(on_each_shard, changes_shard=False)], conclude)
