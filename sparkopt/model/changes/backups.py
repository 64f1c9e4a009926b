"""Taking back what passes do to a model's tensors and extra state."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

from torch import Tensor

from sparkopt.model.changes.fingerprints import (
    LARGE,
    Fingerprint,
    checksum,
    moved_late_error,
    stamp,
)
from sparkopt.model.changes.snapshots import MOST_COPIED, write_unseen
from sparkopt.model.named_state import NamedState, detached, is_extra_state

Rebuild = Callable[[], NamedState]
"""Gives another copy of the model, as it was at the start."""


class Backups:
    """What is known to move is copied for each pass, so that a GPU need not be waited for.

    The rest is copied once, to the host, and put back only if its fingerprint has changed. A
    large model that can be built again is not copied at all.
    """

    def __init__(
        self, state: NamedState, trained: Collection[str], rebuild: Rebuild | None
    ) -> None:
        self._state, self._trained, self._rebuild = state, trained, rebuild
        self._copies: dict[str, tuple[Fingerprint, Tensor | None]] = {}
        self._seen_moving: set[str] = set()

    @contextmanager
    def undone(
        self, shared: Iterable[str], watched: Iterable[str], is_early: bool
    ) -> Iterator[None]:
        """The `shared` state is expected to move, and the `watched` tensors are not."""
        state, moving = self._state, {*shared, *self._seen_moving}
        extra = {name: copy.deepcopy(state.get(name)) for name in filter(is_extra_state, moving)}
        self._back_up(watched, moving, is_early)
        tables = [dict(table.items()) for table in state.buffer_tables]
        # A buffer that has no backup has moved, or has been made since the round began.
        tensors = {*map(state.get, moving - extra.keys()), *chain(*map(dict.values, tables))}
        tensors -= {None, *map(state.get, self._copies)}
        copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
        try:
            yield
        finally:
            for table, before in zip(state.buffer_tables, tables, strict=True):
                _restore_table(table, before)
            write_unseen(copies)
            state.set_each(extra)
            self._restore(is_early)

    def __len__(self) -> int:
        return len(self._copies)

    def discard(self, name: str) -> None:
        self._copies.pop(name, None)

    def free_if_large(self) -> None:
        if not self._fit_in_memory(self._copies):
            self._copies.clear()

    def _back_up(self, watched: Iterable[str], moving: Collection[str], is_early: bool) -> None:
        """Of a large model, only what moves in the first rounds can be taken back later."""
        # Local steps keep a write to trained weights.
        trained = self._trained if is_early and self._fit_in_memory(self._trained) else ()
        names = [name for name in (*watched, *trained) if name not in moving]
        keeps_large = (is_early and self._rebuild is None) or self._fit_in_memory(names)
        before, self._copies = self._copies, {}
        for name in names:
            if (tensor := self._state.get(name)) is not None:
                was, values = before.pop(name, (None, None))
                keeps = keeps_large or tensor.numel() < LARGE
                if was is None or (keeps and values is None) or was.differs_from(tensor, is_early):
                    was, values = Fingerprint.of(tensor), detached(tensor) if keeps else None
                self._copies[name] = was._replace(stamp=stamp(tensor)), values if keeps else None

    def _restore(self, by_value: bool) -> None:
        rebuilt = self._rebuild and cache(self._rebuild)
        for name, (was, values) in list(self._copies.items()):
            if was.differs_from(tensor := self._state.get(name), by_value):
                if values is None:
                    values = rebuilt().get(name) if rebuilt else None
                    if values is None or checksum(values) != was.checksum:
                        raise moved_late_error(name)
                write_unseen([(tensor, values)])
                self._seen_moving.add(name)
                del self._copies[name]

    def _fit_in_memory(self, names: Iterable[str]) -> bool:
        tensors = (tensor for tensor in map(self._state.get, names) if tensor is not None)
        return sum(tensor.numel() * tensor.itemsize for tensor in tensors) <= MOST_COPIED


def _restore_table(table: Any, before: Mapping[str, Tensor | None]) -> None:
    """Key by key, which is all that TorchScript allows."""
    for key in dict(table.items()).keys() - before.keys():
        del table[key]
    for key, buffer in before.items():
        table[key] = buffer
