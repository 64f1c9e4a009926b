"""Each worker's local state. Workers that can reach the checkpoint write theirs in parallel."""

import re
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from sparkopt.checkpoint.format import to_tree
from sparkopt.checkpoint.parts import Checksums, Parts
from sparkopt.checkpoint.tensor_files import StoredTensor
from sparkopt.params.state import LocalState, Shards, State
from sparkopt.storage.folders import Folder

_SHARDS = re.compile(r"(?P<part>worker-(?P<worker>\d+)-(?P<kind>\w+))\.json")
_READERS = 8


class LocalStates:
    def __init__(self) -> None:
        self._reachable = True  # False once no worker could write to the folder

    def write(self, parts: Parts, state: State) -> None:
        """What a worker could not write passes through the driver, one worker at a time."""
        written: list[Checksums | None] = [None] * state.workers
        if state.at_workers is not None and self._reachable and not parts.folder.needs_jvm:
            # The same path may be another folder on a worker's machine, so it must find this file.
            token = f"token-{uuid.uuid4().hex}"
            parts.folder.write(token, b"")
            written = state.at_workers(partial(_try_write, parts.folder, token))
            parts.folder.delete(token)
            self._reachable = any(written)
        for worker, checksums in enumerate(written):
            parts.checksums |= checksums or _write(parts.folder, worker, state.local(worker))


def part_name(worker: int) -> str:
    return f"worker-{worker}"


def open_shards(parts: Parts, run: Mapping[str, Any], verifies: bool = False) -> Shards:
    """The whole tensors, lazily, of a fully sharded model. It is empty for any other."""
    found, shards = filter(None, map(_SHARDS.fullmatch, parts.checksums)), Shards()
    names = sorted(found, key=lambda name: int(name["worker"]))
    with ThreadPoolExecutor(1 if parts.folder.needs_jvm else _READERS) as threads:
        trees = threads.map(lambda name: parts.open(name["part"], verifies), names)
        for name, tree in zip(names, trees, strict=True):
            tensors = shards.setdefault(name["kind"], {})
            for key, rows in tree.items():
                shape = run["identity"]["shapes"][key[0] if name["kind"] == "optimizer" else key]
                whole = tensors.setdefault(key, StoredTensor(tuple(shape), rows.dtype, []))
                whole.pieces += rows.pieces
    return shards


def _try_write(folder: Folder, token: str, worker: int, state: LocalState) -> Checksums | None:
    with suppress(OSError):
        folder.read(token)
        return _write(folder, worker, state)
    return None


def _write(folder: Folder, worker: int, state: LocalState) -> Checksums:
    parts = Parts(folder)
    if isinstance(state, Shards):  # apart, so that a reader of the weights can leave the rest
        for kind, tensors in state.items():
            parts.write(f"{part_name(worker)}-{kind}", tensors)
    else:
        parts.write(part_name(worker), to_tree(state))
    return parts.checksums
