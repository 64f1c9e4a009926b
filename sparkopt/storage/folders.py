"""Whole files in a folder that Spark or Python can reach. docs/storage.md says who opens what.

Nothing here appends or links, and a move may be a copy: `/Volumes`, `/dbfs` and object stores
cannot be trusted with more.
"""

from __future__ import annotations

import copy
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from sparkopt.spark.redaction import redact
from sparkopt.storage.arrow_files import ArrowFiles
from sparkopt.storage.hadoop_files import HadoopFiles, NotInSpark
from sparkopt.storage.uris import local_path

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

logger = logging.getLogger("sparkopt")

# Hadoop would take the options for a part of the name, and ignores a key in an S3 URI.
_LOGIN_OR_OPTIONS = re.compile(r"://(\*\*\*@|.*\?[\w.-]+=)")

Content = bytes | Iterable[bytes | memoryview]
"""That of a file, whole or in pieces that are made one at a time."""


class Folder:
    """A folder that need not exist yet. Failures are `OSError`s.

    `uri` keeps any credentials that were given. They are hidden in `str(folder)` and in errors.
    """

    def __init__(self, uri: str | os.PathLike[str], spark: SparkSession | None = None) -> None:
        """`spark` is the session whose credentials to use, by default the running one."""
        self.uri = self._root_uri = os.fspath(uri)
        self._path = ""
        with _redacted_errors():
            self._files = self._open(spark)

    def __truediv__(self, name: str) -> Folder:
        child = copy.copy(self)  # shares the file system, and so its connection
        location, mark, query = self.uri.partition("?") if "://" in self.uri else (self.uri, "", "")
        child.uri = f"{location.rstrip('/')}/{name}{mark}{query}"
        child._path = f"{self._path}/{name}"
        return child

    def __str__(self) -> str:
        return redact(self.uri)

    @property
    def needs_jvm(self) -> bool:
        """Whether only the driver can use it. Any other folder can be sent to a Python worker."""
        return isinstance(self._files, HadoopFiles)

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted."""
        with _redacted_errors():
            return sorted(self._files.names(self._path))

    def files(self) -> Iterator[str]:
        """The paths of the files at any depth."""
        for name in self.names():
            if self.is_folder(name):
                yield from (f"{name}/{path}" for path in (self / name).files())
            else:
                yield name

    def exists(self, name: str) -> bool:
        with _redacted_errors():
            return self._files.exists(f"{self._path}/{name}")

    def is_folder(self, name: str) -> bool:
        """A link to a folder is not one."""
        with _redacted_errors():
            return self._files.is_folder(f"{self._path}/{name}")

    def size(self, name: str) -> int:
        with _redacted_errors():
            return self._files.size(f"{self._path}/{name}")

    def read(self, name: str) -> bytes:
        with _redacted_errors():
            return self._files.read(f"{self._path}/{name}")

    def open(self, name: str) -> BinaryIO:
        """To read parts of a file."""
        with _redacted_errors():
            return self._files.open(f"{self._path}/{name}")

    def write(self, name: str, content: Content) -> None:
        with _redacted_errors():
            pieces = [content] if isinstance(content, bytes) else content
            self._files.write(f"{self._path}/{name}", pieces)

    def move(self, name: str, target: str) -> None:
        """Move a file, replacing any target. The source is removed only once the move is done."""
        with _redacted_errors():
            self._files.move(f"{self._path}/{name}", f"{self._path}/{target}")

    def delete(self, name: str) -> None:
        """Remove a file, or a folder with all it holds, if it is there."""
        with _redacted_errors():
            self._files.delete(f"{self._path}/{name}")

    def claim(self, name: str) -> None:
        """Write an empty file. If Spark's credentials may only read, switch to Python's."""
        try:
            self.write(name, b"")
        except OSError as spark_error:
            if not isinstance(self._files, HadoopFiles):
                raise
            path = f"{self._path}/{name}"
            with _redacted_errors(), _python_fallback(self._root_uri, spark_error) as files:
                files.write(path, [b""])
                if not self._files.exists(path):  # a later run would look through Spark
                    files.delete(path)
                    raise OSError("it reaches another folder than Spark does") from None
            self._files = files

    def _open(self, spark: SparkSession | None) -> ArrowFiles | HadoopFiles:
        if local_path(self.uri) or _LOGIN_OR_OPTIONS.search(str(self)):
            return ArrowFiles.of(self.uri)
        try:
            through_spark = HadoopFiles(self.uri, spark)
            through_spark.exists("")  # the first call that needs credentials
        except OSError as spark_error:
            with _python_fallback(self.uri, spark_error) as files:
                if not isinstance(spark_error, NotInSpark):
                    files.names("")
            return files
        return through_spark


@contextmanager
def _python_fallback(uri: str, spark_error: OSError) -> Iterator[ArrowFiles]:
    """Open `uri` with pyarrow after Spark failed. If the block fails too, report both errors."""
    try:
        yield ArrowFiles.of(uri)
    except OSError as error:
        raise OSError(f"through Spark: {spark_error}; through Python: {error}") from None
    if not isinstance(spark_error, NotInSpark):
        logger.warning(
            "Spark cannot use %s (%s), so Python's credentials are used for it.",
            redact(uri),
            redact(str(spark_error)),
        )


@contextmanager
def _redacted_errors() -> Iterator[None]:
    """Hide credentials in errors, since the libraries quote the URI that they were given."""
    try:
        yield
    except Exception as error:
        if (message := redact(str(error))) == str(error):
            raise
        kinds = (FileNotFoundError, NotADirectoryError, OSError)
        raise next((kind for kind in kinds if isinstance(error, kind)), OSError)(message) from None
