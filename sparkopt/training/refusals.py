"""The programs whose step cannot be on a worker what it is in a plain loop."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from sparkopt.algorithms.objects import UserObjects
from sparkopt.compat.torch_internals import compile_arguments, global_step_hooks, step_hooks
from sparkopt.model.pickling import pack_for_workers
from sparkopt.optim import BMUF, KFAC
from sparkopt.params.optimizer_spec import overrides_step

_SHARDS_FROM = "2.13"  # the oldest torch on which the tests of shard_model have passed


def check_program(objects: UserObjects, shards_model: bool) -> None:
    _check_optimizer(objects)
    _check_scripts(objects)
    check_sharding(objects, shards_model)


def check_sharding(objects: UserObjects, shards_model: bool) -> None:
    if shards_model and (obstacle := next(_obstacles_to_sharding(objects), None)):
        raise ValueError(f"shard_model=True cannot serve {obstacle}")


def _obstacles_to_sharding(objects: UserObjects) -> Iterator[str]:
    layout, parameters = objects.layout, objects.named.parameters
    if torch.__version__ < _SHARDS_FROM:
        yield f"torch {torch.__version__}: it needs {_SHARDS_FROM} or later"
    if objects.wrapper is not None:
        yield f"{type(objects.wrapper).__name__}, which needs whole layers on each worker"
    for spec, found in zip(objects.spec.members, objects.findings, strict=True):
        if not spec.sliceable or found.cutting_between_modules:
            yield (
                f"{spec.kind.__name__}, which may look at a whole tensor, or has step hooks: use "
                "one that works by element, such as AdamW, or LARS, LAMB or NovoGrad"
            )
    for name in layout.tables:
        yield f"the sparse gradient of {name!r}: create its embedding with sparse=False"
    for name, dtype in layout.narrow.items():
        yield f"{name!r}, which is {dtype} beside {layout.dtype}: train parameters of one dtype"
    for name, shape in layout.shapes.items():
        if not shape:
            yield f"the scalar parameter {name!r}: give it the shape (1,)"
        if name.startswith("<"):
            yield f"{name!r}, which is trained outside the model: make it a part of the model"
    for name, parameter in parameters.items():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            yield f"{name!r}, which is a {type(parameter).__name__} or sparse: use plain weights"
        if not parameter.is_contiguous():
            yield f"{name!r}, which is not contiguous: leave channels_last out"
    for name, module in objects.model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or compile_arguments(module) is not None:
            yield f"{name or 'a model'!r}, which is scripted or compiled: train the plain module"


def _check_optimizer(objects: UserObjects) -> None:
    if global_step_hooks() or any(map(_has_patched_step, objects.members)):
        raise ValueError(
            "a step hook for all optimizers, or a function assigned to `optimizer.step`, does not "
            "reach the workers: use the optimizer's own register_step_pre_hook or _post_hook"
        )
    if (wrapper := objects.wrapper) is not None:
        base = BMUF if isinstance(wrapper, BMUF) else KFAC
        if (
            any(step_hooks(wrapper))
            or overrides_step(type(wrapper), base)
            or _has_patched_step(wrapper)
        ):
            raise ValueError(
                f"{type(wrapper).__name__}'s work is spread over the workers, so its own `step` "
                f"and step hooks cannot run: put that code on the optimizer "
                "that moves the weights, or in a Callback"
            )
    parameters, tables = list(objects.named.parameters.values()), set(objects.layout.tables)
    for spec, findings in zip(objects.spec.members, objects.findings, strict=True):
        name = spec.kind.__name__
        try:
            pack_for_workers(spec, without=parameters)
        except ValueError as error:  # not of pickling as such, which the probe has done
            raise ValueError(
                f"{name} or a step hook of it refers to the model, of which it would get a mere "
                "copy on a worker: take the parameters from the optimizer's `param_groups`, in a "
                "hook those of its first argument"
            ) from error
        if findings.rebuilding:
            raise ValueError(
                f"{name} or a step hook of it keeps state that cannot leave a worker: keep it in "
                "the optimizer's `state` or `param_groups`, and log from a Callback"
            )
        holds_table = any(tables.intersection(names) for names in spec.groups)
        if holds_table and any(spec.hooks) and objects.synchronous:
            raise ValueError(
                f"the step hooks of {name} would see only some rows of a sparse embedding: give "
                "that to another optimizer in a list, or create it with sparse=False"
            )


def _check_scripts(objects: UserObjects) -> None:
    """TorchScript keeps its attributes where the workers cannot follow them."""
    buffers = {name.rpartition(".")[2] for name in objects.named.buffers()}
    for module in objects.named.modules.values():
        if isinstance(module, torch.jit.ScriptModule) and (graph := _graph_of(module)):
            written, read = (
                {node.s("name") for node in graph.findAllNodes(f"prim::{verb}Attr")}
                for verb in ("Set", "Get")
            )
            if state := written & read - buffers:
                raise ValueError(
                    f"a TorchScript module keeps state in its attribute {min(state)!r}: register "
                    "that as a buffer, or train the module before you script it"
                )


def _graph_of(module: torch.jit.ScriptModule) -> Any:
    with suppress(AttributeError, RuntimeError):  # a container has no `forward`
        return module.inlined_graph


def _has_patched_step(optimizer: Optimizer) -> bool:
    """A scheduler's patch only notes that it was called."""
    code = getattr(step := vars(optimizer).get("step"), "__code__", None)
    return step is not None and (code is None or code.co_filename != lr_scheduler.__file__)
