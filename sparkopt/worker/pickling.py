"""Pickling the user's objects so that they reach the workers as they are.

torch refuses to pickle some modules, and drops a tensor's hooks. This is the only code that reaches
into its private names to carry them. Saved Spark ML stages refer to the loaders here by name.
"""

import io
import math
from collections.abc import Collection
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparkopt.optim import wire


def pack_for_workers(
    value: object, limit: float = math.inf, without: Collection[Tensor] = ()
) -> bytes:
    """Pickle by value whatever was defined in a notebook or a script, with tensors on the CPU.

    It fails if that takes more than `limit` bytes, or would take along a tensor in `without`.
    """
    buffer = _Buffer(limit)
    try:
        _Pickler(buffer, without).dump(value)
    except Exception as error:
        raise ValueError(
            "the model, loss, transform, metrics and optimizer must be picklable, and must not "
            f"use the SparkSession or a DataFrame ({error})"
        ) from error
    return buffer.getvalue()


def gradient_hooks(parameter: Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    tables: Any = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return list((tables[0] or {}).values()), list((tables[1] or {}).values())


class _Buffer(io.BytesIO):
    def __init__(self, limit: float) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError(f"it takes more than {self._limit} bytes")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, buffer: io.BytesIO, without: Collection[Tensor]) -> None:
        super().__init__(buffer)
        self._without = set(map(id, without))

    def reducer_override(self, part: Any) -> Any:
        if id(part) in self._without:
            raise TypeError("it refers to the model's tensors")
        if isinstance(part, torch.jit.ScriptModule):
            archive = io.BytesIO()
            torch.jit.save(part, archive)
            return _load_script, (archive.getvalue(),)
        if isinstance(part, nn.Module) and parametrize.is_parametrized(part):
            base: Any = parametrize.type_before_parametrizations(part)
            return object.__new__, (base,), base.__getstate__(part), None, None, _parametrize_again
        if isinstance(part, nn.Parameter) and any(hooks := gradient_hooks(part)):
            arguments = wire.dumps(part.detach()), part.requires_grad
            return _load_parameter, arguments, (vars(part), *hooks), None, None, _hook_again
        if isinstance(part, Tensor) and part.device.type != "cpu":
            on_cpu = wire.dumps(part.detach())
            if isinstance(part, nn.Parameter):
                return _load_parameter, (on_cpu, part.requires_grad)
            return wire.loads, (on_cpu,)
        return super().reducer_override(part)


def _load_parameter(data: bytes, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(wire.loads(data), requires_grad)


def _load_script(archive: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(archive), map_location="cpu")


def _parametrize_again(module: Any, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)
    module.__setstate__(attributes)  # last, since a recurrent layer's reads its weights


def _hook_again(parameter: Tensor, state: tuple[dict[str, Any], list[Any], list[Any]]) -> None:
    attributes, on_gradient, after_accumulation = state
    vars(parameter).update(attributes)
    if parameter.requires_grad:
        for hook in on_gradient:
            parameter.register_hook(hook)
        for hook in after_accumulation:
            parameter.register_post_accumulate_grad_hook(hook)
