"""The operators in one step, beside a plain loop's. It needs no GPU."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu import speed
from benchmarks.gpu.runs import Recipe, Run, alone
from sparkopt.devices.transfers import tensors_in

JOBS = {
    "MLP": speed.JOBS["MLP, 0.24M"]._replace(inputs=partial(torch.rand, 2, 784)),
    "CNN": speed.Job(speed.convolutional, partial(torch.rand, 2, 3, 16, 16)),
}


class _Operators(TorchDispatchMode):
    """Counts those that touch the device. A view launches nothing."""

    count = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not (func.is_view or func is torch.ops.prim.device.default):
            self.count += not all(tensor.is_cpu for tensor in tensors_in((args, result)))
        return result


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-6, foreach=True)


def in_a_plain_step(job: speed.Job, device: torch.device) -> float:
    model, rows = job.model().to(device), job.rows()
    return _in_a_step(partial(speed.plain_loop, job, adamw(model), model, rows), 1, 1)


def in_our_step(job: speed.Job, device: torch.device, optimizer: Callable[..., Any]) -> float:
    """Over steps 5 to 7, which come between two that take checksums."""
    with alone(device) as group:
        return _in_a_step(Run(job.model(), Recipe(optimizer), job.rows(), group).take, 4, 3)


def _in_a_step(take: Callable[[int], object], warm_up: int, steps: int) -> float:
    take(warm_up)
    with _Operators() as operators:
        take(steps)
    return operators.count / steps


def device_operators(_: int) -> Iterator[str]:
    """In a process of its own, which cannot be rid of the simulated device again."""
    yield from subprocess.check_output([sys.executable, "-m", __name__], text=True).splitlines()


def _report() -> None:
    from tests.devices import simulated

    with simulated.running(device := simulated.install()):
        for name, job in JOBS.items():
            plain = in_a_plain_step(job, device)
            ours = (in_our_step(job, device, make) for make in (adamw, speed.OURS["LARS"]))
            print(
                "{}, operators: plain {:.0f}, AdamW {:.0f}, LARS {:.0f}".format(name, plain, *ours)
            )


if __name__ == "__main__":
    _report()
