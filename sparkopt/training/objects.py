"""The user's model and optimizer: read into a `State` for the workers, and written back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparkopt.optim import LARS, NTASGD, NovoGrad
from sparkopt.strategies.strategy import Report, Round, Strategy
from sparkopt.strategies.synchronous import Synchronous, SynchronousStep
from sparkopt.training.optimizer_probe import Findings, probe_optimizer
from sparkopt.worker.layout import Cut, Layout
from sparkopt.worker.modes import modes_kept
from sparkopt.worker.named_state import NamedState, detached, is_plain
from sparkopt.worker.optimizer_spec import (
    GroupOptions,
    OptimizerSpec,
    group_options,
    set_group_options,
)
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.program import Program
from sparkopt.worker.state import State, UpdateState, on_device

# Below this, one all-reduce and a redundant update beat the extra rounds that shards need.
_SHARDING_PAYS_FROM = 1_000_000


class UserObjects:
    """A model and a plain optimizer, which train synchronously.

    `training.wrappers` has the subclasses for BMUF and K-FAC, which train by other strategies.
    """

    faster_on_rdd = "BMUF"  # what to advise when scheduling takes most of a step

    def __init__(self, program: Program, optimizer: Optimizer) -> None:
        self.model, self.optimizer, self.named = program.model, optimizer, NamedState(program.roots)
        self.optimizers = [optimizer]  # with its wrapper, if it has one
        self.averager = optimizer if isinstance(optimizer, NTASGD) else None
        # Schedule-free optimizers switch the weights between those to train and to evaluate.
        self._has_modes = all(callable(getattr(optimizer, m, None)) for m in ("train", "eval"))
        self._parameters = self.named.parameters
        self._names: dict[Tensor, str] = {p: name for name, p in self._parameters.items()}
        optimized = {p for group in optimizer.param_groups for p in group["params"]}
        if not optimized <= self._names.keys():
            raise ValueError(
                "the optimizer holds parameters that are not the model's; to train those of a loss "
                "or a transform, make it an nn.Module that owns them"
            )
        trained = {n: p for n, p in self._parameters.items() if p in optimized and p.requires_grad}
        self.layout = _layout(trained)
        self._spec = OptimizerSpec.of(optimizer, self._names)
        self.own_options: GroupOptions = []  # what the optimizer has written into its groups
        self._overwritten: dict[str, Any] = {}  # the first values of untrained state that moved

    @cached_property
    def findings(self) -> Findings:
        if type(self.optimizer).__module__.startswith(("torch.optim.", "sparkopt.optim.")):
            return Findings()
        return probe_optimizer(self._spec, self.layout, group_options(self.optimizer))

    @property
    def spec(self) -> OptimizerSpec:
        return replace(self._spec, needs_shapes=self.findings.cutting_inside_parameters)

    @contextmanager
    def in_training_modes(self) -> Iterator[None]:
        """The modes that workers train in, and that a layer which merges weights is read in."""
        with modes_kept(self.model):
            if not self.model.training:
                self.model.train()
            yield

    # How to train.

    def cut(self, workers: int, sharded: bool | None) -> Cut:
        """What each worker updates. If `sharded` is None, shards are used where they pay."""
        layout = self.layout
        if not (layout.size >= _SHARDING_PAYS_FROM if sharded is None else sharded):
            return layout.uncut(workers)
        return layout.even_cut(workers) if self.spec.sliceable else layout.layer_cut(workers)

    def strategy(self, plan: Plan) -> Strategy:
        return Synchronous(plan)

    def steps_to_sync(self) -> int | None:
        """How many steps the next round must have, if it has more than one."""
        return None

    def rounds(self, plan: Plan, steps: Sequence[Step]) -> Sequence[Round[Report]]:
        """The rounds that take these steps, which are counted as taken from here on."""
        return [SynchronousStep(step) for step in steps]

    def begin_fit(self) -> None:
        """Go back to the weights to train, where an earlier fit left those to evaluate."""
        if self.averager is not None:
            self.averager.revert()
        elif self._has_modes:
            self.optimizer.train()  # type: ignore[attr-defined]

    def end_fit(self) -> None:
        """Leave the weights to evaluate in the model."""
        if self.averager is not None:
            self.averager.average()
        elif self._has_modes:
            self.optimizer.eval()  # type: ignore[attr-defined]

    def end_epoch(self) -> None:
        """The epoch's last round has been run."""

    @property
    def evaluates_other_weights(self) -> bool:
        """Whether the optimizer wants other weights evaluated than those that it trains."""
        return self._has_modes or (self.averager is not None and self.averager.triggered)

    # What the run is.

    @property
    def algorithm(self) -> str:
        return type(self.optimizer).__name__

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this run."""
        trained = {name: self._parameters[name] for name in self.layout.shapes}
        tensors = trained | self.frozen() | self.named.persistent_buffers()
        return {
            "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
            "trained parameters": list(self.layout.shapes),
            "optimizer": self.algorithm,
            "parameter groups": self._spec.groups,
            "K-FAC method": None,
        }

    def hyperparameters(self) -> dict[str, Any]:
        """For the record of a run: the first group's options, and those of any wrapper."""
        return (
            group_options(self.optimizer)[0]
            | {"optimizer": self.algorithm}
            | self.wrapper_options()
        )

    def wrapper_options(self) -> dict[str, Any]:
        """Those of BMUF or K-FAC, which a checkpoint's replace."""
        return {}

    def state_bytes(self) -> int:
        """An estimate of the optimizer's state, before it exists."""
        group = self.optimizer.param_groups[0]
        copies = 2 + bool(group.get("amsgrad"))
        if isinstance(self.optimizer, torch.optim.SGD):
            copies = bool(group["momentum"]) + (self.averager is not None)
        elif isinstance(self.optimizer, LARS | NovoGrad):
            copies = 1
        return copies * self.layout.exchange_bytes

    # The state that goes to the workers and comes back.

    def frozen(self) -> dict[str, Tensor]:
        """The model's parameters that are not trained."""
        return {n: p for n, p in self.model.named_parameters() if n not in self.layout.shapes}

    def state(self) -> State:
        """A copy of the model's state. The optimizer's is shared, if it is on the CPU."""
        with self.in_training_modes():
            extra = {n: value for n, value in self.named.extra_states().items() if is_plain(value)}
            trained = {name: self._parameters[name] for name in self.layout.shapes}
            tensors = detached(trained | self.named.persistent_buffers() | extra)
        update = UpdateState(group_options(self.optimizer), self._by_name(self.optimizer.state))
        return State(tensors, update)

    def adopt(self, state: State) -> None:
        """Write the workers' state into the objects."""
        update = state.update
        assert update is not None
        self.load_tensors(state.tensors)
        for name in self.layout.shapes:
            self.optimizer.state.pop(self._parameters[name], None)
        for group, names in zip(self.optimizer.param_groups, self._spec.groups, strict=True):
            for name in filter(update.optimizer.__contains__, names):
                parameter, entries = self._parameters[name], update.optimizer[name]
                self.optimizer.state[parameter] = on_device(parameter.device, entries, group)
        self.own_options = update.own_options
        if update.own_options:
            set_group_options(self.optimizer, update.own_options)

    def load_tensors(self, tensors: Mapping[str, Any]) -> None:
        """Untrained state that `tensors` lacks had not moved yet, and gets its first value back."""
        with self.in_training_modes():
            for name in tensors.keys() - self.layout.shapes.keys() - self._overwritten.keys():
                self._overwritten[name] = detached(self.named.get(name))
            for name, value in (self._overwritten | dict(tensors)).items():
                self.named.set(name, value)

    # The state that stays on the driver. Its keys are part of the checkpoints' format.

    def counters(self) -> dict[str, Any]:
        """A copy of all that changes on the driver during training."""
        counters: dict[str, Any] = {"options": group_options(self.optimizer)}
        if self.averager is not None:
            counters["log"] = list(self.averager.log)
        return counters

    def load_counters(self, counters: Mapping[str, Any]) -> None:
        set_group_options(self.optimizer, counters["options"])
        if self.averager is not None:
            self.averager.log = list(counters["log"])

    def _by_name(self, entries: Mapping[Tensor, Any]) -> dict[str, Any]:
        named = {self._names[parameter]: entry for parameter, entry in entries.items()}
        return {name: entry for name, entry in named.items() if name in self.layout.shapes}


def _layout(trained: Mapping[str, Tensor]) -> Layout:
    if any(isinstance(p, nn.parameter.UninitializedParameter) for p in trained.values()):
        raise ValueError("the model has lazy modules: call it on one batch first")
    dtypes = {parameter.dtype for parameter in trained.values()}
    if not dtypes:
        raise ValueError("the optimizer holds no parameter that requires a gradient")
    dtype = dtypes.pop()
    if dtypes or not dtype.is_floating_point:
        raise ValueError(
            "the trained parameters must share one real dtype; for mixed precision keep them in "
            "float32 and pass `precision`"
        )
    return Layout({name: tuple(parameter.shape) for name, parameter in trained.items()}, dtype)
