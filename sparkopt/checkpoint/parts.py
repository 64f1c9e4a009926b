"""The parts of a checkpoint, such as the model: a JSON and a safetensors file, with checksums."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sparkopt.checkpoint import tensor_tree
from sparkopt.checkpoint.tensor_files import Damaged, TensorFile, sha256_of
from sparkopt.errors import CheckpointError
from sparkopt.storage.folders import Folder

_SUFFIXES = (".json", ".safetensors")

Checksums = dict[str, str]  # by file name
Files = dict[str, tensor_tree.Buffers]


@dataclass
class Parts:
    folder: Folder
    checksums: Checksums = field(default_factory=dict)

    def write(self, part: str, tree: Any) -> None:
        for name, content in encode_part(part, tree).items():
            digest = hashlib.sha256()
            self.folder.write(name, _passed_to(digest.update, content))
            self.checksums[name] = digest.hexdigest()

    def read(self, part: str) -> Any:
        return tensor_tree.decode(*self.read_verified(part))

    def read_verified(self, part: str) -> list[bytes]:
        return [self._verified(part + suffix) for suffix in _SUFFIXES]

    def open(self, part: str, verifies: bool = False) -> Any:
        """With lazy tensors, whose file is verified when the first is read, or else now."""
        structure, name = (part + suffix for suffix in _SUFFIXES)
        file = TensorFile(self.folder, name, self.checksums.get(name, ""))
        tree = tensor_tree.with_tensors(self._verified(structure), file.contents()[0])
        if verifies:
            file.verify()
            file.close()  # the run will delete it, which an open file prevents on some storage
        return tree

    def _verified(self, name: str) -> bytes:
        if sha256_of([content := self.folder.read(name)]) != self.checksums.get(name):
            raise Damaged(f"{name} does not match its checksum")
        return content


def encode_part(part: str, tree: Any) -> Files:
    try:
        contents = tensor_tree.buffers(tree)
    except TypeError as error:
        raise CheckpointError(f"The state cannot be saved without pickle: {error}.") from None
    return {part + suffix: content for suffix, content in zip(_SUFFIXES, contents, strict=True)}


def checksums_of(files: Files) -> Checksums:
    return {name: sha256_of(content) for name, content in files.items()}


def _passed_to(look: Callable[[Any], None], content: tensor_tree.Buffers) -> Iterator[Any]:
    for piece in content:
        look(piece)
        yield piece
