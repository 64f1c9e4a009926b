"""A barrier worker with no Spark around it, which trains on one batch again and again."""

import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparkopt.algorithms.choice import user_objects
from sparkopt.comm.compression import CODECS
from sparkopt.comm.group import Group
from sparkopt.data.columns import pack
from sparkopt.data.order import BatchAddress
from sparkopt.data.selection import Selection
from sparkopt.data.tensors import storage_floats
from sparkopt.engines.barrier.control import listen
from sparkopt.engines.barrier.rank import Rank
from sparkopt.model.pickling import pack_for_workers
from sparkopt.model.program import Program
from sparkopt.model.replica import Replica
from sparkopt.optim import BMUF, KFAC, LAMB, LARS, NTASGD, NovoGrad
from sparkopt.params.optimizer_spec import group_options
from sparkopt.params.plan import Plan, Step

LOOPBACK, BLOCK, REFRESH = "127.0.0.1", 5, 5


@dataclass(frozen=True)
class Recipe:
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    preconditioned: bool = False
    clip_norm: float | None = None
    precision: str | None = None
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    compression: str | None = None
    micro_batch_size: int | None = None
    shards: bool = True  # among several workers


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def _triggered(model: nn.Module) -> NTASGD:
    optimizer = NTASGD(model.parameters(), lr=0.01, non_monotone_interval=0)
    for metric in (1, 2):
        optimizer.observe(metric)
    return optimizer


RECIPES = {
    "SGD": Recipe(sgd),
    "AdamW, clipped": Recipe(lambda m: torch.optim.AdamW(m.parameters()), clip_norm=0.1),
    "LARS": Recipe(lambda m: LARS.for_module(m, lr=0.01)),
    "LAMB": Recipe(lambda m: LAMB(m.parameters(), lr=0.01), loss=F.multi_margin_loss),
    "NovoGrad": Recipe(lambda m: NovoGrad(m.parameters(), lr=0.01, norm_type=0)),
    "NT-ASGD": Recipe(_triggered),
    "K-FAC": Recipe(sgd, preconditioned=True),
    "BMUF": Recipe(lambda m: BMUF(LARS.for_module(m, lr=0.01), 0.5, BLOCK), clip_norm=0.1),
    "BMUF + SGD": Recipe(lambda m: BMUF(sgd(m), 0.5, BLOCK), loss=F.multi_margin_loss),
}
COMPRESSED = {
    "SGD, bf16": Recipe(sgd, compression="bf16"),
    "BMUF, int8": Recipe(lambda m: BMUF(sgd(m), 0.5, BLOCK), compression="int8"),
}


def join(rank: int, size: int, store: socket.socket, device: torch.device) -> "closing[Group]":
    """Every rank is given a copy of one listening socket, on which the first serves the store."""
    at = store.getsockname()
    return closing(Group(rank, size, LOOPBACK, at, None if rank else store, device))


def alone(device: torch.device) -> "closing[Group]":
    return join(0, 1, listen(LOOPBACK), device)


class Run:
    """`model` is left as it is."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        rows: tuple[Tensor, Tensor],
        group: Group,
        devices_agree: bool = True,
    ) -> None:
        program = Program(model, recipe.loss, precision=recipe.precision)
        kfac = None
        if recipe.preconditioned:
            kfac = KFAC(model, 0.01, damping=0.1, fac_update_freq=REFRESH, kfac_update_freq=REFRESH)
        self._objects = objects = user_objects(program, recipe.optimizer(model), kfac)
        layout, sharded = objects.layout, objects.is_sharded(recipe.shards and group.size > 1)
        self._plan = Plan(
            *(0, layout, objects.spec),
            objects.cuts(group.size, sharded, in_buckets=True),
            clip_norm=recipe.clip_norm,
            scales_loss=recipe.precision == "fp16",
            micro_batch_size=recipe.micro_batch_size,
            synchronous=objects.synchronous,
            connected=True,
            codec=CODECS[recipe.compression],
        )
        self._batch, self._steps = BatchAddress(0, 0, 0, len(rows[0])), 0
        share = _packed(*(column[group.rank :: group.size] for column in rows), layout.dtype)
        algorithm = objects.algorithm(self._plan)
        replica = Replica(pack_for_workers(program), self._plan, group.device)
        self._rank = Rank(algorithm, replica, group, lambda _: share, devices_agree=devices_agree)
        start, *states, _ = algorithm.place(objects.state())
        self._rank.load(start, *(of and of(group.rank) for of in states))

    def take(self, steps: int) -> list[Any]:
        """As one span, and gives each one's figures. Under BMUF they are whole blocks."""
        objects, rounds, end = self._objects, list[Any](), self._steps + steps
        while self._steps < end:
            first, options = self._steps + 1, group_options(objects.optimizer)
            self._steps += objects.steps_to_sync() or 1
            numbers = range(first, self._steps + 1)
            rounds += objects.rounds(self._plan, [Step(n, self._batch, options) for n in numbers])
        return [step for report in self._rank.run(rounds)[0] for step in report.steps]

    @property
    def weights(self) -> Tensor:
        return self._rank.model.weights.to("cpu", copy=True)


def _packed(inputs: Tensor, labels: Tensor, dtype: torch.dtype) -> pa.RecordBatch:
    cells = pa.array(inputs.flatten().numpy())
    for length in reversed(inputs.shape[1:]):
        cells = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, length, np.int32), cells)
    columns, shapes = {"x": cells, "y": pa.array(labels.numpy())}, (inputs.shape[1:], ())
    rows = np.arange(len(labels))
    return pack(
        columns, rows, tuple(map(tuple, shapes)), Selection.of("x", "y"), storage_floats(dtype)
    )
