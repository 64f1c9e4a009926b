"""Files that the driver's JVM reaches, through Spark's Hadoop file systems and credentials.

Contents pass through a temporary file, since Py4J would send them as text through the JVM's heap.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from sparkopt.spark import interrupts
from sparkopt.spark.internals import HadoopPath, java_causes
from sparkopt.spark.sessions import is_connect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class NotInSpark(OSError):
    """There is no JVM to ask, or it has no file system for the scheme."""


_ERRORS: dict[str, type[OSError]] = {
    "FileNotFoundException": FileNotFoundError,
    "ChecksumException": FileNotFoundError,  # what was written there is gone
    "ParentNotDirectoryException": NotADirectoryError,
    "UnsupportedFileSystemException": NotInSpark,
    "ClassNotFoundException": NotInSpark,
}


class HadoopFiles:
    """The files below a URI. A path is empty or starts with a slash."""

    def __init__(self, uri: str, spark: SparkSession | None = None) -> None:
        session = spark or _running_session()
        if is_connect(session):
            raise NotInSpark("Spark Connect gives no access to its file systems")
        with _calling_java():
            self._folder = HadoopPath(session, uri)
            self._fs = self._folder.fs
            self.root: str = self._fs.makeQualified(self._folder.path).toString().rstrip("/")

    def names(self, path: str) -> list[str]:
        with suppress(FileNotFoundError), _calling_java():
            folder = self._at(path).path
            if self._fs.getFileStatus(folder).isFile():  # Hadoop would list it as itself
                raise NotADirectoryError(f"{self.root}{path} is a file")
            return [entry.getPath().getName() for entry in self._fs.listStatus(folder)]
        return []

    def exists(self, path: str) -> bool:
        with _calling_java():
            return self._at(path).exists()

    def is_folder(self, path: str) -> bool:
        with _calling_java():
            return self._fs.isDirectory(self._at(path).path)

    def size(self, path: str) -> int:
        with _calling_java():
            return self._fs.getFileStatus(self._at(path).path).getLen()

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()

    def open(self, path: str) -> BinaryIO:
        """A copy on this machine's disk, which is gone once it is closed."""
        with _scratch_file() as local:
            with _calling_java():
                self._at(path).download(local)
            return local.open("rb")

    def write(self, path: str, content: Iterable[bytes | memoryview]) -> None:
        with _scratch_file() as local:
            with local.open("wb") as file:
                file.writelines(content)
            with _calling_java():
                self._at(path).upload(local)

    def move(self, path: str, target: str) -> None:
        with _calling_java():
            self._at(path).move(self._at(target))

    def delete(self, path: str) -> None:
        with _calling_java():
            deleted = self._fs.delete(self._at(path).path, True)  # with all that it holds
        if not deleted and self.exists(path):
            raise PermissionError(f"{self.root}{path} cannot be deleted")

    def _at(self, path: str) -> HadoopPath:
        return self._folder.at(self.root + (path or "/"))


def _running_session() -> SparkSession:
    with suppress(ImportError):
        from pyspark.errors import PySparkException
        from pyspark.sql import SparkSession

        with suppress(PySparkException):
            return SparkSession.active()
    raise NotInSpark("no session is running")


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sparkopt-") as folder:
        yield Path(folder, "content")


@contextmanager
def _calling_java() -> Iterator[None]:
    """Failures become `OSError`s, and a first Ctrl-C waits for the call to return."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    with interrupts.held(lambda: None):
        try:
            yield
        except (Py4JError, PySparkException) as error:
            causes = list(java_causes(error))
            known = (_ERRORS[cause.class_name] for cause in causes if cause.class_name in _ERRORS)
            text = causes[0].text if causes else str(error)
            raise next(known, OSError)(text.partition("\n")[0]) from None
