"""Our workers on a device against the same workers on the CPU, in float64."""

import multiprocessing
import os
import socket
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed

import numpy as np
import torch
from torch import nn

from benchmarks.gpu.runs import BLOCK, COMPRESSED, LOOPBACK, RECIPES, Recipe, Run, alone, join
from sparkopt.comm.group import Group
from sparkopt.engines.barrier.control import listen

TOLERANCE, STEPS = 1e-9, 4 * BLOCK
_DEADLINE_SECONDS = 120

Weights = dict[str, np.ndarray]  # by recipe


def start(recipe: Recipe, group: Group, dtype: torch.dtype = torch.float64, **more: bool) -> Run:
    """Four layers and a batch norm."""
    torch.manual_seed(0)
    hidden = (layer for _ in range(2) for layer in (nn.Tanh(), nn.Linear(33, 33)))
    model = nn.Sequential(
        nn.Linear(20, 33), nn.Tanh(), nn.BatchNorm1d(33), *hidden, nn.Linear(33, 5)
    )
    rows = torch.randn(64, 20, dtype=dtype), torch.randint(5, (64,))
    return Run(model.to(dtype), recipe, rows, group, **more)


def trained(group: Group) -> Weights:
    runs = {name: start(recipe, group) for name, recipe in (RECIPES | COMPRESSED).items()}
    for run in runs.values():
        run.take(STEPS)
    return {name: run.weights.numpy() for name, run in runs.items()}


def trained_alone(device: torch.device) -> Weights:
    with alone(device) as group:
        return trained(group)


def trained_in_a_pair(device_type: str, nccl: bool) -> list[Weights]:
    """What each of two processes ends with."""
    with listen(LOOPBACK) as store:
        pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
        ranks = [pool.submit(_as_rank, rank, store, device_type, nccl) for rank in range(2)]
        try:
            return [rank.result() for rank in as_completed(ranks, _DEADLINE_SECONDS)]
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()
            raise
        finally:
            pool.shutdown()


def as_another_host() -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts and uses sockets."""
    if torch.cuda.device_count() == 1:
        os.environ["NCCL_HOSTID"] = f"process {os.getpid()}"


def _as_rank(rank: int, store: socket.socket, device_type: str, nccl: bool) -> Weights:
    torch.set_num_threads(1)
    device = torch.device(device_type)
    if device_type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
        as_another_host()
    with join(rank, 2, store, device) as group:
        if nccl:
            group.add_nccl(encodes=True)
        weights = trained(group)
        group.all_gather_objects(None)  # so that neither hangs up before the other is done
        return weights


def cuda_waits(work: Callable[[], object]) -> int:
    """How often torch makes the host wait for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def steady_waits(recipe: Recipe, device: torch.device, count: Callable[..., int]) -> int:
    """In one span of `BLOCK` steps, with one refresh of K-FAC, past the first steps' checks."""
    with alone(device) as group:
        run = start(recipe, group, torch.float32)
        run.take(STEPS)
        return count(lambda: run.take(BLOCK))
