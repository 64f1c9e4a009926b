"""Getting large bytes to the executors: in broadcasts, or over Spark Connect as artifacts."""

from __future__ import annotations

import hashlib
import io
import pkgutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, SupportsBytes
from zipfile import ZipFile, ZipInfo

from sparkopt.comm import wire
from sparkopt.errors import ClusterError
from sparkopt.spark.internals import uncache_broadcast
from sparkopt.spark.sessions import is_connect

if TYPE_CHECKING:
    from pyspark import Broadcast, SparkContext
    from pyspark.sql import SparkSession

# Spark cuts a broadcast into pieces of 4 MiB. A smaller one can take twice its size in the heap.
_BROADCAST_BYTES = 16 << 20
_CLOSURE_BYTES = 48 << 20  # Connect allows a message 128 MiB, and a plan may use a DataFrame twice
_LARGEST_CLOSURE = 127 << 20
_PACKAGE_BYTES = 1 << 30  # Python before 3.13 cannot import from an archive of 2 GiB


class Published:
    """Frames of bytes, or (key, frame) pairs, that tasks can read until `owner` closes.

    They go in many small broadcasts, so that no JVM has to hold them all.
    """

    def __init__(
        self,
        context: SparkContext,
        frames: Iterable[Any],
        owner: ExitStack,
        frame_bytes: int = wire.FRAME_BYTES,
    ) -> None:
        self.broadcasts: list[Broadcast] = []
        rest = iter(frames)
        while batch := list(islice(rest, _BROADCAST_BYTES // frame_bytes)):
            self.broadcasts.append(context.broadcast(batch))
            owner.callback(self.broadcasts[-1].destroy)

    @classmethod
    def of_bytes(cls, context: SparkContext, data: bytes, owner: ExitStack) -> Published:
        size = wire.FRAME_BYTES
        return cls(context, (data[at : at + size] for at in range(0, len(data), size)), owner)

    def __bytes__(self) -> bytes:
        return b"".join(self)

    def __iter__(self) -> Iterator[Any]:
        return frames_in(self.broadcasts)


def frames_in(broadcasts: Iterable[Broadcast]) -> Iterator[Any]:
    for broadcast in broadcasts:
        frames = broadcast.value
        uncache_broadcast(broadcast)  # or a reused Python worker would keep them all
        yield from frames


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._unread = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._unread = self._unread or memoryview(next(self._pieces, b""))
        length = min(len(target), len(self._unread))
        target[:length], self._unread = self._unread[:length], self._unread[length:]
        return length


def as_file(data: SupportsBytes | Iterator[bytes]) -> BinaryIO:
    """To read once. Of broadcasts it holds one at a time."""
    if isinstance(data, Published | Iterator):
        return io.BufferedReader(_Stream(data))
    return io.BytesIO(bytes(data))


class _Packages(NamedTuple):
    """Bytes that were added as Python packages, since serverless compute has no `SparkFiles`."""

    names: list[str]

    def __bytes__(self) -> bytes:
        return b"".join(map(_read, self.names))


def for_closure(spark: SparkSession, data: bytes) -> SupportsBytes:
    """`data` in a form that a UDF may capture, even if no heap or message could hold it.

    The UDF may run at any time. So Spark frees the broadcasts when nothing refers to them, and over
    Spark Connect large data stays on the server until the session ends.
    """
    if len(data) <= (_CLOSURE_BYTES if is_connect(spark) else _BROADCAST_BYTES):
        return data
    if not is_connect(spark):
        return Published.of_bytes(spark.sparkContext, data, ExitStack())
    starts, view = range(0, len(data), _PACKAGE_BYTES), memoryview(data)
    try:
        return _Packages([_upload(spark, view[at : at + _PACKAGE_BYTES]) for at in starts])
    except Exception as error:  # gRPC's errors are not pyspark's
        if len(data) <= _LARGEST_CLOSURE:
            return data
        raise _refused(error) from None


def _upload(spark: SparkSession, data: memoryview) -> str:
    """Gives the package's name, which is a hash, so that the same bytes are stored once."""
    name = f"sparkopt_{hashlib.sha256(data).hexdigest()}"
    with tempfile.TemporaryDirectory(prefix="sparkopt-") as folder:
        with ZipFile(path := Path(folder, f"{name}.zip"), "w") as archive:
            # A bare ZipInfo has a fixed date. The server refuses a known name with new bytes.
            archive.writestr(ZipInfo(f"{name}/__init__.py"), b"")
            archive.writestr(ZipInfo(f"{name}/data"), data)
        spark.addArtifact(str(path), pyfile=True)
    return name


def _read(name: str) -> bytes:
    if (data := pkgutil.get_data(name, "data")) is None:
        raise _refused("The executors cannot import it.")
    return data


def _refused(cause: object) -> ClusterError:
    return ClusterError(
        "The model is too large for a query, and this session does not take it as an artifact; "
        f"use classic Spark (on Databricks, dedicated access mode).\n{cause}"
    )
