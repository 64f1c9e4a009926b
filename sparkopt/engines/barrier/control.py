"""The authenticated control channel between the driver and its barrier workers.

Nothing is unpickled from a connection until it has proved that it knows the run's random key.
"""

import math
import os
import queue
import secrets
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import PurePath
from typing import Any, NamedTuple

from sparkopt.comm import wire
from sparkopt.errors import ClusterError, WorkerTimeoutError
from sparkopt.spark.diagnosis import timed_out

_HANDSHAKE_SECONDS = 30
_HEARTBEAT_SECONDS = 0.2
Stack = Sequence[tuple[str, int, str, str]]
"""As `traceback.extract_stack` gives it."""

_EXCHANGES = {("comm", "group.py"), ("comm", "background.py")}
_MOST_SHOWN = 3


@dataclass(frozen=True)
class Endpoint:
    """What a worker needs to reach the driver."""

    host: str
    port: int
    key: bytes


class Event(NamedTuple):
    rank: int
    kind: str  # "joined", "heartbeat", "stalled", "reply", "fault", "peer lost", "left", "ended"
    content: Any = None


def listen(host: str) -> socket.socket:
    """A socket on a free port of this one address."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=1024)


def _connection(stream: socket.socket) -> Connection:
    stream.setblocking(True)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(os.dup(stream.fileno()))


def _receive(connection: Connection) -> Any:
    return next(wire.messages(iter(connection.recv_bytes, None)))


def _hang_up(stream: socket.socket) -> None:
    with suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)  # unlike `close`, this wakes a waiting thread
    stream.close()


class ControlServer:
    """The driver's end. All that the workers say arrives in `events`."""

    def __init__(self, bind_host: str, advertised_host: str, timeout: float) -> None:
        self._send_timeout = struct.pack("ll", min(math.ceil(timeout), 2**31 - 1), 0)
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._server = listen(bind_host)
        self.endpoint = Endpoint(
            advertised_host, self._server.getsockname()[1], secrets.token_bytes(32)
        )
        self.hosts: dict[int, str] = {}
        self.left: list[int] = []  # the ranks that have hung up, in that order
        self._streams: set[socket.socket] = set()
        self._workers: dict[int, Connection] = {}
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def send(self, rank: int, frame: bytes) -> None:
        """Raises TimeoutError if the worker takes in nothing for as long as the timeout."""
        try:
            self._workers[rank].send_bytes(frame)
        except BlockingIOError:
            raise TimeoutError from None
        except OSError:
            pass  # its reader reports that it left

    def close(self) -> None:
        _hang_up(self._server)
        self._acceptor.join(1)
        for stream in list(self._streams):
            _hang_up(stream)

    def _accept(self) -> None:
        while self._server.fileno() >= 0:
            with suppress(OSError):
                stream, _ = self._server.accept()
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, self._send_timeout)
                self._streams.add(stream)
                # A thread each, so that a stray connection that says nothing holds up no worker.
                threading.Thread(target=self._serve, args=(stream,), daemon=True).start()

    def _serve(self, stream: socket.socket) -> None:
        rank = None
        expiry = threading.Timer(_HANDSHAKE_SECONDS, _hang_up, [stream])
        expiry.daemon = True
        expiry.start()
        try:
            with (
                suppress(OSError, EOFError, AuthenticationError, AssertionError),
                _connection(stream) as connection,
            ):
                deliver_challenge(connection, self.endpoint.key)
                answer_challenge(connection, self.endpoint.key)
                expiry.cancel()
                rank, self.hosts[rank] = connection.recv()
                self._workers[rank] = connection
                self.events.put(Event(rank, "joined"))
                while True:
                    self.events.put(Event(rank, *_receive(connection)))
        finally:
            expiry.cancel()
            self._streams.discard(stream)
            _hang_up(stream)
            if rank is not None:
                self.left.append(rank)
                self.events.put(Event(rank, "left"))


class ControlClient:
    """A worker's end. Call `heartbeat` whenever a long command makes progress.

    A thread passes that on to the driver. After each `quiet_seconds` of work without progress, it
    sends the worker's stack instead.
    """

    def __init__(self, endpoint: Endpoint, rank: int, quiet_seconds: float) -> None:
        try:
            stream = socket.create_connection((endpoint.host, endpoint.port), _HANDSHAKE_SECONDS)
        except OSError as error:
            raise ClusterError(
                f"A worker cannot reach the driver at {endpoint.host}:{endpoint.port} ({error}); "
                'let executors connect to any port of the driver, or use engine="rdd".'
            ) from None
        with stream:
            self.local_address: str = stream.getsockname()[0]
            self._connection = _connection(stream)
        answer_challenge(self._connection, endpoint.key)
        deliver_challenge(self._connection, endpoint.key)
        self._connection.send((rank, socket.gethostname()))
        self._sending, self._is_working = threading.Lock(), True
        self._closed, self._progressed = threading.Event(), threading.Event()
        self.heartbeat = self._progressed.set
        arguments = threading.get_ident(), quiet_seconds
        threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def receive(self) -> Any:
        """The next command, or None once the driver has hung up."""
        self._is_working = False
        with suppress(OSError, EOFError):
            command, self._is_working = _receive(self._connection), True
            self.heartbeat()
            return command
        return None

    def send(self, kind: str, content: Any = None) -> None:
        with self._sending:
            for frame in wire.frames((kind, content)):
                self._connection.send_bytes(frame)

    def close(self) -> None:
        self._closed.set()
        with self._sending:
            self._connection.close()

    def _watch(self, thread: int, quiet_seconds: float) -> None:
        spoke_at = time.monotonic()
        with suppress(OSError):
            while not self._closed.wait(min(_HEARTBEAT_SECONDS, quiet_seconds)):
                if self._progressed.is_set():
                    self._progressed.clear()
                    self.send("heartbeat")
                elif self._is_working and time.monotonic() - spoke_at > quiet_seconds:
                    stack = traceback.extract_stack(sys._current_frames()[thread])
                    self.send("stalled", [tuple(frame) for frame in stack])
                else:
                    continue
                spoke_at = time.monotonic()


def stalled(
    stacks: Mapping[int, Stack], hosts: Mapping[int, str], timeout: float
) -> WorkerTimeoutError:
    """Tell the silent workers that have hung from those that only wait for them.

    `stacks` has each silent worker. It is empty for one that could not send it.
    """
    hung = [rank for rank, stack in stacks.items() if not _is_exchanging(stack)] or list(stacks)
    names = {rank: f"Worker {rank} on {hosts.get(rank, 'an unknown host')}" for rank in hung}
    who = names[hung[0]] + f" and {len(hung) - 1} more" * (len(hung) > 1)
    where = (_described(names[rank], stacks[rank]) for rank in hung[:_MOST_SHOWN])
    return timed_out(who, timeout, "\n".join(where))


def _is_exchanging(stack: Stack) -> bool:
    return any(PurePath(file).parts[-2:] in _EXCHANGES for file, *_ in stack)


def _described(name: str, stack: Stack) -> str:
    if not stack:
        return f"{name} does not answer: it is frozen, cut off, or in a call that holds the GIL."
    return f"{name} was at:\n{''.join(traceback.format_list(list(stack)))}"
