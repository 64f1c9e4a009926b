"""A run's checkpoints. Each is a subfolder, which is complete once its manifest is written.

docs/recovery.md describes the format.
"""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from sparkopt.checkpoint.format import (
    Checkpoint,
    local_from_tree,
    to_tree,
    update_from_tree,
    upgrade,
)
from sparkopt.checkpoint.frozen import FrozenParts, open_frozen, read_frozen
from sparkopt.checkpoint.local_states import LocalStates, open_shards, part_name
from sparkopt.checkpoint.parts import Parts
from sparkopt.checkpoint.tensor_files import Damaged
from sparkopt.errors import CheckpointError
from sparkopt.params.state import ATTRIBUTE, LocalState, State
from sparkopt.spark.redaction import redact
from sparkopt.storage.folders import Folder

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

logger = logging.getLogger("sparkopt")

FORMAT_VERSION = 3
_MANIFEST, _TREES = "manifest.json", ("run", "update", "model")
_NAME = re.compile(r"step-(\d{10})")


class Checkpoints:
    """The checkpoints of one run, of which the newest `keep` are kept.

    No lock can be trusted on an object store, or after a crash. So a writer remembers the manifests
    that it found and wrote, and moves to a new subfolder if any other appears.
    """

    def __init__(self, uri: Any, keep: int, spark: "SparkSession | None" = None) -> None:
        self._shown, self._keep = redact(os.fspath(uri)), keep
        self._inherited: set[bytes] | None = None  # the manifests that were there at `claim`
        self._written: set[bytes] = set()
        self._frozen, self._local_states = FrozenParts(), LocalStates()
        self.has_moved = False
        with self._checkpoint_errors("open"):
            self.folder = Folder(uri, spark)

    def claim(self) -> None:
        """Check that the folder can be written, and count the checkpoints in it as this run's."""
        with self._checkpoint_errors("write to"):
            self.folder.claim("write-test")
            self.folder.delete("write-test")
            self._inherited = set(self._manifests().values())

    def disown(self) -> None:
        """Those written so far are no longer to go back to, and frozen values may have changed."""
        self._inherited = (self._inherited or set()) | self._written
        self._written, self._frozen = set(), FrozenParts()

    def write(self, step: int, checkpoint: Checkpoint) -> None:
        name, (run, state, frozen) = _name(step), checkpoint
        with self._checkpoint_errors("write to"), ExitStack() as undo:
            self._avoid_other_writers()
            manifest: dict[str, Any] = {"format_version": FORMAT_VERSION}
            if frozen:
                manifest["frozen"] = self._frozen.write(self.folder, frozen)
            self.folder.delete(name)  # what a crash left of this step
            undo.callback(self.folder.delete, name)  # half a checkpoint only takes up space
            parts = Parts(self.folder / name)
            update = {"update": to_tree(state.update), "velocity": state.velocity, "ema": state.ema}
            # The model's file must load as a state dict, which holds no plain attributes.
            attributes = {n: v for n, v in state.tensors.items() if n.startswith(ATTRIBUTE)}
            parts.write("model", {n: v for n, v in state.tensors.items() if n not in attributes})
            parts.write("update", update | {"residual": state.residual, "attributes": attributes})
            parts.write("run", run | {"local_states": state.workers})
            self._local_states.write(parts, state)
            content = json.dumps(manifest | {"sha256": parts.checksums}, indent=1).encode()
            self._written.add(content)
            (self.folder / name).write(_MANIFEST, content)
            undo.pop_all()
            self._prune(step)

    def newest(self, spare: Mapping[str, Tensor] | None = None) -> Checkpoint | None:
        """The newest checkpoint that is not damaged.

        `spare` is the model's frozen parameters. They replace lost ones with the same checksums.
        """
        with self._checkpoint_errors("read"):
            return self._first_undamaged(self._steps(), spare or {})

    def newest_own(self) -> Checkpoint | None:
        """The newest undamaged checkpoint that this object wrote, without frozen parameters."""
        if not self._written:
            return None
        with self._checkpoint_errors("read"):
            steps = [step for step, text in self._manifests().items() if text in self._written]
            return self._first_undamaged(steps, None)

    def open(self, step: int | None) -> dict[str, Any] | None:
        """The lazy trees of one checkpoint, by default the newest that was written to the end."""
        with self._checkpoint_errors("read"):
            if not (steps := list(self._manifests())):
                return None
            if step not in (None, *steps):
                raise CheckpointError(
                    f"{self._shown} has no checkpoint of step {step}; it has {sorted(steps)}."
                )
            folder = self.folder / _name(steps[0] if step is None else step)
            manifest = _read_manifest(folder)
            parts = Parts(folder, manifest["sha256"])
            trees = {name: parts.open(name) for name in _TREES}
            upgrade(trees, manifest["format_version"], ())
            frozen = open_frozen(self.folder, manifest.get("frozen"))
            return trees | {"frozen": frozen, "shards": open_shards(parts, trees["run"])}

    def _first_undamaged(
        self, steps: list[int], spare: Mapping[str, Tensor] | None
    ) -> Checkpoint | None:
        for step in steps:
            folder = self.folder / _name(step)
            try:
                manifest = _read_manifest(folder)
                parts = Parts(folder, manifest["sha256"])
                found = _read(parts, manifest["format_version"], spare or ())
                if spare is None or found.frozen is not None:
                    return found
                frozen = read_frozen(self.folder, manifest.get("frozen"), spare)
                return found._replace(frozen=frozen)
            except (Damaged, FileNotFoundError) as error:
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
            or set(self._manifests().values()) <= self._inherited | self._written
        ):
            return
        shared, self.folder = self.folder, self.folder / f"run-{uuid.uuid4().hex[:8]}"
        self.has_moved = True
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
        self._frozen.prune(
            self.folder, self._manifests().values(), self._written | (self._inherited or set())
        )

    @contextmanager
    def _checkpoint_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Cannot {action} {self._shown} ({error}); check `checkpoint_dir`, its "
                "permissions and its free space."
            ) from error


def _name(step: int) -> str:
    return f"step-{step:010d}"


def _read_manifest(folder: Folder) -> dict[str, Any]:
    if _MANIFEST not in folder.names():
        raise Damaged("it was not written to the end")
    try:
        manifest = json.loads(folder.read(_MANIFEST))
        if (version := int(manifest["format_version"])) <= FORMAT_VERSION:
            return manifest | {"format_version": version, "sha256": dict(manifest["sha256"])}
    except (ValueError, KeyError, TypeError):
        raise Damaged("its manifest cannot be read") from None
    raise CheckpointError(
        f"The checkpoint {folder} has format version {version}, and this sparkopt reads up to "
        f"{FORMAT_VERSION}; upgrade sparkopt, or use another checkpoint_dir."
    )


def _read(parts: Parts, version: int, frozen: Iterable[str]) -> Checkpoint:
    trees = {name: parts.read(name) for name in _TREES}
    upgrade(trees, version, frozen)
    run, update = trees["run"], trees["update"]
    workers, stored = run.pop("local_states"), open_shards(parts, run, verifies=True)
    workers = 0 if stored else workers
    for worker in range(workers):
        parts.read_verified(part_name(worker))

    def local(worker: int) -> LocalState:
        try:
            return local_from_tree(parts.read(part_name(worker))) if workers else None
        except (Damaged, OSError) as error:
            raise CheckpointError(
                f"The checkpoint {parts.folder} changed while in use ({error}); give each run its "
                "own checkpoint_dir."
            ) from None

    shards = update_from_tree(update["update"])
    tensors, velocity = trees["model"] | update["attributes"], update["velocity"]
    state = State(tensors, shards, velocity, workers, local, update["ema"], update["residual"])
    state.stored = stored
    return Checkpoint(run, state, trees.get("frozen"))
