"""The user's model and optimizer: read into a `State` for the workers, and written back."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparkopt.algorithms.base import Algorithm, EmaWeights, Report, Round
from sparkopt.algorithms.ema import Ema
from sparkopt.algorithms.fully_sharded import FullySharded
from sparkopt.algorithms.optimizer_probe import Findings, probe_optimizer
from sparkopt.algorithms.synchronous import Synchronous, SynchronousStep
from sparkopt.comm.collectives import Cut, evenly
from sparkopt.data.tensors import Dtypes
from sparkopt.model.named_state import NamedState, address_of, detached, is_plain, modes_kept
from sparkopt.model.program import Program
from sparkopt.optim import LARS, NTASGD, NovoGrad
from sparkopt.optim.precision import parameters_of
from sparkopt.optim.several import members_of
from sparkopt.params.layout import Layout
from sparkopt.params.optimizer_spec import (
    GroupOptions,
    MemberSpec,
    OptimizerSpec,
    group_options,
    has_modes,
    load_attributes,
    set_group_options,
    to_evaluation_weights,
    to_training_weights,
)
from sparkopt.params.plan import Plan, Step
from sparkopt.params.sparse import find_tables
from sparkopt.params.state import ParameterStates, State, UpdateState, on_device

# Below this, one all-reduce and a redundant update beat the extra rounds that shards need.
_SHARDING_PAYS_FROM = 1_000_000
# Bytes. Some CUDA kernels, and compiled ones, take a parameter's address to be a multiple of it.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Built:
    """What a worker has told the driver of a model from `build`, in place of the model."""

    shapes: dict[str, list[int]]
    checksums: dict[str, str]
    tensors: dict[str, Any]  # as it was built, without those that stay with the workers
    dtypes: Dtypes
    frozen_bytes: int
    notices: list[str]
    state_dict: dict[str, Any]  # see `model.state_dicts`


class UserObjects:
    """A model and a plain optimizer, or a list of them, which train synchronously.

    BMUF and K-FAC each have a subclass beside their rounds, and `algorithms.choice` picks one.

    Attributes:
        built: If it is set, the model here is empty, and the parameters are on the meta device.
    """

    with_fewer_rounds = "BMUF"  # what to advise when scheduling takes most of a step
    synchronous = True
    built: Built | None = None

    def __init__(self, program: Program, optimizer: Optimizer, ema: Ema | None) -> None:
        self.program, self.model, self.named = program, program.model, NamedState(program.roots)
        self.optimizer, self.members, self._ema = optimizer, members_of(optimizer), ema
        self.wrapper: Optimizer | None = None
        self.may_trim = program.may_pad
        self.averager = next((m for m in self.members if isinstance(m, NTASGD)), None)
        self._parameters = self.named.parameters
        self._names: dict[Tensor, str] = {p: name for name, p in self._parameters.items()}
        optimized = set(parameters_of(optimizer))
        if not optimized <= self._names.keys():
            raise ValueError(
                "the optimizer holds parameters that are not the model's; to train those of a loss "
                "or a transform, make it an nn.Module that owns them"
            )
        parameters = self._parameters.items()
        self._trained = {name: p for name, p in parameters if p in optimized and p.requires_grad}
        self.layout = _layout(self._trained, find_tables(self.named.modules, optimizer))
        _check_memory(self._parameters | self.named.buffers(), self._trained.keys())
        self._spec = OptimizerSpec(tuple(MemberSpec.of(m, self._names) for m in self.members))
        self.own_options: GroupOptions = []  # what the optimizer has written into its groups
        self._overwritten: dict[str, Any] = {}  # the first values of untrained state that moved

    @cached_property
    def findings(self) -> list[Findings]:
        """For each of `members`."""
        return [
            probe_optimizer(spec, self.layout, group_options(member))
            for member, spec in zip(self.members, self._spec.members, strict=True)
        ]

    @property
    def spec(self) -> OptimizerSpec:
        probed = zip(self._spec.members, self.findings, strict=True)
        return OptimizerSpec(
            tuple(
                replace(spec, needs_shapes=found.cutting_inside_parameters)
                for spec, found in probed
            )
        )

    @contextmanager
    def in_training_modes(self) -> Iterator[None]:
        """The modes that workers train in, and that a layer which merges weights is read in."""
        with modes_kept(self.model):
            if not self.model.training:
                self.model.train()
            yield

    # How to train.

    def is_sharded(self, asked: bool | None) -> bool:
        """If nothing was `asked`, shards are used where they pay."""
        return self.layout.size >= _SHARDING_PAYS_FROM if asked is None else asked

    def cuts(self, workers: int, sharded: bool, in_buckets: bool) -> tuple[Cut, ...]:
        """Every worker owns a part of every bucket, so that each sum keeps all the links busy."""
        layout = self.layout
        if sharded and not self.spec.sliceable:
            return (layout.layer_cut(workers),)
        in_buckets = in_buckets and self.synchronous and workers > 1
        buckets = layout.buckets(workers) if in_buckets else [slice(0, layout.dense_size)]
        return tuple(
            evenly(bucket.stop - bucket.start, workers, bucket.start)
            if sharded
            else (bucket,) * workers
            for bucket in buckets
        )

    def algorithm(self, plan: Plan) -> Algorithm:
        return FullySharded(plan) if plan.shards_model else Synchronous(plan)

    def steps_to_sync(self) -> int | None:
        """How many steps the next round must have, if it has more than one."""
        return None

    def rounds(self, plan: Plan, steps: Sequence[Step]) -> Sequence[Round[Report]]:
        """The rounds that take these steps, which are counted as taken from here on."""
        return [SynchronousStep(step) for step in steps]

    def begin_fit(self) -> None:
        """Go back to the weights to train, where an earlier fit left those to evaluate."""
        to_training_weights(self.optimizer)
        if self._ema is not None:
            with self.in_training_modes():
                self._ema.begin_fit(self._parameters)

    def end_fit(self) -> None:
        """Leave the weights to evaluate in the model."""
        to_evaluation_weights(self.optimizer)
        if self._ema is not None:
            with self.in_training_modes():
                self._ema.end_fit(self._parameters)

    def close_block(self) -> None:
        """The last round of an epoch, or of the fit, has been run."""

    @property
    def evaluates_other_weights(self) -> bool:
        """Whether the weights to evaluate are not those that are trained."""
        averages = self.averager is not None and self.averager.triggered
        return averages or self._ema is not None or any(map(has_modes, self.members))

    def evaluation_weights(self, algorithm: Algorithm) -> Round[Tensor] | None:
        """The round that gives them, if so."""
        if self._ema is not None:
            return EmaWeights()
        return algorithm.evaluation_weights() if self.evaluates_other_weights else None

    # What the run is.

    @property
    def name(self) -> str:
        names = ", ".join(type(member).__name__ for member in self.members)
        return names if len(self.members) == 1 else f"[{names}]"

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this run."""
        return {
            "shapes": self.built.shapes if self.built else self.shapes(),
            "trained parameters": list(self._trained),
            "optimizer": self.name,
            "parameter groups": self._spec.groups,
            "K-FAC method": None,
            "ema_decay": self._ema and self._ema.decay,
        }

    def shapes(self) -> dict[str, list[int]]:
        tensors = self._trained | self.frozen() | self.named.persistent_buffers()
        return {name: list(tensor.shape) for name, tensor in tensors.items()}

    def dtypes(self) -> Dtypes:
        return self.built.dtypes if self.built else self.program.dtypes()

    def trained_bytes(self) -> int:
        return sum(p.numel() * p.element_size() for p in self._trained.values())

    def frozen_bytes(self) -> int:
        frozen = sum(p.numel() * p.element_size() for p in self.frozen().values())
        return self.built.frozen_bytes if self.built else frozen

    def hyperparameters(self) -> dict[str, Any]:
        """For the record of a run: the first group's options, and those of any wrapper."""
        return group_options(self.optimizer)[0] | {"optimizer": self.name} | self.wrapper_options()

    def wrapper_options(self) -> dict[str, Any]:
        """Those of BMUF or K-FAC, which a checkpoint's replace."""
        return {}

    def state_bytes(self) -> int:
        """An estimate of the optimizer's state, before it exists."""
        trained = set(self._trained.values())
        values = sum(
            _copies_in_state(member) * sum(p.numel() for p in trained & set(parameters_of(member)))
            for member in self.members
        )
        return values * self.layout.exchange_dtype.itemsize

    # The state that goes to the workers and comes back.

    def frozen(self) -> dict[str, Tensor]:
        """The model's parameters that are not trained, as they were before the fit."""
        untrained = ((n, p) for n, p in self.model.named_parameters() if n not in self._trained)
        return {name: self._overwritten.get(name, parameter) for name, parameter in untrained}

    def tensors(self) -> dict[str, Any]:
        """The model's state itself, which is good while `in_training_modes`."""
        extra = {n: value for n, value in self.named.extra_states().items() if is_plain(value)}
        return self._trained | self.named.persistent_buffers() | extra

    def weights(self) -> State:
        """A copy of the model's state."""
        with self.in_training_modes():
            return State(dict(self.built.tensors) if self.built else detached(self.tensors()))

    def state(self) -> State:
        """The model's state and the optimizer's, which is shared if it is on the CPU."""
        state, entries = self.weights(), self.optimizer_state()
        for name, held in entries.items():  # SGD's momentum is sparse after sparse gradients
            entries[name] = {
                k: v.to_dense() if isinstance(v, Tensor) else v for k, v in held.items()
            }
        if self._ema is not None:
            names = filter(state.tensors.__contains__, self._trained)
            state.ema = {name: self._ema.average.get(name, state.tensors[name]) for name in names}
        return replace(state, update=UpdateState(group_options(self.optimizer), entries))

    def adopt(self, state: State) -> None:
        """Write the workers' state into the objects."""
        update = state.update
        assert update is not None
        self.load_tensors(state.tensors)
        if self._ema is not None:
            self._ema.adopt(state.ema, state.tensors)
        self.load_optimizer_state(update.optimizer)
        load_attributes(self.optimizer, update.attributes)
        self.own_options = update.own_options
        if update.own_options:
            set_group_options(self.optimizer, update.own_options)

    def optimizer_state(self) -> ParameterStates:
        return self._by_name(self.optimizer.state)

    def load_optimizer_state(self, by_name: ParameterStates) -> None:
        states = self.optimizer.state
        for parameter in self._trained.values():
            states.pop(parameter, None)
        for group, names in zip(self.optimizer.param_groups, self._spec.groups, strict=True):
            for name in filter(by_name.__contains__, names):
                parameter, entries = self._parameters[name], by_name[name]
                entries = {key: _laid_out_as(parameter, entry) for key, entry in entries.items()}
                states[parameter] = on_device(parameter.device, entries, group)

    def offload(self, state: State) -> State:
        """Load its tensors, and give it back as views of them, good while `in_training_modes`."""
        self.load_tensors(state.tensors)
        plain = (n for n, p in self._trained.items() if p.is_cpu and type(p) is nn.Parameter)
        held = {name: self._trained[name].detach() for name in plain}
        return replace(state, tensors=state.tensors | held)

    def load_tensors(self, tensors: Mapping[str, Any]) -> None:
        """Untrained state that `tensors` lacks had not moved yet, and gets its first value back."""
        if self.built:
            return
        with self.in_training_modes():
            for name in tensors.keys() - self.layout.shapes.keys() - self._overwritten.keys():
                self._overwritten[name] = detached(self.named.get(name))
            self.named.set_each(self._overwritten | dict(tensors))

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


def _laid_out_as(parameter: Tensor, entry: Any) -> Any:
    """A fused step of the user's own reads a parameter and its state in one order."""
    is_alike = isinstance(entry, Tensor) and entry.shape == parameter.shape
    if is_alike and not entry.is_sparse and entry.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=entry.dtype).copy_(entry)
    return entry


def _check_memory(tensors: Mapping[str, Tensor], trained: Collection[str]) -> None:
    """On a worker each trained parameter has memory of its own, which no other tensor follows."""
    spans = sorted(
        (t.data_ptr(), t.nbytes if t.is_contiguous() else t.itemsize, name)
        for name, t in tensors.items()
        if type(t) in (Tensor, nn.Parameter) and address_of(t) and t.numel()
    )
    unfinished: list[tuple[int, str]] = []
    for start, length, name in spans:
        unfinished = [(end, other) for end, other in unfinished if end > start]
        for _, other in unfinished:
            if name in trained or other in trained:
                raise ValueError(
                    f"{other!r} and {name!r} share memory: to tie weights, use one Parameter in "
                    "both places, and transpose, slice or detach it in `forward`"
                )
        unfinished.append((start + length, name))


def _layout(trained: Mapping[str, Tensor], tables: set[Tensor]) -> Layout:
    if any(isinstance(p, nn.parameter.UninitializedParameter) for p in trained.values()):
        raise ValueError("the model has lazy modules: call it on one batch first")
    if not trained:
        raise ValueError("the optimizer holds no parameter that requires a gradient")
    dtype = reduce(torch.promote_types, (parameter.dtype for parameter in trained.values()))
    if not dtype.is_floating_point:
        raise ValueError(
            "the trained parameters must have a real dtype; keep a complex one as "
            "torch.view_as_real of it"
        )
    names = sorted(trained, key=lambda name: trained[name] in tables)
    return Layout(
        {name: tuple(trained[name].shape) for name in names},
        dtype,
        narrow={name: p.dtype for name, p in trained.items() if p.dtype != dtype},
        tables=tuple(name for name in names if trained[name] in tables),
        alignment=_ALIGNMENT // dtype.itemsize,
    )


def _copies_in_state(optimizer: Optimizer) -> int:
    group = optimizer.param_groups[0]
    if isinstance(optimizer, torch.optim.SGD):
        return bool(group["momentum"]) + isinstance(optimizer, NTASGD)
    return 1 if isinstance(optimizer, LARS | NovoGrad) else 2 + bool(group.get("amsgrad"))
