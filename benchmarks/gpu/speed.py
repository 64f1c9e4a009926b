"""A worker's step beside that of a plain loop with torch's fused optimizers."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu.runs import Recipe, Run, alone
from benchmarks.workloads import Workload
from sparkopt.model.program import autocast
from sparkopt.optim import BMUF, LARS, NovoGrad

_WARM_UP, _STEPS, _ROUNDS = 40, 20, 5


class Job(NamedTuple):
    model: Callable[[], nn.Module]
    inputs: Callable[[], Tensor]
    precision: str | None = None

    def rows(self) -> tuple[Tensor, Tensor]:
        inputs = self.inputs()
        return inputs, torch.randint(10, (len(inputs),))


def convolutional() -> nn.Module:
    """49 convolutions with batch norm, as many as a ResNet-50 has."""
    layers: list[nn.Module] = []
    for before, width, depth in ((3, 64, 10), (64, 128, 12), (128, 256, 18), (256, 512, 9)):
        for index in range(depth):
            inputs, stride = (width, 1) if index else (before, 2)
            convolution = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _transformer() -> nn.Module:
    """The size of BERT-base."""
    layers = (nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(12))
    return nn.Sequential(nn.Embedding(30522, 768), *layers, nn.Flatten(), nn.Linear(128 * 768, 10))


JOBS = {
    "MLP, 0.24M": Job(Workload("0.24M").model, partial(torch.rand, 256, 784)),
    "MLP, 100M": Job(Workload("100M").model, partial(torch.rand, 256, 784)),
    "CNN, 32M, bf16": Job(convolutional, partial(torch.rand, 256, 3, 96, 96), "bf16"),
    "Transformer, 109M, bf16": Job(_transformer, partial(torch.randint, 30522, (64, 128)), "bf16"),
}


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9, fused=True)


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-6, fused=True)


PLAIN = {"plain SGD": _sgd, "plain AdamW": _adamw}
OURS: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
    "SGD": _sgd,
    "AdamW": _adamw,
    "LARS": lambda model: LARS.for_module(model, lr=1e-5),
    "NovoGrad": lambda model: NovoGrad(model.parameters(), lr=1e-5),
    "BMUF + AdamW": lambda model: BMUF(_adamw(model), sync_iter=_STEPS),
}


def plain_loop(
    job: Job,
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    rows: tuple[Tensor, ...],
    steps: int,
) -> None:
    """Its batch is already pinned, as a DataLoader would leave it, and it never reads the loss."""
    device = next(model.parameters()).device
    for _ in range(steps):
        inputs, labels = (column.to(device, non_blocking=True) for column in rows)
        optimizer.zero_grad()
        with autocast(device, job.precision):
            loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()


def milliseconds(job: Job, device: torch.device) -> dict[str, float]:
    """The median step of each contender, over rounds in which they take turns."""
    rows = job.rows()
    pinned = tuple(column.pin_memory() for column in rows)
    with alone(device) as group:
        contenders: dict[str, Callable[[int], object]] = {}
        for name, make in PLAIN.items():
            model = job.model().to(device)
            contenders[name] = partial(plain_loop, job, make(model), model, pinned)
        for name, make in OURS.items():  # on the same model, which they leave as it is
            contenders[name] = Run(model, Recipe(make, precision=job.precision), rows, group).take
        for take in contenders.values():
            take(_WARM_UP)
        rounds = [list(_timed(contenders)) for _ in range(_ROUNDS)]
    return dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _timed(contenders: dict[str, Callable[[int], object]]) -> Iterator[float]:
    for take in contenders.values():
        torch.cuda.synchronize()
        began_at = time.perf_counter()
        take(_STEPS)
        torch.cuda.synchronize()
        yield 1000 * (time.perf_counter() - began_at) / _STEPS
