"""Synchronous steps of a fully sharded model, in which each worker's shard is all that it holds."""

from dataclasses import replace

from sparkopt.algorithms.base import Footprint, Offload, StateSource
from sparkopt.algorithms.synchronous import Synchronous
from sparkopt.params.state import State


class FullySharded(Synchronous):
    def collect(self, engine: StateSource, offload: Offload) -> State:
        """Of a model from `build`, the shards stay with the workers, as their local state."""
        if self.plan.checksums is None:
            return super().collect(engine, offload)
        return replace(
            engine.model().state(self.plan.layout),
            update=engine.shard_state(0),
            workers=self.plan.workers,
            local=engine.local_state,
            at_workers=engine.visit_local_states,
        )

    def footprint(self, state_bytes: int) -> Footprint:
        layout, is_built = self.plan.layout, self.plan.checksums is not None
        worker = (2 * layout.size * layout.dtype.itemsize + state_bytes) // self.plan.workers
        return Footprint(worker, 0 if is_built else super().footprint(state_bytes).driver)
