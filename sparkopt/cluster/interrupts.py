"""Ctrl-C that cancels only our own jobs, and spares the connection to the JVM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_RETRY_SECONDS = 0.1


@contextmanager
def plain() -> Iterator[None]:
    """Set aside pyspark's handler, which cancels everyone's jobs, and in 3.5 breaks the call."""
    module = getattr(signal.getsignal(signal.SIGINT), "__module__", None) or ""
    with _handled_by(signal.default_int_handler, module.startswith("pyspark")):
        yield


@contextmanager
def held(unblock: Callable[[], None]) -> Iterator[None]:
    """On Ctrl-C, call `unblock` until the block ends, and raise then. A second one does not wait.

    If KeyboardInterrupt lands in a JVM call, Py4J closes every connection in the background. That
    loses each thread's job group, and can cut the new connection that is cleaning up.
    """
    pressed, ended = False, threading.Event()

    def hurry() -> None:
        with suppress(Exception):  # under spark-submit the same Ctrl-C ends the JVM
            unblock()
            while not ended.wait(_RETRY_SECONDS):  # the block may not have started its job yet
                unblock()

    helper = threading.Thread(target=hurry, daemon=True)

    def hold(*_: Any) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True
        helper.start()

    try:
        with _handled_by(hold, signal.getsignal(signal.SIGINT) is signal.default_int_handler):
            yield
    finally:
        ended.set()
        if pressed:
            helper.join()
            raise KeyboardInterrupt from None


@contextmanager
def _handled_by(handler: Any, wanted: bool) -> Iterator[None]:
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
