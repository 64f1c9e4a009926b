"""Files that Python reaches by itself, through pyarrow or fsspec and with Python's credentials."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from pyarrow import ArrowException, fs

from sparkopt.storage.uris import local_path

_OBJECT_STORES = ("s3", "gcs")
_PIECE_BYTES = 1 << 24


@dataclass(frozen=True)
class ArrowFiles:
    """The files below `root`. A path is empty or starts with a slash."""

    filesystem: fs.FileSystem
    root: str
    may_create_bucket: bool = False

    @classmethod
    def of(cls, uri: str) -> Self:
        if path := local_path(uri):
            return cls(fs.LocalFileSystem(), path)
        scheme, slashes, rest = uri.partition("://")
        # fsspec takes `x:/y` for a local path, and `dbfs://` for a web service.
        if not slashes or scheme == "dbfs":
            raise OSError(f"only Spark can open a URI that starts with {uri.partition('/')[0]}/")
        uri = f"s3://{rest}" if scheme in ("s3a", "s3n") else uri
        try:
            filesystem, path = fs.FileSystem.from_uri(uri)
        except (ArrowException, ImportError, ValueError) as arrow_error:
            import fsspec  # a dependency of torch

            try:
                other, path = fsspec.core.url_to_fs(uri)
            except (ImportError, ValueError, TypeError) as error:
                raise OSError(
                    f"neither pyarrow ({arrow_error}) nor fsspec ({error}) can open {scheme}://"
                ) from None
            filesystem = fs.PyFileSystem(fs.FSSpecHandler(other))
        return cls(filesystem, path.rstrip("/"), "allow_bucket_creation=" in rest)

    def names(self, path: str) -> list[str]:
        selector = fs.FileSelector(self.root + path, allow_not_found=True)
        return [entry.base_name for entry in self.filesystem.get_file_info(selector)]

    def exists(self, path: str) -> bool:
        return bool(self._info(path).type != fs.FileType.NotFound)

    def is_folder(self, path: str) -> bool:
        if self.filesystem.type_name == "local" and Path(self.root + path).is_symlink():
            return False
        return bool(self._info(path).type == fs.FileType.Directory)

    def size(self, path: str) -> int:
        return self._info(path).size or 0

    def read(self, path: str) -> bytes:
        with self.filesystem.open_input_stream(self.root + path, compression=None) as file:
            return file.read()

    def open(self, path: str) -> BinaryIO:
        return self.filesystem.open_input_file(self.root + path)

    def write(self, path: str, content: Iterable[bytes | memoryview]) -> None:
        self._create_parent(path)
        with self.filesystem.open_output_stream(self.root + path, compression=None) as file:
            for buffer in content:
                file.write(buffer)

    def move(self, path: str, target: str) -> None:
        self._create_parent(target)
        try:
            self.filesystem.move(self.root + path, self.root + target)
        except (OSError, NotImplementedError):  # a mount may not rename, nor S3 copy over 5 GB
            with self.filesystem.open_input_stream(self.root + path, compression=None) as file:
                self.write(target, iter(lambda: file.read(_PIECE_BYTES), b""))
            self.delete(path)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            if self.is_folder(path):
                self._delete_folder(path)
            else:
                self.filesystem.delete_file(self.root + path)

    def _info(self, path: str) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.root + path)

    def _create_parent(self, path: str) -> None:
        # In an object store `create_dir` asks for the bucket and writes a marker for each parent,
        # which a role that is limited to one prefix may not do.
        if self.filesystem.type_name not in _OBJECT_STORES:
            self.filesystem.create_dir((self.root + path).rpartition("/")[0])
        elif self.may_create_bucket:
            self.filesystem.create_dir(self.root.partition("/")[0])

    def _delete_folder(self, path: str) -> None:
        try:
            self.filesystem.delete_dir(self.root + path)
        except OSError:  # some S3 servers refuse a batch to a role that is limited to one prefix
            for name in self.names(path):
                self.delete(f"{path}/{name}")
            self.filesystem.delete_dir(self.root + path)
