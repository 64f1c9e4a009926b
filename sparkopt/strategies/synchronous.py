"""Synchronous steps: the gradient is summed at the shards, which update and share the weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparkopt.strategies.exchanges import Collect, Exchanges, Inbox, Outcome, Share, SumAtOwners
from sparkopt.strategies.strategy import (
    Footprint,
    Holder,
    Placement,
    ReplicaPhase,
    Report,
    Round,
    ShardPhase,
    Strategy,
    Worker,
)
from sparkopt.worker.finite import check_finite, peaks
from sparkopt.worker.model import GlobalModel
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.shard import Gradients, Reducing, Shard
from sparkopt.worker.state import State, UpdateState, cut_state, join_states
from sparkopt.worker.summary import Summary


class Synchronous(Strategy):
    """Each worker owns a shard of the weights and of the optimizer's state."""

    def place(self, state: State) -> Placement:
        update = state.update
        assert update is not None
        model = GlobalModel.of(state.tensors, self.plan.layout)
        if self.plan.scales_loss:
            model.loss_scale = update.loss_scale.value
        return Placement(model, shard=lambda rank: self._cut(update, rank))

    def collect(self, holder: Holder) -> State:
        update = join_states(map(holder.shard_state, self._distinct_shards()), self.plan)
        return State(holder.model().tensors(self.plan.layout), update)

    def evaluation_weights(self) -> Round[Tensor]:
        return _ShareEvaluationWeights()

    def footprint(self, state_bytes: int) -> Footprint:
        layout = self.plan.layout
        share = max(shard.stop - shard.start for shard in self.plan.cut) / layout.size
        kept = (layout.exchange_bytes + state_bytes) * share
        return Footprint(kept, fetched=state_bytes * share, shared=layout.exchange_bytes)

    def _cut(self, update: UpdateState, rank: int) -> UpdateState:
        return cut_state(update, self.plan, rank)

    def _distinct_shards(self) -> range:
        return range(self.plan.workers if self.plan.sharded else 1)


class _Note(NamedTuple):
    summary: Summary
    loss_scale: float


@dataclass(frozen=True)
class SynchronousStep(Round[Report]):
    """One update from one global batch. A worker with no rows in it sends zeros."""

    step: Step

    @property
    def description(self) -> str:
        return f"step {self.step.number}"

    def phases(self, plan: Plan) -> Sequence[ReplicaPhase | ShardPhase]:
        return (
            ReplicaPhase(self.compute, [self.step.batch]),
            ShardPhase(self.update, Shard.reductions(plan)),
        )

    def compute(
        self, worker: Worker, before_pass: Callable[[float], None] | None = None
    ) -> Exchanges:
        """Send this worker's term of the global batch's gradient."""
        step, replica = self.step, worker.replica
        rows = worker.rows_of(step.batch)
        loss, count = replica.backward(
            rows,
            step,
            worker.rank,
            worker.model.loss_scale,
            synchronous=True,
            before_pass=before_pass,
        )
        share = 0 if rows is None else len(rows) / step.batch.rows
        vector, remark = replica.gradient_message(loss, count, share, step)
        if remark:
            yield Collect(remark)
        yield SumAtOwners(vector)

    def update(
        self,
        shard: Shard,
        inbox: Inbox,
        precondition: Callable[[Gradients], Reducing[None]] | None = None,
    ) -> Exchanges:
        """Step the shard from its slice of the summed gradient."""
        step, plan = self.step, shard.plan
        gradient, tail = inbox.sum_at_owner()
        summary = Summary(tail, len(plan.layout.shapes))
        if summary.count not in (0, step.batch.rows):
            gradient *= step.batch.rows / summary.count  # the workers divided by the rows
        views = shard.views(gradient)
        used = (part for part in shard.parts if summary.used[part.position] and summary.count)
        gradients = {part.name: views[part.name] for part in used}
        suspect = not plan.scales_loss and not math.isfinite(gradient.sum())
        if suspect or not math.isfinite(summary.loss):
            check_finite(step.number, summary.loss, peaks(gradients))
        yield from shard.update(gradients, step, precondition)
        yield Share(shard.weights, _Note(summary, shard.loss_scale))

    def conclude(self, plan: Plan, model: GlobalModel, outcome: Outcome) -> Report:
        summary, model.loss_scale = outcome.gather(into=model.weights)
        return Report.absorbing(summary, model, outcome)


class _ShareEvaluationWeights(Round[Tensor]):
    description = "gather the weights to evaluate"

    def phases(self, plan: Plan) -> Sequence[ShardPhase]:
        return [ShardPhase(self.share, changes_shard=False)]

    def share(self, shard: Shard, inbox: Inbox) -> Exchanges:
        yield Share(shard.evaluation_weights())

    def conclude(self, plan: Plan, model: GlobalModel, outcome: Outcome) -> Tensor:
        weights = torch.empty_like(model.weights)
        outcome.gather(into=weights)
        return weights
