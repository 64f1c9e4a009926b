"""The user's model, optimizer and preconditioner: read into a `State`, and written back."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparkopt.optim import BMUF, KFAC, NTASGD
from sparkopt.optim.blocks import BlockClock
from sparkopt.optim.kfac import Layer
from sparkopt.optim.layerwise import LayerwiseOptimizer
from sparkopt.worker.blueprint import Blueprint, group_options, set_group_options
from sparkopt.worker.layout import Layout
from sparkopt.worker.replica import persistent_buffers
from sparkopt.worker.shard import on_device
from sparkopt.worker.state import State


class Participants:
    def __init__(self, model: nn.Module, optimizer: Optimizer, preconditioner: KFAC | None) -> None:
        _check_combination(model, optimizer, preconditioner)
        self.model, self.kfac = model, preconditioner
        self.bmuf = optimizer if isinstance(optimizer, BMUF) else None
        self.optimizer = self.bmuf.optimizer if self.bmuf else optimizer
        self.averager = self.optimizer if isinstance(self.optimizer, NTASGD) else None

        self._parameters = dict(model.named_parameters())
        self._names: dict[Tensor, str] = {p: name for name, p in self._parameters.items()}
        optimized = {p for group in self.optimizer.param_groups for p in group["params"]}
        if not optimized <= self._names.keys():
            raise ValueError("the optimizer holds parameters that are not the model's")
        trained = {n: p for n, p in self._parameters.items() if p in optimized and p.requires_grad}
        self.layout = _layout(trained)
        self.blueprint = Blueprint.of(self.optimizer, self._names)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The preconditioned layers that are trained."""
        layers = self.kfac.layers if self.kfac else ()
        return tuple(layer for layer in layers if layer.weight in self.layout.shapes)

    @property
    def averaging(self) -> bool:
        return self.averager is not None and self.averager.triggered

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this run."""
        return {
            "shapes": {name: list(tensor.shape) for name, tensor in self.tensors().items()},
            "trained parameters": list(self.layout.shapes),
            "optimizer": self._description,
            "parameter groups": self.blueprint.groups,
            "K-FAC method": self.kfac.options().method if self.kfac else None,
        }

    def hyperparameters(self) -> dict[str, Any]:
        """For the record of a run: the first group's options, and those of the wrappers."""
        found = group_options(self.optimizer)[0] | {"optimizer": self._description}
        if self.bmuf is not None:
            names = ("block_momentum", "block_lr", "variant", "average_state")
            found |= {name: getattr(self.bmuf, name) for name in names}
            found["sync_iter"] = self.bmuf.clock.sync_iter
        if self.kfac is not None:
            found |= {f"kfac_{key}": value for key, value in group_options(self.kfac)[0].items()}
        return found

    def state_bytes(self) -> int:
        """An estimate of the optimizer's and the preconditioner's state, before it exists."""
        group = self.optimizer.param_groups[0]
        copies = 2 + bool(group.get("amsgrad"))
        if isinstance(self.optimizer, torch.optim.SGD):
            copies = bool(group["momentum"]) + (self.averager is not None)
        elif isinstance(self.optimizer, LayerwiseOptimizer):
            copies = 1
        factors = sum(size**2 for layer in self.layers for size in layer.factor_sizes.values())
        return (copies * self.layout.size + 2 * factors) * self.layout.exchange_dtype.itemsize

    @property
    def _description(self) -> str:
        parts = (self.bmuf, self.optimizer, self.kfac)
        return " + ".join(type(part).__name__ for part in parts if part is not None)

    def tensors(self) -> dict[str, Tensor]:
        return self._parameters | persistent_buffers(self.model)

    def frozen(self) -> dict[str, Tensor]:
        return {n: p for n, p in self._parameters.items() if n not in self.layout.shapes}

    def state(self) -> State:
        """The objects' state, sharing their memory if that is the CPU's."""
        frozen = self.frozen()
        tensors = {n: t.detach().cpu() for n, t in self.tensors().items() if n not in frozen}
        update: dict[str, Any] = {
            "options": group_options(self.optimizer),
            "optimizer": self.by_name(self.optimizer.state),
        }
        if self.bmuf is not None:
            moved = self.by_name(self.bmuf.velocity)
            velocity = {n: moved.get(n, torch.zeros_like(tensors[n])) for n in self.layout.shapes}
            return State(tensors, {}, velocity, local=lambda worker: update)
        if self.kfac is None:
            return State(tensors, update)
        curvature, own = self.kfac.curvature, {"residuals": self.kfac.recorder.residuals}
        update |= {"factors": curvature.factors, "decompositions": curvature.decompositions}
        return State(tensors, update, local=lambda worker: {} if worker else own)

    def by_name(self, entries: Mapping[Tensor, Any]) -> dict[str, Any]:
        named = {self._names[parameter]: entry for parameter, entry in entries.items()}
        return {name: entry for name, entry in named.items() if name in self.layout.shapes}

    def adopt(self, state: State) -> None:
        """Write an engine's state into the objects. They take worker 0's own state."""
        first = state.local(0)
        update = first if self.bmuf is not None else state.update
        self.load_tensors(state.tensors)
        for name in self.layout.shapes:
            self.optimizer.state.pop(self._parameters[name], None)
        for group, names in zip(self.optimizer.param_groups, self.blueprint.groups, strict=True):
            for name in filter(update["optimizer"].__contains__, names):
                parameter = self._parameters[name]
                entries = update["optimizer"][name]
                self.optimizer.state[parameter] = on_device(parameter.device, entries, group)
        if "own_options" in update:
            set_group_options(self.optimizer, update["own_options"])
        if self.bmuf is not None:
            moved = ((self._parameters[name], value) for name, value in state.velocity.items())
            self.bmuf.velocity = {p: value.to(p.device, copy=True) for p, value in moved}
            self.bmuf.rebase()
        if self.kfac is not None:
            device = next(iter(self._parameters.values())).device
            self.kfac.curvature.factors = on_device(device, update["factors"])
            self.kfac.curvature.decompositions = on_device(device, update["decompositions"])
            self.kfac.recorder.residuals = on_device(device, first.get("residuals", {}))

    @torch.no_grad()
    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.tensors()
        for name, tensor in tensors.items():
            own[name].copy_(tensor)

    def counters(self) -> dict[str, Any]:
        """A copy of all that changes on the driver during training."""
        counters: dict[str, Any] = {"options": group_options(self.optimizer)}
        if self.bmuf is not None:
            counters["clock"] = asdict(self.bmuf.clock)
        if self.kfac is not None:
            counters["kfac"] = {"steps": self.kfac.steps, "options": group_options(self.kfac)}
        if self.averager is not None:
            counters["log"] = list(self.averager.log)
        return counters

    def load_counters(self, counters: Mapping[str, Any]) -> None:
        set_group_options(self.optimizer, counters["options"])
        if self.bmuf is not None:
            self.bmuf.clock = BlockClock(**counters["clock"])
        if self.kfac is not None:
            self.kfac.steps = counters["kfac"]["steps"]
            set_group_options(self.kfac, counters["kfac"]["options"])
        if self.averager is not None:
            self.averager.log = list(counters["log"])


def _check_combination(model: Any, optimizer: Any, preconditioner: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(optimizer, KFAC):
        raise ValueError("KFAC moves no weights: pass it as `preconditioner`, beside an optimizer")
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    inner = optimizer.optimizer if isinstance(optimizer, BMUF) else optimizer
    closure = inspect.signature(type(inner).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(f"{type(inner).__name__} needs a closure, which cannot span the workers")
    if isinstance(inner, torch.optim.SparseAdam):
        raise ValueError("gradients are exchanged dense, which SparseAdam refuses: use Adam")
    if inner is optimizer and any(getattr(module, "max_norm", None) for module in model.modules()):
        raise ValueError(
            "an embedding with max_norm changes its weights in the forward pass, differently on "
            "each worker: normalise its output instead"
        )
    if preconditioner is None:
        return
    if not isinstance(preconditioner, KFAC) or preconditioner.model is not model:
        raise ValueError("preconditioner must be a KFAC of this model")
    if isinstance(optimizer, BMUF):
        raise ValueError(
            "K-FAC cannot run with BMUF: it needs the gradients averaged at every step, which is "
            "what BMUF avoids"
        )
    if not preconditioner.options().batch_averaged:
        raise ValueError("Trainer always differentiates a mean loss: leave batch_averaged on")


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
