"""Every private name of torch that sparkopt uses. Check these first when torch is upgraded.

The `torch._foreach_*` operators are not here, since torch documents them.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

# Tensors

version_of = attrgetter("_version")  # which counts the writes in place
unflatten = torch._utils._unflatten_dense_tensors  # views of a vector, shaped like a list
is_view = torch.Tensor._is_view
in_functorch_transform = torch._C._are_functorch_transforms_active
DispatchMode: Any = TorchDispatchMode  # which sees every operator, beneath autograd


def arguments_of(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of one call of an aten operator, by name and with their defaults."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False))
    return {argument.name: argument.default_value for argument in declared} | given | kwargs


@contextmanager
def without_our_function_modes() -> Iterator[None]:
    """Keep a block's calls from the `TorchFunctionMode`s that sparkopt has entered around it."""
    with ExitStack() as stack:
        while type(torch.overrides._get_current_function_mode()).__module__.startswith("sparkopt."):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    tables: Any = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((tables[0] or {}).values()), list((tables[1] or {}).values())


# Modules

BatchNorm = _BatchNorm  # the base of those for each number of dimensions
_HOOK_ATTRIBUTES = [name for name in vars(nn.Module()) if "hook" in name]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def buffer_table(module: nn.Module) -> Any:
    """The module's own mapping of its buffers, which has those that are None too."""
    return vars(module)["_buffers"]


def hook_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name in _HOOK_ATTRIBUTES if name in vars(module)}


def hook_ids(module: nn.Module) -> list[int]:
    """Each was given out by a counter of the process that registered the hook."""
    tables = (table for table in hook_attributes(module).values() if isinstance(table, dict))
    return [key for table in tables for key in table if isinstance(key, int)]


def remove_forward_hooks(module: nn.Module, defined_in: str) -> None:
    for key, hook in list(module._forward_hooks.items()):
        if type(hook).__module__ == defined_in:
            del module._forward_hooks[key], module._forward_hooks_with_kwargs[key]


def inject_parametrizations(module: Any) -> None:
    """Give an unpickled module the class and the properties that `parametrize` made for it."""
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


# torch.compile


def without_compiled_wrapper(module: nn.Module) -> nn.Module:
    """The module of which `torch.compile` made this one, or else itself."""
    return module.get_submodule("_orig_mod") if "dynamo_ctx" in vars(module) else module


def compile_arguments(compiled: Any) -> dict[str, Any] | None:
    """Those that made this function or wrapper, or compiled this module in place. Else None."""
    if isinstance(compiled, nn.Module):
        is_wrapper = without_compiled_wrapper(compiled) is not compiled
        compiled = vars(compiled).get("forward" if is_wrapper else "_compiled_call_impl")
    if not inspect.isfunction(compiled) or "_torchdynamo_orig_callable" not in vars(compiled):
        return None
    cells = dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True))
    backend = cells["callback"].cell_contents if "callback" in cells else None
    while backend is not None:
        if isinstance(backend, torch._TorchCompileInductorWrapper):
            return {"options": backend.config, "dynamic": backend.dynamic}
        if isinstance(backend, torch._TorchCompileWrapper):
            return {"backend": backend.compiler_fn, "dynamic": backend.dynamic, **backend.kwargs}
        links = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")  # the second is older
        backend = getattr(backend, links[0], None) or getattr(backend, links[1], None)
    return None


def uncompiled_function(compiled: Any) -> Any:
    return compiled._torchdynamo_orig_callable


def graph_break() -> None:
    torch._dynamo.graph_break()


def uncompile(module: Any) -> nn.Module:
    """Gives the module whose code was compiled. A wrapper stays, since it is in all the names."""
    inner = without_compiled_wrapper(module)
    if inner is module:
        module._compiled_call_impl = None
    else:
        module.forward = inner.__call__
    return inner


def compile_in_own_frame(module: Any, arguments: dict[str, Any]) -> None:
    """`module.compile()` for torch's own modules, in whose code the compiler does not start."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # each code object may be compiled only a few times
    module._compiled_call_impl = torch.compile(call, **arguments)


# Optimizers

fused_sgd_: Any = getattr(torch, "_fused_sgd_", None)
HOOK_PREFIX = "_optimizer_"  # of the attributes in which an optimizer keeps its hooks
_CAPTURE_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")


def step_hooks(optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks of `register_step_pre_hook`, and those of `register_step_post_hook`."""
    tables = (getattr(optimizer, f"{HOOK_PREFIX}step_{when}_hooks", {}) for when in ("pre", "post"))
    before, after = (list(table.values()) for table in tables)
    return before, after


def global_step_hooks() -> list[Any]:
    """The user's hooks on every optimizer. torch's profiler may have one of its own."""
    hooks = *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("torch.")]


def skip_capture_checks(optimizer: Optimizer) -> None:
    """In torch 2.13 they open a context on GPU 0, wherever the parameters are."""
    vars(optimizer).update(dict.fromkeys(_CAPTURE_CHECKS, lambda: None))


def mark_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that the optimizer has not stepped."""
    optimizer._opt_called = True
    if hasattr(optimizer, "_step_count"):
        optimizer._step_count = max(optimizer._step_count, 1)


# Devices


def get_flag(name: str) -> Any:
    return getattr(torch._C, f"_get_{name}")()


def set_flag(name: str, value: Any) -> None:
    getattr(torch._C, f"_set_{name}")(value)


def empty_pinned_cache() -> None:
    if hasattr(torch._C, "_host_emptyCache"):  # torch 2.3 lacks it
        torch._C._host_emptyCache()


def uncached_device_count() -> int:
    return torch._C._cuda_getDeviceCount()


def nvml_uuids() -> list[str]:
    """Of all the GPUs in this machine or container, whatever CUDA_VISIBLE_DEVICES says."""
    try:
        return torch.cuda._raw_device_uuid_nvml() or []
    except OSError:  # there is no NVML
        return []


def nvml_index(index: int) -> int:
    return torch.cuda._get_nvml_device_index(index)


# fully_shard


def sharded_parameters(block: Any) -> list[Any]:
    """torch's record of each, in the order of its exchanges.

    sparkopt reads its `sharded_param` and its `unsharded_param`.
    """
    return [p for group in block._get_fsdp_state()._fsdp_param_groups for p in group.fsdp_params]


def finish_backward(root: Any) -> None:
    """What torch has autograd call at the end of a backward pass."""
    root._get_fsdp_state()._root_post_backward_final_callback()


padded_shard = attrgetter("_sharded_param_data")  # of a record; it is flat


def keep_shard_in(record: Any, memory: Tensor) -> None:
    """Move the shard to the start of a vector. Its padding, which is only read, is what follows."""
    shard = record.sharded_param._local_tensor
    record.sharded_param._local_tensor = memory[: shard.numel()].view(shard.shape).copy_(shard)
    record._sharded_param_data = memory[: len(padded_shard(record))]


# Process groups that are not the default one


def gloo_backend(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._timeout, options._devices = timeout, [backend.create_device(hostname=address)]
    return backend(store, rank, size, options)


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def shut_down_nccl(backend: Any) -> None:
    """For torch 2.3, which lacks `abort`."""
    backend._shutdown()
