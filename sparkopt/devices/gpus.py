"""The device of a task, and what a task can tell the driver about its machine's GPUs."""

import errno
import os
import re
import socket
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparkopt.compat.torch_internals import empty_pinned_cache
from sparkopt.devices.allocator import free_garbage
from sparkopt.devices.visible_gpus import VisibleGpus
from sparkopt.errors import ClusterError

_NO_MEMORY = re.compile(
    r"(?i)cuda (driver )?(error|failure).*out of memory|failed to cuda [cm]alloc"
    r"|_STATUS_ALLOC_FAILED"
)


class Gpus(NamedTuple):
    """What one task finds."""

    offered: tuple[str, ...]  # the UUIDs of those that Spark gave it, or else of all that it sees
    unusable: bool  # whether there are some, but torch cannot use them


def assigned_gpus(task: Any) -> list[int]:
    """The GPUs that Spark gave to this `TaskContext`, as indexes into the visible devices."""
    resources: Any = task.resources() if task is not None else None
    # Some of Databricks' serverless environments give a tuple.
    for entry in resources if isinstance(resources, tuple) else [resources]:
        resource: Any = entry.get("gpu") if isinstance(entry, Mapping) else entry
        if getattr(resource, "name", "gpu") == "gpu" and hasattr(resource, "addresses"):
            return list(map(int, resource.addresses))
    return []


def survey(task: Any) -> Gpus:
    assigned = assigned_gpus(task)
    if _visible.start(bool(assigned)):
        return Gpus(tuple(map(uuid_of, _visible.indexes(assigned))), unusable=False)
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    present = not hidden and any(Path("/dev").glob("nvidia[0-9]*"))
    return Gpus((), unusable=present or bool(assigned))


def uuid_of(index: int) -> str:
    """An index would not do: where GPUs are isolated, every container has its own GPU 0."""
    return _visible.uuid_of(index)


def task_device(
    task: Any, requested: str | None = None, rank_on_host: int | None = None
) -> torch.device:
    """The task's GPU, else the CPU with the task's cores. `requested` overrides the choice.

    A task with no `rank_on_host` is one of many short ones, and takes its process's GPU, unless
    the platform shows each task only its own. `task` may be None.
    """
    assigned = assigned_gpus(task)
    wants_gpu = requested == "cuda" or (requested is None and bool(assigned))
    if wants_gpu and _visible.start(bool(assigned)):
        offered = _visible.indexes(assigned)[: 1 if assigned else None]
        if rank_on_host is None and not _visible.are_renumbered:
            index = _lease.among({gpu: uuid_of(gpu) for gpu in offered}, may_move=bool(assigned))
        else:
            index = offered[(rank_on_host or 0) % len(offered)]
        # Determinism needs it, and torch reads it once, perhaps for an earlier fit.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if requested == "cuda":
        raise no_cuda()
    if task is not None and torch.get_num_threads() != (cores := max(int(task.cpus() or 1), 1)):
        torch.set_num_threads(cores)
    return torch.device("cpu")


def release_gpu() -> None:
    """Give back the memory that is no longer used.

    After a fault in a kernel it raises, so that Spark ends a process whose GPU is beyond use.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    if any(map(torch.cuda.memory_reserved, gpus)):
        free_garbage()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        empty_pinned_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU. NCCL and CUDA itself allocate outside torch, and raise plain errors."""
    said = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
    return isinstance(error, torch.cuda.OutOfMemoryError) or bool(said)


def no_cuda() -> ClusterError:
    return ClusterError('device="cuda" was asked for, but an executor has no CUDA; leave it out.')


class GpuLease:
    """A process's place on one GPU, which it keeps, since CUDA never gives a context's memory back.

    Spark hands a task to any idle Python worker, so one that followed its tasks would soon have a
    context on every GPU. The processes of a host instead fill the GPUs evenly, row by row. A lease
    is a name in Linux's abstract namespace, which falls free when its process dies.
    """

    def __init__(self) -> None:
        self._held: socket.socket | None = None
        self._gpu = self._row = 0

    def among(self, gpus: dict[int, str], may_move: bool) -> int:
        """It `may_move` to an emptier GPU, where each task reveals only one of the executor's."""
        for row in count() if self._held is None else range(self._row if may_move else 0):
            for gpu, uuid in gpus.items():
                if self._take(gpu, uuid, row):
                    return gpu
        return self._gpu

    def _take(self, gpu: int, uuid: str, row: int) -> bool:
        wanted = socket.socket(socket.AF_UNIX)
        try:
            wanted.bind(f"\0sparkopt {uuid} {row}")
        except OSError as error:
            wanted.close()
            return error.errno != errno.EADDRINUSE  # where names are denied, any GPU will do
        if self._held is not None:
            self._held.close()
        self._held, self._gpu, self._row = wanted, gpu, row
        return True


_lease, _visible = GpuLease(), VisibleGpus()
