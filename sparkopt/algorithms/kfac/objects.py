"""The user's objects on the driver, when K-FAC preconditions the optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from sparkopt.algorithms.base import Algorithm, Report, Round
from sparkopt.algorithms.ema import Ema
from sparkopt.algorithms.kfac.steps import Preconditioned, PreconditionedStep
from sparkopt.algorithms.objects import UserObjects
from sparkopt.comm.collectives import Cut
from sparkopt.model.program import Program
from sparkopt.optim import KFAC
from sparkopt.optim.kfac import assign_factors
from sparkopt.params.optimizer_spec import group_options, set_group_options
from sparkopt.params.plan import Plan, Step
from sparkopt.params.state import RecorderState, State, on_device


class KFACObjects(UserObjects):
    """K-FAC's options and step count stay on the driver, and its curvature goes to the shards."""

    def __init__(self, program: Program, optimizer: Optimizer, ema: Ema | None, kfac: KFAC) -> None:
        super().__init__(program, optimizer, ema)
        self.kfac = self.wrapper = kfac
        self.may_trim = False  # since its factors are means over all positions, padding included
        self._layers = tuple(layer for layer in kfac.layers if layer.weight in self.layout.shapes)

    def is_sharded(self, asked: bool | None) -> bool:
        return asked is not False

    def cuts(self, workers: int, sharded: bool, in_buckets: bool) -> tuple[Cut, ...]:
        return (self.layout.layer_cut(workers) if sharded else self.layout.uncut(workers),)

    def algorithm(self, plan: Plan) -> Algorithm:
        options = self.kfac.options()
        owners = assign_factors(self._layers, plan.workers, options.distribute_layer_factors)
        return Preconditioned(plan, self._layers, owners, options.sparse)

    def rounds(self, plan: Plan, steps: Sequence[Step]) -> Sequence[Round[Report]]:
        rounds = []
        for step in steps:
            self.kfac.param_groups[0]["lr"] = step.options[0]["lr"]
            rounds.append(PreconditionedStep(step, self.kfac.options(step.batch.epoch)))
            self.kfac.steps += 1
        return rounds

    @property
    def name(self) -> str:
        return f"{super().name} + {type(self.kfac).__name__}"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"K-FAC method": self.kfac.options().method}

    def wrapper_options(self) -> dict[str, Any]:
        return {f"kfac_{key}": value for key, value in group_options(self.kfac)[0].items()}

    def state_bytes(self) -> int:
        factors = sum(size**2 for layer in self._layers for size in layer.factor_sizes.values())
        return super().state_bytes() + 2 * factors * self.layout.exchange_dtype.itemsize

    def state(self) -> State:
        state, curvature = super().state(), self.kfac.curvature
        assert state.update is not None
        state.update.factors = curvature.factors
        state.update.decompositions = curvature.decompositions
        recorded = RecorderState(self.kfac.recorder.residuals)
        return replace(state, local=lambda rank: None if rank else recorded)

    def adopt(self, state: State) -> None:
        """The recorder takes worker 0's residuals."""
        super().adopt(state)
        assert state.update is not None
        device, first = next(iter(self._parameters.values())).device, state.local(0)
        self.kfac.curvature.factors = on_device(device, state.update.factors)
        self.kfac.curvature.decompositions = on_device(device, state.update.decompositions)
        residuals = first.residuals if isinstance(first, RecorderState) else {}
        self.kfac.recorder.residuals = on_device(device, residuals)

    def counters(self) -> dict[str, Any]:
        counters = {"steps": self.kfac.steps, "options": group_options(self.kfac)}
        return super().counters() | {"kfac": counters}

    def load_counters(self, counters: Mapping[str, Any]) -> None:
        super().load_counters(counters)
        self.kfac.steps = counters["kfac"]["steps"]
        set_group_options(self.kfac, counters["kfac"]["options"])
