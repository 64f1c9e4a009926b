"""The user's objects on the driver, when BMUF wraps the optimizer."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from sparkopt.algorithms.base import Algorithm, Report, Round
from sparkopt.algorithms.bmuf.blocks import Block
from sparkopt.algorithms.bmuf.compressed import CompressedBlock, CompressedLocalSteps
from sparkopt.algorithms.bmuf.state import LocalSteps
from sparkopt.algorithms.ema import Ema
from sparkopt.algorithms.objects import UserObjects
from sparkopt.model.program import Program
from sparkopt.optim import BMUF
from sparkopt.optim.blocks import BlockClock
from sparkopt.params.plan import Plan, Step
from sparkopt.params.state import State, UpdateState

logger = logging.getLogger("sparkopt")

_FILTER_OPTIONS = ("block_momentum", "block_lr", "variant", "average_state")
_CLOCK_OPTIONS = ("sync_iter", "warmup_iterations")


class BMUFObjects(UserObjects):
    """BMUF's clock runs on the driver, and each worker steps a copy of the inner optimizer."""

    with_fewer_rounds = "a larger sync_iter"
    synchronous = False

    def __init__(self, program: Program, bmuf: BMUF, ema: Ema | None) -> None:
        super().__init__(program, bmuf.optimizer, ema)
        self.bmuf = self.wrapper = bmuf

    def is_sharded(self, asked: bool | None) -> bool:
        return False

    def algorithm(self, plan: Plan) -> Algorithm:
        return LocalSteps(plan) if plan.codec is None else CompressedLocalSteps(plan)

    def steps_to_sync(self) -> int:
        return self.bmuf.clock.steps_to_sync()

    def rounds(self, plan: Plan, steps: Sequence[Step]) -> Sequence[Round[Report]]:
        bmuf, clock = self.bmuf, self.bmuf.clock
        clock.advance(len(steps))
        restarts = clock.ends_warmup and not bmuf.average_state
        next_state = self._by_name(bmuf.initial_state) if restarts else None
        block_filter = bmuf.end_block(plan.workers)
        kind = Block if plan.codec is None or clock.warming_up else CompressedBlock
        return [kind(steps, block_filter, bmuf.average_state, clock.warming_up, next_state)]

    def begin_fit(self) -> None:
        super().begin_fit()
        self.bmuf.rebase()

    def close_block(self) -> None:
        self.bmuf.clock.restart()

    @property
    def name(self) -> str:
        return f"{type(self.bmuf).__name__} + {super().name}"

    def wrapper_options(self) -> dict[str, Any]:
        clock = {name: getattr(self.bmuf.clock, name) for name in _CLOCK_OPTIONS}
        return self._filter_options() | clock

    def state(self) -> State:
        plain, moved = super().state(), self._by_name(self.bmuf.velocity)
        still = (name for name in self.layout.shapes if name not in moved)
        velocity = moved | {name: torch.zeros_like(plain.tensors[name]) for name in still}
        inner = plain.update
        return replace(plain, update=None, velocity=velocity, local=lambda rank: inner)

    def adopt(self, state: State) -> None:
        """The inner optimizer takes worker 0's state."""
        first = state.local(0)
        assert isinstance(first, UpdateState)
        super().adopt(replace(state, update=first))
        moved = ((self._parameters[name], value) for name, value in state.velocity.items())
        wide = self.layout.exchange_dtype
        self.bmuf.velocity = {p: value.to(p.device, wide, copy=True) for p, value in moved}
        self.bmuf.rebase()

    def counters(self) -> dict[str, Any]:
        return super().counters() | {
            "clock": asdict(self.bmuf.clock),
            "filter": self._filter_options(),
        }

    def load_counters(self, counters: Mapping[str, Any]) -> None:
        super().load_counters(counters)
        given, self.bmuf.clock = self.bmuf.clock, BlockClock(**counters["clock"])
        if "filter" in counters:
            vars(self.bmuf).update(counters["filter"])
            return
        # Format 1 has no filter, so the only set of options known to belong together is ours.
        if self.bmuf.block_momentum == "auto":
            self.bmuf.block_momentum = None  # the default when that format was written
        if given.sync_iter != self.bmuf.clock.sync_iter:
            logger.warning(
                "The checkpoint was trained with sync_iter=%d, and goes on with the BMUF given.",
                self.bmuf.clock.sync_iter,
            )
            self.bmuf.clock.sync_iter = given.sync_iter
            self.bmuf.clock.restart()

    def _filter_options(self) -> dict[str, Any]:
        return {name: getattr(self.bmuf, name) for name in _FILTER_OPTIONS}
