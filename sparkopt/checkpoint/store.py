"""A folder of checkpoints, each a folder of whole files and a manifest that is written last.

docs/recovery.md describes the format.
"""

import hashlib
import json
import logging
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from sparkopt.checkpoint import tensor_tree
from sparkopt.checkpoint.format import local_from_tree, to_tree, update_from_tree
from sparkopt.checkpoint.storage import Folder
from sparkopt.errors import CheckpointError
from sparkopt.worker.state import LocalState, State

logger = logging.getLogger("sparkopt")

FORMAT_VERSION = 2
_MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d{10})")
_SUFFIXES = (".json", ".safetensors")


@dataclass
class Checkpoint:
    run: dict[str, Any]  # what the driver's loop owns
    state: State  # what the engine owns


class _Damaged(Exception):
    pass


class Checkpoints:
    """The checkpoints of one run, of which the newest `keep` are kept.

    No lock can be trusted on an object store, or after a crash. So a writer knows each checkpoint
    by its manifest, and moves to a folder of its own when it finds another writer's.
    """

    def __init__(self, uri: Any, keep: int) -> None:
        self._uri, self._keep = uri, keep
        self._inherited: set[bytes] | None = None  # the manifests that were there at `claim`
        self._own: set[bytes] = set()
        with self._storage("open"):
            self.folder = Folder(uri)

    def claim(self) -> None:
        """Check that the folder can be written, and take what it holds for this run's past."""
        with self._storage("write to"):
            self.folder.write("write-test", b"")
            self.folder.delete("write-test")
            self._inherited = set(self._manifests().values())

    def write(self, step: int, checkpoint: Checkpoint) -> None:
        name, state = _name(step), checkpoint.state
        checksums: dict[str, str] = {}

        def write_part(part: str, tree: Any) -> None:
            try:
                contents = tensor_tree.encode(tree)
            except TypeError as error:
                raise CheckpointError(
                    f"The state cannot be saved without pickle: {error}."
                ) from None
            for suffix, content in zip(_SUFFIXES, contents, strict=True):
                (self.folder / name).write(part + suffix, content)
                checksums[part + suffix] = _checksum(content)

        with self._storage("write to"), ExitStack() as undo:
            self._avoid_other_writers()
            self.folder.delete(name)  # what a crash left of this step
            undo.callback(self.folder.delete, name)  # half a checkpoint only takes up space
            write_part("model", state.tensors)
            write_part("update", {"update": to_tree(state.update), "velocity": state.velocity})
            write_part("run", checkpoint.run | {"local_states": state.workers})
            for worker in range(state.workers):
                write_part(f"worker-{worker}", to_tree(state.local(worker)))
            manifest = {"format_version": FORMAT_VERSION, "sha256": checksums}
            content = json.dumps(manifest, indent=1).encode()
            self._own.add(content)
            (self.folder / name).write(_MANIFEST, content)
            undo.pop_all()
            self._prune(step)

    def newest(self, own: bool = False) -> Checkpoint | None:
        """The newest checkpoint that is whole; with `own`, of those that this object wrote."""
        if own and not self._own:
            return None
        with self._storage("read"):
            steps = self._steps()
            if own:
                steps = [step for step, text in self._manifests().items() if text in self._own]
            for step in steps:
                folder = self.folder / _name(step)
                try:
                    return _read(folder)
                except (_Damaged, FileNotFoundError) as error:
                    logger.warning("Passing over the damaged checkpoint %s: %s", folder, error)
        return None

    def _steps(self) -> list[int]:
        matches = map(_NAME.fullmatch, self.folder.names())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _manifests(self) -> dict[int, bytes]:
        """By step, the newest first."""
        found = {}
        for step in self._steps():
            with suppress(FileNotFoundError):
                found[step] = (self.folder / _name(step)).read(_MANIFEST)
        return found

    def _avoid_other_writers(self) -> None:
        if (
            self._inherited is None
            or set(self._manifests().values()) <= self._inherited | self._own
        ):
            return
        shared, self.folder = self.folder, self.folder / f"run-{uuid.uuid4().hex[:8]}"
        logger.warning(
            "Another run is writing checkpoints to %s, so this one's go to %s from now on; give "
            "each run its own checkpoint_dir.",
            shared,
            self.folder,
        )

    def _prune(self, newest: int) -> None:
        kept = 0
        for name in (_name(step) for step in self._steps() if step <= newest):
            if kept < self._keep and _MANIFEST in (self.folder / name).names():
                kept += 1
            else:
                self.folder.delete(name)

    @contextmanager
    def _storage(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Cannot {action} {self._uri} ({error}); check `checkpoint_dir`, its permissions "
                "and its free space."
            ) from error


def _name(step: int) -> str:
    return f"step-{step:010d}"


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read(folder: Folder) -> Checkpoint:
    if _MANIFEST not in folder.names():
        raise _Damaged("it was not written to the end")
    try:
        manifest = json.loads(folder.read(_MANIFEST))
        version = int(manifest["format_version"])
        checksums = dict(manifest["sha256"]) if version <= FORMAT_VERSION else {}
    except (ValueError, KeyError, TypeError):
        raise _Damaged("its manifest cannot be read") from None
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {version}, and this sparkopt reads up to "
            f"{FORMAT_VERSION}; upgrade sparkopt, or use another checkpoint_dir."
        )

    def verified(part: str) -> list[bytes]:
        contents = [folder.read(part + suffix) for suffix in _SUFFIXES]
        for suffix, content in zip(_SUFFIXES, contents, strict=True):
            if _checksum(content) != checksums.get(part + suffix):
                raise _Damaged(f"{part}{suffix} does not match its checksum")
        return contents

    def part(name: str) -> Any:
        return tensor_tree.decode(*verified(name))

    run, update = part("run"), part("update")
    workers = run.pop("local_states")
    for worker in range(workers):
        verified(f"worker-{worker}")

    def local(worker: int) -> LocalState:
        try:
            return local_from_tree(part(f"worker-{worker}")) if workers else None
        except (_Damaged, OSError) as error:
            raise CheckpointError(
                f"The checkpoint {folder} changed while in use ({error}); give each run its own "
                "checkpoint_dir."
            ) from None

    shards = update_from_tree(update["update"])
    return Checkpoint(run, State(part("model"), shards, update["velocity"], workers, local))
