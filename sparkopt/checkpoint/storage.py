"""Whole files in a local, Databricks or object-store folder.

Nothing here appends, links or renames: `/Volumes`, `/dbfs` and object stores cannot be trusted to.
"""

import copy
import os
from contextlib import suppress
from pathlib import Path

from pyarrow import ArrowException, fs


class Folder:
    """A folder that need not exist yet. Failures are `OSError`s."""

    def __init__(self, uri: str | os.PathLike[str]) -> None:
        self.uri = os.fspath(uri)
        self._filesystem, self._path = _locate(self.uri)

    def __truediv__(self, name: str) -> "Folder":
        child = copy.copy(self)  # shares the file system, and so its connection
        location, mark, query = self.uri.partition("?") if "://" in self.uri else (self.uri, "", "")
        child.uri = f"{location.rstrip('/')}/{name}{mark}{query}"
        child._path = f"{self._path}/{name}"
        return child

    def __str__(self) -> str:
        return self.uri

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted."""
        selector = fs.FileSelector(self._path, allow_not_found=True)
        return sorted(entry.base_name for entry in self._filesystem.get_file_info(selector))

    def read(self, name: str) -> bytes:
        with self._filesystem.open_input_stream(f"{self._path}/{name}", compression=None) as file:
            return file.read()

    def write(self, name: str, *content: bytes | memoryview) -> None:
        self._filesystem.create_dir(self._path)
        with self._filesystem.open_output_stream(f"{self._path}/{name}", compression=None) as file:
            for buffer in content:
                file.write(buffer)

    def delete(self, name: str) -> None:
        """Remove a file, or a folder with all it holds, if it is there."""
        path = f"{self._path}/{name}"
        with suppress(FileNotFoundError):
            if self._filesystem.get_file_info(path).type == fs.FileType.Directory:
                self._filesystem.delete_dir(path)
            else:
                self._filesystem.delete_file(path)


def local_path(uri: str) -> str | None:
    """Where Python finds `uri` on this machine, or None if it is remote."""
    if uri.startswith("dbfs:"):
        path = "/" + uri.removeprefix("dbfs:").lstrip("/")
        return path if path.startswith("/Volumes/") else "/dbfs" + path
    if uri.startswith("file:"):
        return "/" + uri.removeprefix("file:").lstrip("/")
    return None if "://" in uri else str(Path(uri).expanduser().absolute())


def _locate(uri: str) -> tuple[fs.FileSystem, str]:
    if path := local_path(uri):
        return fs.LocalFileSystem(), path
    scheme, _, rest = uri.partition("://")
    uri = f"s3://{rest}" if scheme in ("s3a", "s3n") else uri
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except ArrowException:
        import fsspec  # a dependency of torch

        try:
            other, path = fsspec.core.url_to_fs(uri)
        except (ImportError, ValueError) as error:
            raise OSError(f"no file system for {scheme}:// is installed ({error})") from None
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(other))
    return filesystem, path.rstrip("/")
