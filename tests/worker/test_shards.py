"""Shards in threads, with no Spark: any cut must give the unsharded optimizer's result."""

import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn, optim

from sparkopt.optim import LARS, NTASGD, NovoGrad
from sparkopt.optim.layerwise import Statistics
from sparkopt.training.objects import Participants
from sparkopt.worker.blueprint import group_options
from sparkopt.worker.layout import Layout
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.shard import Shard
from sparkopt.worker.state import cut, join

STOCK = (
    *(optim.SGD, optim.ASGD, optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
)
OPTIMIZERS = {
    **{kind.__name__: lambda m, kind=kind: kind(m.parameters(), lr=0.1) for kind in STOCK},
    "LARS": lambda m: LARS(m.parameters(), lr=0.1),
    "LARS by module": lambda m: LARS.for_module(m, lr=0.1),
    "NovoGrad": lambda m: NovoGrad(m.parameters(), lr=0.1, weight_decay=0.1),
    "NovoGrad max": lambda m: NovoGrad(m.parameters(), lr=0.1, norm_type=0),
    "NTASGD": lambda m: NTASGD(m.parameters(), lr=0.1, momentum=0.5),
}


def step_in_threads(shards, gradient, used, step):
    posted, meeting = {}, threading.Barrier(len(shards), timeout=30)

    def run(shard):
        calls = []

        def reduce(statistics):
            calls.append(posted.update({shard.worker: statistics}))
            meeting.wait()
            sums, maxima = (torch.stack(tables) for tables in zip(*posted.values(), strict=True))
            meeting.wait()
            return Statistics(sums.sum(0), maxima.amax(0))

        mine = gradient[shard.plan.spans[shard.worker]].clone()
        shard.update(
            {p.name: p.of_shard(mine) for p in shard.pieces if p.name in used}, step, reduce
        )
        assert len(calls) == shard.plan.reductions

    with ThreadPoolExecutor(len(shards)) as pool:
        list(pool.map(run, shards))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_cut_equals_one_process(name, seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Linear(*random.integers(1, 6, 2).tolist()) for _ in range(3))
    ).double()
    expected = copy.deepcopy(model)
    reference, ours = OPTIMIZERS[name](expected), Participants(model, OPTIMIZERS[name](model), None)
    layout, state = ours.layout, ours.state()
    weights, update = layout.flatten(state.tensors), state.update

    for number in range(1, 5):  # cut anew at each step, through the by-name state
        edges = [
            0,
            *sorted(random.integers(0, layout.size + 1, random.integers(1, 5))),
            layout.size,
        ]
        spans = tuple(slice(int(start), int(stop)) for start, stop in pairwise(edges))
        plan = Plan(len(spans), 0, layout, ours.blueprint, spans, clip_norm=3.0, clip_value=1.5)
        shards = [
            Shard(plan, w, weights[s], copy.deepcopy(cut(update, plan, w)))
            for w, s in enumerate(spans)
        ]
        gradient = torch.randn(layout.size, dtype=torch.float64)
        used = {name for name in layout.shapes if random.random() < 0.8}
        step_in_threads(shards, gradient, used, Step(number, 1, group_options(ours.optimizer)))
        update = join((shard.state() for shard in shards), plan)

        for key, parameter in expected.named_parameters():
            parameter.grad = layout.views(gradient)[key].clone() if key in used else None
        nn.utils.clip_grad_value_(expected.parameters(), 1.5)
        nn.utils.clip_grad_norm_(expected.parameters(), 3.0)
        reference.step()

    torch.testing.assert_close(
        layout.views(weights), dict(expected.state_dict()), rtol=1e-11, atol=1e-11
    )
    for key, parameter in expected.named_parameters():
        torch.testing.assert_close(update["optimizer"].get(key, {}), reference.state[parameter])


def test_the_even_cut_is_bigdls_and_the_layer_cut_keeps_modules_whole():
    shapes = {"a.weight": (2, 3), "a.bias": (2,), "b.weight": (1, 2), "b.bias": (1,)}
    layout = Layout(shapes, torch.float32)
    assert layout.even_cut(3) == (slice(0, 4), slice(4, 8), slice(8, 11))
    assert layout.layer_cut(2) == (slice(0, 8), slice(8, 11))


def test_the_worker_imports_no_pyspark():
    modules = (
        "sparkopt.optim, sparkopt.worker.state, sparkopt.worker.replica, sparkopt.worker.device"
    )
    code = f"import sys, {modules}; sys.exit('pyspark' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
