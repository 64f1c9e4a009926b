"""pyspark's daemon, with workers that leave quietly when the JVM hangs up on them.

Spark closes the socket of a worker that has idled for a minute. The worker takes that for a fault
and reports it down the same socket. TCP accepts that last write, but a Unix socket raises
BrokenPipeError, which the daemon prints. In local mode that lands on the job's console.
"""

import os
from typing import Any

from pyspark import daemon

_serve_task = daemon.worker


def _serve_task_or_leave(*arguments: Any) -> int:
    try:
        return _serve_task(*arguments)
    except BrokenPipeError:
        os._exit(1)  # as the daemon does after printing it


if __name__ == "__main__":
    daemon.worker = _serve_task_or_leave  # type: ignore[assignment]
    daemon.manager()
