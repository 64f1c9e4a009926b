"""Pickling the user's objects so that they reach the workers as they are.

torch refuses to pickle some modules, and drops a tensor's hooks and `Module.compile`. Saved Spark
ML stages refer to the loaders here by name.
"""

import copy
import io
import math
import pickle
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sparkopt.comm import wire
from sparkopt.compat.torch_internals import (
    compile_arguments,
    gradient_hooks,
    hook_attributes,
    hook_ids,
    inject_parametrizations,
    uncompiled_function,
    without_compiled_wrapper,
)
from sparkopt.compat.transformers_internals import as_global, is_pretrained_model, register_outputs
from sparkopt.model.compiling import compile_module
from sparkopt.params.layout import is_channels_last

_LARGE = 1 << 16  # values


def pack_for_workers(
    value: object, limit: float = math.inf, without: Collection[Tensor] = ()
) -> bytes:
    """Pickle by value whatever was defined in a notebook or a script, with tensors on the CPU.

    It fails if that takes more than `limit` bytes, or would take along a tensor in `without`.
    """
    return _pack(_Pickler, value, _Buffer(limit), without)


def pack_program(program: object) -> bytes:
    """The same, for a model that is sent but never stored. Neither side copies all its weights."""
    return _pack(_ProgramPickler, program, io.BytesIO(), ())


def _pack(
    kind: type["_Pickler"], value: object, buffer: io.BytesIO, without: Collection[Tensor]
) -> bytes:
    try:
        kind(buffer, without).dump(value)
    except Exception as error:
        raise ValueError(
            "the model, loss, transform, metrics and optimizer must be picklable, and must not "
            f"use the SparkSession or a DataFrame ({error})"
        ) from error
    return buffer.getvalue()


def pack_without_model(value: object) -> bytes:
    """With empty modules, parameters on the meta device, and all the attributes of optimizers."""
    _WithoutModel(buffer := io.BytesIO(), ()).dump(value)
    return buffer.getvalue()


def unpack_copy(data: bytes | BinaryIO) -> Any:
    """Load the user's objects with classes of their own.

    In the process that pickled it, `pickle.loads` would overwrite the methods of a class from a
    notebook or a script with copies that no longer see its global variables.
    """
    return _Unpickler(io.BytesIO(data) if isinstance(data, bytes) else data).load()


def copy_module(module: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses what `weight_norm` and pruning compute, and drops `compile`."""
    computed = (tensor for tensor in _Finder(module).tensors if not tensor.is_leaf)
    copied = copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in computed})
    for original, part in zip(module.modules(), copied.modules(), strict=True):
        if (arguments := compile_arguments(original)) and not compile_arguments(part):
            compile_module(part, arguments)
    return copied


def float_dtypes_in(code: object) -> set[torch.dtype]:
    """Of the tensors and numpy arrays that `code` holds as attributes or captures in functions."""
    finder = _Finder(code)
    found = {tensor.dtype for tensor in finder.tensors if tensor.is_floating_point()}
    return found | {torch.float64} if finder.has_float64_array else found


def move_captured_tensors(
    code: object, device: torch.device, without: Collection[Tensor] = ()
) -> None:
    """Move in place the plain tensors that `code` holds as attributes or captures in functions.

    `Module.to` would leave those behind, and would split a buffer that has two names.
    """
    if device.type == "cpu":
        return
    for tensor in set(_Finder(code).tensors).difference(without):
        is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_quantized
        if is_plain and tensor.is_cpu and tensor.layout in (torch.strided, torch.sparse_coo):
            tensor.data = tensor.data.to(device)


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
        if isinstance(part, ModuleType) and part.__name__.startswith("torch.backends"):
            return import_module, (part.__name__,)  # these are of classes of their own
        if isinstance(part, torch.jit.ScriptModule):
            archive = io.BytesIO()
            torch.jit.save(part, archive)
            return _load_script, (archive.getvalue(),)
        if isinstance(part, nn.Module):
            return _reduce_module(part)
        if found := as_global(part):
            return getattr, found
        if isinstance(part, nn.Parameter) and (any(gradient_hooks(part)) or not part.is_cpu):
            arguments = wire.dumps(part.detach().cpu()), part.requires_grad, is_channels_last(part)
            state = vars(part), *gradient_hooks(part)
            return _load_parameter, arguments, state, None, None, _hook_again
        if isinstance(part, Tensor) and not part.is_cpu:
            data = wire.dumps(part.detach().cpu()), is_channels_last(part), part.requires_grad
            return _load_tensor, data, (vars(part), [], []), None, None, _hook_again
        reduced = super().reducer_override(part)
        if reduced is not NotImplemented and (options := compile_arguments(part)):
            return _load_compiled, (uncompiled_function(part), options)  # a function, by value
        return reduced


class _ProgramPickler(_Pickler):
    """torch turns each tensor into bytes, and pickle's memo keeps them all, on both sides."""

    def reducer_override(self, part: Any) -> Any:
        is_plain = type(part) is Tensor and part.is_cpu and part.layout == torch.strided
        is_plain = is_plain and not (part.is_quantized or part.is_nested or part.requires_grad)
        if is_plain and part.numel() >= _LARGE and part.is_contiguous() and not vars(part):
            values = pickle.PickleBuffer(wire.bytes_of(part).data)
            return _load_and_free, (values, part.dtype, tuple(part.shape), part.stride())
        return super().reducer_override(part)


class _WithoutModel(_Pickler):
    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, nn.Module):
            return nn.Module, ()
        if isinstance(part, nn.Parameter):
            return _meta_parameter, (tuple(part.shape), part.dtype, part.requires_grad)
        if isinstance(part, Optimizer):
            return object.__new__, (type(part),), vars(part), None, None, _set_attributes
        return super().reducer_override(part)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name not in ("_make_skeleton_class", "_make_skeleton_enum"):
            return found
        # The last argument but one is the id by which cloudpickle would find the user's class.
        return lambda *arguments: found(*arguments[:-2], None, arguments[-1])


class _Finder(_Pickler):
    """Goes through `code` as pickling would, and writes none of its tensors."""

    def __init__(self, code: object) -> None:
        super().__init__(io.BytesIO(), ())
        self.tensors: list[Tensor] = []
        self.has_float64_array = False
        with suppress(Exception):  # `pack_for_workers` explains what cannot be pickled
            self.dump(code)

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, Tensor):
            self.tensors.append(part)
        elif isinstance(part, torch.jit.ScriptModule):
            self.tensors += [*part.parameters(), *part.buffers()]
        elif isinstance(part, np.ndarray):
            self.has_float64_array |= part.dtype == np.float64
        elif not type(part).__module__.startswith("pyspark."):  # only a driver can pickle those
            return super().reducer_override(part)
        return int, ()


def _reduce_module(module: Any) -> Any:
    arguments = compile_arguments(module)
    if (inner := without_compiled_wrapper(module)) is not module:
        own = hook_attributes(module) | {"training": module.training}
        return NotImplemented if arguments is None else (_load_compiled, (inner, arguments, own))
    if is_parametrized := parametrize.is_parametrized(module):
        base: Any = parametrize.type_before_parametrizations(module)
        reduced: Any = object.__new__, (base,), base.__getstate__(module)
    elif arguments is None and not hook_ids(module) and not is_pretrained_model(module):
        return NotImplemented
    else:
        reduced = module.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    make, values, state, items, entries = (*reduced, None, None, None)[:5]
    return make, values, (state, is_parametrized, arguments), items, entries, _set_up_again


def _set_up_again(module: nn.Module, saved: tuple[Any, bool, dict[str, Any] | None]) -> None:
    """Give a module its state, and what it had outside that in the process that made it."""
    state, is_parametrized, arguments = saved
    if is_parametrized:
        _parametrize_again(module, state)
    elif state is not None:
        module.__setstate__(state)
    _reserve_hook_ids(module)
    if is_pretrained_model(module):
        register_outputs(module)
    if arguments is not None:
        compile_module(module, arguments)


def _load_compiled(code: Any, arguments: dict[str, Any], own: dict[str, Any] | None = None) -> Any:
    compiled: Any = torch.compile(code, **arguments)
    if own is not None:  # of a module's wrapper
        vars(compiled).update(own)
        _reserve_hook_ids(compiled)
    return compiled


def _reserve_hook_ids(module: nn.Module) -> None:
    """Or a hook that is registered in this process could replace one that came with the module."""
    RemovableHandle.next_id = max([RemovableHandle.next_id, *(i + 1 for i in hook_ids(module))])


def _load_parameter(data: bytes, requires_grad: bool, channels_last: bool = False) -> nn.Parameter:
    return nn.Parameter(_load_tensor(data, channels_last), requires_grad)


def _load_and_free(
    values: bytearray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    tensor.copy_(torch.frombuffer(values, dtype=dtype).view(shape))
    values.clear()
    return tensor


def _meta_parameter(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> Tensor:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad)


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def _load_tensor(data: bytes, channels_last: bool, requires_grad: bool = False) -> Tensor:
    tensor = wire.loads(data)
    tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor
    return tensor.requires_grad_(requires_grad)


def _load_script(archive: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(archive), map_location="cpu")


def _parametrize_again(module: Any, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)
    inject_parametrizations(module)
    module.__setstate__(attributes)  # last, since a recurrent layer's reads its weights


def _hook_again(parameter: Tensor, state: tuple[dict[str, Any], list[Any], list[Any]]) -> None:
    attributes, on_gradient, after_accumulation = state
    vars(parameter).update(attributes)
    if parameter.requires_grad:
        for hook in on_gradient:
            parameter.register_hook(hook)
        for hook in after_accumulation:
            parameter.register_post_accumulate_grad_hook(hook)
