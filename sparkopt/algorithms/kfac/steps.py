"""A step of K-FAC, and where its curvature is kept.

On a step that refreshes the curvature, each factor is summed at the one worker that owns it. That
worker decomposes it, and sends the result to the shard that holds the factor's layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from sparkopt.algorithms.base import (
    Offload,
    Phases,
    Placement,
    ReplicaPhase,
    Report,
    ShardPhase,
    StateSource,
    Worker,
)
from sparkopt.algorithms.synchronous import Synchronous, SynchronousStep, synchronous_step
from sparkopt.comm.collectives import AllReduces, Collectives, Keyed, ReduceByKey, ShardResults
from sparkopt.model.replica import Replica
from sparkopt.model.totals import Totals
from sparkopt.optim.kfac import Curvature, FactorKey, Layer, Options, Recorder, kl_scale
from sparkopt.params.gradients import Gradients, scale
from sparkopt.params.plan import Plan, Segments
from sparkopt.params.shard import Shard
from sparkopt.params.state import RecorderState, State, UpdateState, on_device

_COUNT = ("", "count")  # the loss's count travels with the factors, to every worker


@dataclass(frozen=True)
class FactorRoutes:
    """Where the factors of the preconditioned layers are summed, and where they are used."""

    workers: int
    owners: dict[FactorKey, int]
    holders: dict[str, list[int]]  # for each layer, the ranks whose shards hold its weight

    def of_factor(self, key: tuple[str, ...]) -> Sequence[int]:
        return range(self.workers) if key == _COUNT else [self.owners[key[0], key[1]]]

    def of_decomposition(self, key: FactorKey) -> Sequence[int]:
        return self.holders[key[0]]


@dataclass(frozen=True)
class Preconditioned(Synchronous):
    """Shards end between modules, and each also keeps the curvature that it owns or uses."""

    layers: tuple[Layer, ...]
    owners: dict[FactorKey, int]
    keeps_residuals: bool  # of sparse factors

    @cached_property
    def routes(self) -> FactorRoutes:
        plan = self.plan
        held = [{part.name for part in plan.parts(rank)} for rank in range(plan.workers)]
        holders = {
            layer.name: [rank for rank, names in enumerate(held) if layer.weight in names]
            for layer in self.layers
        }
        return FactorRoutes(plan.workers, self.owners, holders)

    def place(self, state: State) -> Placement:
        def residuals(rank: int) -> RecorderState:
            # They belong to the workers that made them, so another number of workers drops them.
            saved = state.local(rank) if state.workers in (0, self.plan.workers) else None
            return saved if isinstance(saved, RecorderState) else RecorderState()

        return super().place(state)._replace(local=residuals if self.keeps_residuals else None)

    def collect(self, engine: StateSource, offload: Offload) -> State:
        state = super().collect(engine, offload)
        if self.keeps_residuals:
            state.workers, state.local = self.plan.workers, engine.local_state
            state.at_workers = engine.visit_local_states
        return state

    def open_local(self, rank: int, replica: Replica, state: RecorderState | None) -> "_Recording":
        return _Recording(self, state or RecorderState())

    def open_shard(self, rank: int, segments: Segments, state: UpdateState) -> Shard:
        return _CurvatureShard(self, rank, segments, state)

    def _cut(self, update: UpdateState, rank: int) -> UpdateState:
        used = (key for key in self.owners if rank in self.routes.of_decomposition(key))
        return replace(
            super()._cut(update, rank),
            factors={k: f for k, f in update.factors.items() if self.owners.get(k) == rank},
            decompositions={
                k: update.decompositions[k] for k in used if k in update.decompositions
            },
        )

    def _distinct_shards(self) -> range:
        return range(self.plan.workers)  # they own different factors


@dataclass
class _Recording:
    """What a replica needs to record factors."""

    algorithm: Preconditioned
    saved: RecorderState

    def state(self) -> RecorderState:
        return self.saved


class _CurvatureShard(Shard):
    def __init__(
        self, algorithm: Preconditioned, rank: int, segments: Segments, state: UpdateState
    ) -> None:
        super().__init__(algorithm.plan, rank, segments, state)
        self.routes = algorithm.routes
        self.curvature = Curvature(algorithm.layers)
        self.curvature.factors = on_device(self.device, state.factors)
        self.curvature.decompositions = on_device(self.device, state.decompositions)

    def state(self) -> UpdateState:
        factors, decompositions = self.curvature.factors, self.curvature.decompositions
        return replace(super().state(), factors=factors, decompositions=decompositions)


@dataclass(frozen=True)
class PreconditionedStep(SynchronousStep):
    """A synchronous step, with K-FAC's options as they stand at it."""

    options: Options

    def phases(self, plan: Plan) -> Phases[Report]:
        phases, options = synchronous_step(plan, self.step, self._precondition), self.options
        if not (options.updates_factors or options.decomposes):
            return phases
        compute, (update,), conclude = phases
        assert compute is not None

        def update_from_fresh(shard: _CurvatureShard, results: ShardResults) -> Collectives:
            shard.curvature.decompositions |= results.reduce_by_key("decompositions")
            yield from update.run(shard, results)

        record = partial(self._record, compute)
        return Phases(
            compute._replace(run=record, reads_local=options.sparse, changes_local=options.sparse),
            [ShardPhase(self._refresh), update._replace(run=update_from_fresh)],
            conclude,
        )

    def _record(self, compute: ReplicaPhase, worker: Worker) -> Collectives:
        """Compute the gradient, and send this worker's terms of the batch's factors with it."""
        options, replica = self.options, worker.replica
        algorithm, saved = worker.local.algorithm, worker.local.saved
        recorder = Recorder(replica.model, algorithm.layers)
        recorder.enabled = options.updates_factors
        recorder.residuals = saved.residuals = on_device(replica.device, saved.residuals)
        replica.forward_hooks.append(set_scale := partial(setattr, recorder, "gradient_scale"))
        try:
            yield from compute.run(worker)
        finally:
            replica.forward_hooks.remove(set_scale)
            recorder.remove()
        terms: Keyed = recorder.drain(options)
        route = algorithm.routes.of_factor
        if options.skips("CommunicateFactor"):
            terms = {key: term for key, term in terms.items() if worker.rank in route(key)}
        count = Totals.count_in(replica.store).clone()
        yield ReduceByKey("factors", terms | {_COUNT: count}, route)

    def _refresh(self, shard: _CurvatureShard, results: ShardResults) -> Collectives:
        """Update the factors that this worker owns, and send any fresh decompositions of them."""
        options, curvature = self.options, shard.curvature
        totals = results.reduce_by_key("factors")
        # The workers took δ of a mean over rows, which the loss's own count now replaces.
        count = float(totals.pop(_COUNT))
        if options.updates_factors and count > 0:
            curvature.fold(totals, options, (self.step.batch.rows / count) ** 2)
        owned = [key for key, owner in shard.routes.owners.items() if owner == shard.rank]
        fresh = curvature.decompose(owned, options) if options.decomposes else {}
        if options.skips("CommunicateInverse"):
            curvature.decompositions |= fresh
            fresh = {}
        yield ReduceByKey("decompositions", fresh, shard.routes.of_decomposition)

    def _precondition(self, shard: _CurvatureShard, gradients: Gradients) -> AllReduces[None]:
        products = shard.curvature.precondition(shard.parameters, gradients, self.options)
        groups = zip(shard.plan.optimizer.groups, self.step.options, strict=True)
        rates = {name: options["lr"] for names, options in groups for name in names}
        layers = [layer for layer in shard.curvature.layers if layer.name in products]
        total = yield from shard.total([products[x.name] * rates[x.weight] ** 2 for x in layers])
        names = [name for layer in layers for name in (layer.weight, layer.bias)]
        solved = [gradients[name] for name in names if name is not None and name in gradients]
        scale(solved, kl_scale(total, self.options))
