"""The modules of a fully sharded model whose weights are gathered together."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from sparkopt.compat.transformers_internals import blocks_named_by

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Those that transformers names, the members of lists, and repeated parts. Inner ones first.

    The model itself comes last. It gathers all other weights, such as tied ones, for a whole pass.
    """
    named, uses = blocks_named_by(model), _uses(model)

    def below(parent: nn.Module) -> Iterator[nn.Module]:
        kinds = Counter(map(type, parent.children()))
        for child in parent.children():
            # A single layer's weights are often read by its parent, as in attention.
            is_repeated = kinds[type(child)] > 1 and any(child.children())
            is_member = is_repeated or isinstance(parent, _CONTAINERS)
            is_member = is_member and not isinstance(child, _CONTAINERS)
            own = _uses(child)
            is_block = (is_member or child in named) and _is_called(child)
            is_block = is_block and bool(own) and all(uses[key] == n for key, n in own.items())
            if not (is_block and (child in named or kinds[type(child)] > 1)):
                yield from below(child)
            if is_block:
                yield child

    return [*dict.fromkeys(below(model)), model]


def _uses(module: nn.Module) -> Counter[int]:
    """By how many names the module knows each of its parameters."""
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
