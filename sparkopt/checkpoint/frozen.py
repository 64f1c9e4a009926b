"""Frozen parameters, stored once beside a run's checkpoints in a folder named by its content."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from sparkopt.checkpoint.parts import Checksums, Parts, checksums_of, encode_part
from sparkopt.checkpoint.tensor_files import Damaged
from sparkopt.storage.folders import Folder

_PART = "model"


class FrozenParts:
    """Writes a run's frozen parameters the first time that a checkpoint needs them."""

    def __init__(self) -> None:
        self._written: dict[frozenset[str], Checksums] = {}  # by parameter names

    def write(self, root: Folder, frozen: Mapping[str, Tensor]) -> Checksums:
        """Return the files' checksums, by which a manifest refers to them."""
        known = self._written.get(frozenset(frozen))
        if known is not None and known.keys() <= set((root / _name(known)).names()):
            return known
        files = encode_part(_PART, frozen)
        checksums = checksums_of(files)
        folder = root / _name(checksums)
        try:
            Parts(folder, checksums).open(_PART, verifies=True)  # a resumed run need not write them
        except (Damaged, FileNotFoundError):
            for name, content in files.items():
                folder.write(name, content)
        self._written[frozenset(frozen)] = checksums
        return checksums

    def prune(self, root: Folder, kept: Iterable[bytes], known: Iterable[bytes]) -> None:
        """Delete the frozen folders that a `known` manifest names, unless a `kept` one does too."""
        for name in _named_in(known) - _named_in(kept):
            root.delete(name)


def read_frozen(
    root: Folder, checksums: Checksums | None, spare: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """If the files are lost but `spare` has the same checksums, there is nothing to load."""
    if checksums is None:
        return {}
    try:
        return Parts(root / _name(checksums), checksums).read(_PART)
    except (Damaged, FileNotFoundError):
        if checksums_of(encode_part(_PART, spare)) == checksums:
            return {}
        raise Damaged(f"its frozen parameters in {_name(checksums)} are lost or changed") from None


def open_frozen(root: Folder, checksums: Checksums | None) -> dict[str, Any]:
    return {} if checksums is None else Parts(root / _name(checksums), checksums).open(_PART)


def _name(checksums: Checksums) -> str:
    digest = hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()
    return f"frozen-{digest[:16]}"


def _named_in(manifests: Iterable[bytes]) -> set[str]:
    names = set()
    for manifest in manifests:
        with suppress(ValueError, KeyError, TypeError):
            names.add(_name(json.loads(manifest)["frozen"]))
    return names
