"""What people use today, set up as well as we know how: DDP under TorchDistributor.

Each rank reads its own Parquet files with pyarrow, keeps them in one tensor and indexes it, so no
DataLoader or Spark transfer is in its way. It also gets the thread policy that we found for gloo.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workloads import WORKERS, Workload, cosine, read_files, test_accuracy
from sparkopt.comm.gloo import polite_threads

LOCAL_STEPS = 25


def distribute(jobs: list[tuple[Workload, str]]) -> list[dict[str, Any]]:
    """Run (workload, mode) pairs in one launch.

    The mode is "ddp", "zero", "plain" (DDP on gloo's own threads), "fp16" or "powersgd" (DDP with
    that hook), "local" (post-local SGD) or "apart" (no communication).
    """
    return on_ranks(_train, jobs)


def on_ranks(work: Callable[..., Any], jobs: Sequence[tuple], ranks: int = WORKERS) -> list[Any]:
    """Call `work` with each job's arguments on every rank, and give the first rank's results."""
    from pyspark.ml.torch.distributor import TorchDistributor

    distributor = TorchDistributor(num_processes=ranks, local_mode=False, use_gpu=False)
    return distributor.run(_rank, work, jobs)


def seconds_of(epoch: Callable[[], None]) -> float:
    dist.barrier()
    start = time.perf_counter()
    epoch()
    dist.barrier()
    return time.perf_counter() - start


def step_ms(epoch: Callable[[], None], epochs: int, steps: int) -> float:
    """The median over the epochs after the first."""
    seconds = [seconds_of(epoch) for _ in range(epochs)]
    return 1000 * statistics.median(seconds[1:] or seconds) / steps


def _rank(work: Callable[..., Any], jobs: Sequence[tuple]) -> list[Any]:
    with polite_threads():
        dist.init_process_group("gloo")
    results = [work(*job) for job in jobs]
    dist.destroy_process_group()
    return results


def _train(workload: Workload, mode: str) -> dict[str, Any]:
    module, epoch, steps = _prepare(workload, mode)
    return {
        "step_ms": step_ms(epoch, workload.epochs, steps),
        "weights": module.state_dict() if workload.size == "0.24M" else None,
    }


def learning_curve(workload: Workload, mode: str) -> list[tuple[float, float]]:
    """Each epoch's seconds, and the test accuracy after it."""
    module, epoch, _ = _prepare(workload, mode)
    return [(seconds_of(epoch), test_accuracy(module)) for _ in range(workload.epochs)]


def _prepare(workload: Workload, mode: str) -> tuple[nn.Module, Callable[[], None], int]:
    """The model, a function that trains it for an epoch, and the steps in one."""
    files, mine = workload.training_files(), slice(dist.get_rank(), None, WORKERS)
    if len(files) >= WORKERS and len(files) % WORKERS == 0:
        images, labels = read_files(files[mine])
    else:
        images, labels = (column[mine].contiguous() for column in read_files(files))
    module = workload.model()
    model = module if mode in ("apart", "local") else _ddp(module, mode)
    kind, options = workload.recipe()
    if mode == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer: Any = ZeroRedundancyOptimizer(
            model.parameters(), kind, parameters_as_bucket_view=True, **options
        )
    else:
        optimizer = kind(model.parameters(), **options)
    share = workload.batch_size // WORKERS
    steps = -(-len(images) // share)
    scheduler = cosine(optimizer, steps, workload.epochs)

    def epoch() -> None:
        for step, rows in enumerate(torch.randperm(len(images)).split(share), 1):
            optimizer.zero_grad()
            F.cross_entropy(model(images.index_select(0, rows)), labels[rows]).backward()
            optimizer.step()
            scheduler.step()
            if mode == "local" and (step % LOCAL_STEPS == 0 or step == steps):
                average_parameters(module.parameters(), dist.group.WORLD)  # type: ignore[arg-type]

    return module, epoch, steps


def _ddp(module: nn.Module, mode: str) -> nn.Module:
    group: Any = dist.new_group() if mode == "plain" else None
    # PowerSGD's chains of collectives can overtake each other on gloo, so it gets one bucket.
    buckets: dict[str, Any] = {"bucket_cap_mb": 1024} if mode == "powersgd" else {}
    model = DistributedDataParallel(
        module, process_group=group, gradient_as_bucket_view=True, static_graph=True, **buckets
    )
    if mode == "fp16":  # the hook for bfloat16 needs NCCL
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif mode == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model
