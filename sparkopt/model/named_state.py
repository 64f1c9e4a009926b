"""The parameters, buffers, extra state and plain attributes of the user's modules, by name."""

import copy
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkopt.compat.torch_internals import BatchNorm, buffer_table, is_persistent
from sparkopt.devices.transfers import copy_each
from sparkopt.params.state import ATTRIBUTE

ABSENT = ...  # the value of a plain attribute that has not been set
COUNTER = "num_batches_tracked"  # batch norm's integer buffer, which moves at every step
_EXTRA = "_extra_state"  # its name in a state_dict
_LIKE_LISTS = list | set | deque
_NOT_THE_USERS = sys.stdlib_module_names | {"torch", "numpy", "pyspark", "py4j", "sparkopt"}


class NamedState:
    """The names are those of the model's state_dict. Another root's begin with its prefix."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self._roots = roots
        self.modules = {
            name: module
            for prefix, root in roots.items()
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        }
        self.parameters = self._distinct("named_parameters")
        distinct = self.buffers()
        self._aliases = {  # buffers that begin as another's tensor
            f"{path}.{name}".lstrip(".")
            for path, module in self.modules.items()
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        } - distinct.keys()

    @cached_property
    def owners(self) -> dict[str, Any]:
        """The modules, and the user's other objects that they hold, such as a schedule.

        A transform is left out, since it runs ahead of the steps.
        """
        modules = self.modules.items()
        found = [(path, module) for path, module in modules if not path.startswith("<transform>")]
        owners: dict[int, tuple[str, Any]] = {}
        for path, owner in found:  # which grows
            if id(owner) not in owners and not isinstance(owner, torch.jit.ScriptModule):
                owners[id(owner)] = path, owner
                held = vars(owner).items()
                found += [(f"{path}.{k}".lstrip("."), v) for k, v in held if _is_users_object(v)]
        return dict(owners.values())

    def buffers(self) -> dict[str, Tensor]:
        """As they are now, since a forward pass may replace one or add one."""
        return self._distinct("named_buffers")

    @cached_property
    def buffer_tables(self) -> list[Any]:
        """One for each distinct module."""
        return list(map(buffer_table, dict.fromkeys(self.modules.values())))

    def extra_states(self) -> dict[str, Any]:
        """The value of each module's `get_extra_state`."""
        owners = {
            module: f"{name}.{_EXTRA}".lstrip(".")
            for name, module in reversed(self.modules.items())
            if has_extra_state(module)
        }
        return {name: self.get(name) for name in reversed(owners.values())}

    def persistent_buffers(self) -> dict[str, Tensor]:
        """The model's buffers that its state_dict holds."""
        stored = self._roots[""].state_dict().keys()
        return {name: buffer for name, buffer in self.buffers().items() if name in stored}

    def is_cache(self, name: str) -> bool:
        """Whether it is a buffer that no state_dict holds."""
        path, _, attribute = name.rpartition(".")
        return not is_persistent(self.modules[path], attribute)

    def get(self, name: str) -> Any:
        path, attribute = path_and_key(name)
        if name[0] == ATTRIBUTE:
            return vars(self.owners[path]).get(attribute, ABSENT)
        module = self.modules[path]
        return module.get_extra_state() if attribute == _EXTRA else getattr(module, attribute, None)

    def keep_counters_on_host(self) -> None:
        """On a GPU each would cost a launch in every pass, and a wait to be read."""
        for module in self.modules.values():
            if isinstance(module, BatchNorm) and module.num_batches_tracked is not None:
                module.num_batches_tracked = module.num_batches_tracked.cpu()

    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        """`set` for each, with those that only need copying done together."""
        pairs = []
        for name, value in values.items():
            buffer = None if name in self._aliases else self.get(name)
            if buffer is not None and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
                pairs.append((buffer, value))
            else:
                self.set(name, value)
        copy_each(pairs)

    def set_each(self, values: Mapping[str, Any]) -> None:
        """Extra state comes last, since it has the last word on the attributes that it covers."""
        made: dict[int, Any] = {}
        for name in sorted(values, key=is_extra_state):
            if name.startswith(ATTRIBUTE):
                self._set_attribute(name, values[name], made)
            else:
                self.set(name, values[name])

    def _set_attribute(self, name: str, value: Any, made: dict[int, Any]) -> None:
        """A container keeps its identity, since a hook may hold it. Tied tensors stay tied."""
        (path, key), current = path_and_key(name), self.get(name)
        attributes, device = vars(self.owners[path]), self._device
        fresh = detached(value, _device_of(current) if isinstance(current, Tensor) else device)
        if isinstance(current, Tensor) and same(made.setdefault(id(current), fresh), fresh):
            fresh = made[id(current)]
        if value is ABSENT:
            attributes.pop(key, None)
        elif any(isinstance(current, k) and isinstance(value, k) for k in (dict, _LIKE_LISTS)):
            refill(current, fresh)
        else:
            attributes[key] = fresh

    @property
    def _device(self) -> torch.device:
        return next(p for root in self._roots.values() for p in root.parameters()).device

    @torch.no_grad()
    def set(self, name: str, value: Any) -> None:
        """Copy `value` in. A tensor keeps its identity, even if it takes another shape."""
        path, _, attribute = name.rpartition(".")
        module = self.modules[path]
        if attribute == _EXTRA:
            if not same(current := module.get_extra_state(), value):
                module.set_extra_state(detached(value, _device_of(current)))
            return None
        current = getattr(module, attribute, None)
        if current is None or value is None or name in self._aliases:
            self._aliases.discard(name)
            fresh = None if value is None else value.to(self._device, copy=True)
            if hasattr(module, attribute):
                return setattr(module, attribute, fresh)
            return module.register_buffer(attribute, fresh)
        is_same_kind = current.is_floating_point() == value.is_floating_point()
        dtype = current.dtype if is_same_kind else value.dtype
        if (current.shape, current.dtype) == (value.shape, dtype):
            current.copy_(value)
        else:
            current.data = value.to(current.device, dtype, copy=True)
        return None

    def _distinct(self, method: str) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {}
        for prefix, root in self._roots.items():
            for name, tensor in getattr(root, method)(prefix):
                names.setdefault(tensor, name)
        return {name: tensor for tensor, name in names.items()}


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Put every module back in its mode afterwards, through `train`, which a layer may override."""
    before = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in before.items():  # a parent comes before its children
            if module.training != training:
                module.train(training)


@cache
def path_and_key(name: str) -> tuple[str, str]:
    path, _, key = name.removeprefix(ATTRIBUTE).rpartition(".")
    return path, key


def refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def address_of(tensor: Tensor) -> int:
    """Or 0, if it has no ordinary memory."""
    try:
        return tensor.data_ptr()
    except (RuntimeError, ValueError):  # sparse, or still lazy
        return 0


def _is_users_object(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    is_users = package not in _NOT_THE_USERS or type(value) is SimpleNamespace
    is_object = is_users and not isinstance(value, type | Tensor)
    return is_object and type(getattr(value, "__dict__", None)) is dict


def has_extra_state(module: nn.Module) -> bool:
    methods = ("get_extra_state", "set_extra_state")
    overrides = all(getattr(type(module), m) is not getattr(nn.Module, m) for m in methods)
    return overrides and not isinstance(module, torch.jit.ScriptModule)


def is_extra_state(name: str) -> bool:
    return name.endswith(_EXTRA) and not name.startswith(ATTRIBUTE)


def is_plain(value: Any) -> bool:
    """Whether `value` holds only tensors and plain data, so that a checkpoint can store it."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | str | Tensor)


def detached(value: Any, device: torch.device | str = "cpu") -> Any:
    """A copy of a plain value, with its tensors on `device`."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = detached(item, device)
        return copied
    if type(value) in (list, tuple):
        return type(value)(detached(item, device) for item in value)
    return copy.copy(value)


def _device_of(value: Any) -> torch.device | str:
    """That of the first tensor in `value` which is not on the CPU."""
    if isinstance(value, Mapping | list | tuple):
        devices = map(_device_of, value.values() if isinstance(value, Mapping) else value)
        return next((device for device in devices if device != "cpu"), "cpu")
    return value.device if isinstance(value, Tensor) and not value.is_cpu else "cpu"


def same(first: Any, second: Any) -> bool:
    """Whether two plain values are equal, with NaN equal to itself."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.dtype == second.dtype and np.array_equal(first, second, equal_nan=True)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
            return False
        if first.layout != torch.strided:
            entries = (tensor.to_sparse().coalesce() for tensor in (first, second))
            return same(*((sparse.indices(), sparse.values()) for sparse in entries))
        second = second.to(first.device)
        return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return type(first) is type(second) and repr(first) == repr(second)
