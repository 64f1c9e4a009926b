"""Loading a replica's untrained state, and reporting how a round's passes have moved it.

The state in the global model is compared at every round. All the rest, such as frozen parameters
and plain attributes, is only watched, and joins the global model once it moves.
"""

import operator
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor

from sparkopt.devices.transfers import upload
from sparkopt.errors import WorkerError
from sparkopt.model.changes.attributes import Attributes
from sparkopt.model.changes.backups import Backups, Rebuild
from sparkopt.model.changes.fingerprints import Fingerprint, moved_late_error, stamp
from sparkopt.model.changes.snapshots import LONG, Snapshot, items_of
from sparkopt.model.changes.values import described
from sparkopt.model.global_model import (
    GlobalModel,
    by_kind,
    drift_origin,
    flat_values,
    is_beside_attribute,
    length_of,
)
from sparkopt.model.named_state import NamedState, detached, is_plain, same
from sparkopt.model.totals import UNSHARED, Drift, SideEffects
from sparkopt.params.state import ATTRIBUTE

_FIRST_ROUNDS = 3  # in which everything is compared by value
_INTERVAL_PER_COST = 500  # later comparisons take 0.2% of the time


class ChangeTracker:
    """A round calls `load`, runs its passes, and calls `drift`."""

    def __init__(
        self, state: NamedState, trained: Collection[str], rebuild: Rebuild | None = None
    ) -> None:
        self._state = state
        self._ignored = set(trained)  # and later the caches, and what the global model has
        self._watched: dict[str, Fingerprint] = {}
        self._moved: set[str] = set()  # the tensors that were watched, and have been reported
        self._backups = Backups(state, trained, rebuild)
        self._quick_check = QuickCheck()
        self._is_loaded = False
        self._rounds = 0
        self._compared_in_round = 0
        self._compare_at = 0.0

    @property
    def drift_lengths(self) -> list[int]:
        """Of the two parts of a `Drift`."""
        return list(map(length_of, by_kind(self._model.buffers.values())))

    def can_load(self, model: GlobalModel) -> bool:
        """False if something has moved here whose earlier value `model` does not have."""
        held = (model.buffers, model.extras, model.caches)
        attributes = self._attributes.shared_or_cached if self._is_loaded else ()
        return all(any(name in part for part in held) for name in (*self._moved, *attributes))

    def load(self, model: GlobalModel) -> None:
        self._model, state = model, self._state
        if not self._is_loaded:  # and no sooner, since an algorithm may add hooks to the modules
            self._attributes = Attributes(state, model, self._quick_check)
            extra = state.extra_states().items()
            self._constants = {name: described(v) for name, v in extra if not is_plain(v)}
        if model.buffers:
            state.set_buffers(model.buffers)
        attributes = self._attributes
        if attributes.sent != []:
            attributes.rewind()
        attributes.model, attributes.sent = model, None
        if model.extras or model.caches:
            attributes.load_extras()
        self._extras = {
            n: value for n, value in model.extras.items() if not n.startswith(ATTRIBUTE)
        }
        for name in (*model.buffers, *self._extras):
            self._watched.pop(name, None)
            self._backups.discard(name)
            self._ignored.add(name)
        if not self._is_loaded:
            self._is_loaded = True
            self._buffer_views = [table.values() for table in state.buffer_tables]
            self._buffer_types: list[type] = []
            self.accept_watched()

    def drift(self, side_effects: SideEffects, ends_epoch: bool) -> Drift:
        """This worker's term of the buffers' mean drift. Other changes go into `side_effects`."""
        self._rounds += 1
        if self._rounds == _FIRST_ROUNDS:
            self._backups.free_if_large()
        if not side_effects.share:
            return Drift()
        attributes, is_early = self._attributes, self._rounds <= _FIRST_ROUNDS
        attributes.sent = []
        if is_early or ends_epoch or attributes.active or not self._quick_check.passes():
            side_effects.changes |= attributes.changes(is_early, ends_epoch)
        for name, description in self._constants.items():
            if not same(described(self._state.get(name)), description):
                raise _not_plain_error(name)
        for name, agreed in self._extras.items():
            if not same(value := self._state.get(name), agreed):
                self._report(name, value, agreed, side_effects)
        self._find_moved(side_effects, by_value=is_early or ends_epoch)
        return self._drift_of_buffers(side_effects)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Take back what the block's forward passes change, for passes that will be run again."""
        is_validating = (
            bool(self._backups) and not self._state.modules[""].training
        )  # past one batch
        is_early = self._rounds < _FIRST_ROUNDS and not is_validating
        shared = (*self._model.buffers, *self._extras)
        with (
            self._attributes.undone(is_early),
            self._backups.undone(shared, self._watched, is_early),
        ):
            yield

    def free_large_backups(self) -> None:
        self._backups.free_if_large()

    def accept_watched(self) -> None:
        """Take the watched tensors as they are now for unmoved."""
        self._watched = {name: Fingerprint.of(tensor) for name, tensor in self._unshared().items()}
        self._attributes.check_caches()

    def _drift_of_buffers(self, side_effects: SideEffects) -> Drift:
        counters, floats = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
        for name, agreed in self._model.buffers.items():
            value = self._state.get(name)
            if value is None or value.shape != agreed.shape:
                self._report(name, value, agreed, side_effects)
                value = agreed
            (floats if agreed.is_floating_point() else counters).append((value, agreed))
        return Drift(_drift(counters, side_effects.share), _drift(floats, side_effects.share))

    def _report(self, name: str, value: Any, agreed: Any, side_effects: SideEffects) -> None:
        """Send a new value, unless it is one that the workers cannot agree on."""
        if not is_plain(value):
            raise _not_plain_error(name)
        resized = getattr(value, "shape", None) != getattr(agreed, "shape", None)
        if resized and self._is_cache(name, side_effects):
            side_effects.changes[name] = UNSHARED
            self._moved.discard(name)
        else:
            side_effects.changes[name] = detached(value)

    def _is_cache(self, name: str, side_effects: SideEffects) -> bool:
        """One whose length is in a shared attribute must be shared with it."""
        shared = (n for n, value in side_effects.changes.items() if value is not UNSHARED)
        return self._state.is_cache(name) and not is_beside_attribute(name, shared)

    def _find_moved(self, side_effects: SideEffects, by_value: bool) -> None:
        """Most rounds examine only the watched tensors whose stamp has changed."""
        began_at = time.monotonic()
        types = list(map(type, chain.from_iterable(self._buffer_views)))
        has_new_buffer, self._buffer_types = types != self._buffer_types, types
        is_due = bool(self._watched) and began_at >= self._compare_at
        by_value = by_value or has_new_buffer or is_due
        if by_value:
            suspects = self._unshared()
        else:
            current = ((name, self._state.get(name)) for name in self._watched)
            suspects = {n: t for n, t in current if t is None or stamp(t) != self._watched[n].stamp}
        for name, tensor in suspects.items():
            self._examine(name, tensor, side_effects)
        if by_value:
            self._compared_in_round = self._rounds
            now = time.monotonic()
            self._compare_at = now + _INTERVAL_PER_COST * (now - began_at)

    def _examine(self, name: str, tensor: Tensor | None, side_effects: SideEffects) -> None:
        before = self._watched.pop(name, None)
        reshaped = tensor is None or before is None or tensor.shape != before.shape
        if reshaped and self._is_cache(name, side_effects):
            self._ignored.add(name)  # which each worker sizes for its own rows
            return
        if tensor is not None and before is not None:
            if (now := Fingerprint.of(tensor)).checksum == before.checksum:
                self._watched[name] = now
                return
            if now.stamp == before.stamp and self._compared_in_round < self._rounds - 1:
                raise moved_late_error(name)
        side_effects.changes[name] = detached(tensor)
        self._moved.add(name)

    def _unshared(self) -> dict[str, Any]:
        names = (*self._state.parameters, *self._state.buffers())
        return {name: self._state.get(name) for name in names if name not in self._ignored}


class QuickCheck:
    """Tells by a few loops that run in C that some objects' plain attributes are as they were."""

    def watch(self, owners: Iterable[Any], snapshots: Sequence[Snapshot]) -> None:
        """The `snapshots` are those of the owners' attributes."""
        attributes = list(map(vars, owners))
        inside = [container for snapshot in snapshots for container, _ in snapshot.containers]
        self._containers = attributes + inside
        self._views = list(map(items_of, attributes + [c for c in inside if len(c) <= LONG]))
        self._lengths, self._items = list(map(len, self._containers)), list(chain(*self._views))
        self._numeric = [snapshot for snapshot in snapshots if snapshot.tensors or snapshot.arrays]

    def passes(self) -> bool:
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._views), self._items))
            and not any(snapshot.is_written(by_value=False) for snapshot in self._numeric)
        )


def _drift(pairs: list[tuple[Tensor, Tensor]], share: float) -> Tensor | None:
    """Each pair has a buffer's value, and the one that the round began with."""
    if not pairs:
        return None
    now, before = map(list, zip(*pairs, strict=True))
    values = flat_values(now)
    return values.sub_(upload(drift_origin(before), values.device)).mul_(share)


def _not_plain_error(name: str) -> WorkerError:
    return WorkerError(
        f"{name!r} changes in training, but can be neither kept in step across the workers nor "
        "stored; return only tensors, numbers, strings, lists and dicts from get_extra_state."
    )
