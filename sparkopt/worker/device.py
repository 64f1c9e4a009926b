"""The device of a task."""

from typing import Any

import torch

from sparkopt.errors import ClusterError


def assigned_gpu(task: Any) -> int | None:
    """The GPU that Spark gave to this `TaskContext`, as an index into the visible devices."""
    resource = task.resources().get("gpu") if task is not None else None
    return int(resource.addresses[0]) if resource is not None and resource.addresses else None


def cuda_is_usable() -> bool:
    return torch.cuda.is_available()


def task_device(task: Any, requested: str | None = None) -> torch.device:
    """The task's GPU, else the CPU with the task's cores. `requested` overrides the choice."""
    gpu = assigned_gpu(task)
    if requested == "cuda" and not cuda_is_usable():
        raise ClusterError(
            'device="cuda" was asked for, but an executor has no CUDA; leave it out.'
        )
    if requested == "cuda" or (requested is None and gpu is not None and cuda_is_usable()):
        if gpu is None:  # Spark schedules no GPUs here, as on Databricks single-node compute
            gpu = (task.partitionId() if task is not None else 0) % torch.cuda.device_count()
        torch.cuda.set_device(gpu)
        return torch.device("cuda", gpu)
    if task is not None and torch.get_num_threads() != (cores := max(int(task.cpus()), 1)):
        torch.set_num_threads(cores)
    return torch.device("cpu")
