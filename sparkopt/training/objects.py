"""The user's model and optimizer: read into a `State` for the workers, and written back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparkopt.optim import LARS, NTASGD, NovoGrad
from sparkopt.strategies.strategy import Loss, Round, Strategy
from sparkopt.strategies.synchronous import Synchronous, SynchronousStep
from sparkopt.worker.layout import Cut, Layout
from sparkopt.worker.optimizer_spec import OptimizerSpec, group_options, set_group_options
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.replica import persistent_buffers
from sparkopt.worker.state import State, UpdateState, on_device

# Below this, one all-reduce and a redundant update beat the extra rounds that shards need.
_SHARDING_PAYS_FROM = 1_000_000


class UserObjects:
    """A model and a plain optimizer, which train synchronously.

    `training.wrappers` has the subclasses for BMUF and K-FAC, which train by other strategies.
    """

    faster_on_rdd = "BMUF"  # what to advise when scheduling takes most of a step

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.averager = optimizer if isinstance(optimizer, NTASGD) else None
        self._parameters = dict(model.named_parameters())
        self._names: dict[Tensor, str] = {p: name for name, p in self._parameters.items()}
        optimized = {p for group in optimizer.param_groups for p in group["params"]}
        if not optimized <= self._names.keys():
            raise ValueError("the optimizer holds parameters that are not the model's")
        trained = {n: p for n, p in self._parameters.items() if p in optimized and p.requires_grad}
        self.layout = _layout(trained)
        self.spec = OptimizerSpec.of(optimizer, self._names)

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

    def rounds(self, plan: Plan, steps: Sequence[Step]) -> Sequence[Round[Loss]]:
        """The rounds that take these steps, which are counted as taken from here on."""
        return [SynchronousStep(step) for step in steps]

    def begin_fit(self) -> None:
        if self.averager is not None:
            self.averager.revert()  # an earlier fit left the average in the model

    def end_epoch(self) -> None:
        """The epoch's last round has been run."""

    @property
    def evaluates_other_weights(self) -> bool:
        """Whether the optimizer wants other weights evaluated than those that it trains."""
        return self.averager is not None and self.averager.triggered

    # What the run is.

    @property
    def algorithm(self) -> str:
        return type(self.optimizer).__name__

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this run."""
        return {
            "shapes": {name: list(tensor.shape) for name, tensor in self.tensors().items()},
            "trained parameters": list(self.layout.shapes),
            "optimizer": self.algorithm,
            "parameter groups": self.spec.groups,
            "K-FAC method": None,
        }

    def hyperparameters(self) -> dict[str, Any]:
        """For the record of a run: the first group's options, and those of any wrapper."""
        return group_options(self.optimizer)[0] | {"optimizer": self.algorithm}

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

    def tensors(self) -> dict[str, Tensor]:
        return self._parameters | persistent_buffers(self.model)

    def frozen(self) -> dict[str, Tensor]:
        return {n: p for n, p in self._parameters.items() if n not in self.layout.shapes}

    def state(self) -> State:
        """The objects' state, sharing their memory if that is the CPU's."""
        frozen = self.frozen()
        tensors = {n: t.detach().cpu() for n, t in self.tensors().items() if n not in frozen}
        update = UpdateState(group_options(self.optimizer), self._by_name(self.optimizer.state))
        return State(tensors, update)

    def adopt(self, state: State) -> None:
        """Write the workers' state into the objects."""
        update = state.update
        assert update is not None
        self.load_tensors(state.tensors)
        for name in self.layout.shapes:
            self.optimizer.state.pop(self._parameters[name], None)
        for group, names in zip(self.optimizer.param_groups, self.spec.groups, strict=True):
            for name in filter(update.optimizer.__contains__, names):
                parameter, entries = self._parameters[name], update.optimizer[name]
                self.optimizer.state[parameter] = on_device(parameter.device, entries, group)
        if update.own_options:
            set_group_options(self.optimizer, update.own_options)

    @torch.no_grad()
    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.tensors()
        for name, tensor in tensors.items():
            own[name].copy_(tensor)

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
