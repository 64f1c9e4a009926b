"""A barrier worker's rounds on the device: their results, and how often the host waits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gpu import agreement, operators, speed
from benchmarks.gpu.runs import BLOCK, LOOPBACK, RECIPES, Run, alone, join
from sparkopt.engines.barrier.control import listen
from sparkopt.errors import NonFiniteError
from tests.devices import simulated

FACTORS = 8  # torch itself waits in the decomposition of each


def test_the_device_refuses_to_mix_and_counts_its_waits(device, count_waits):
    there = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    assert count_waits(lambda: (there * 2).sum()) == 0
    assert count_waits(lambda: (there.tolist(), bool(there[0]), torch.ones(3).to(device))) == 3


def test_every_optimizer_ends_where_it_does_on_the_cpu(device):
    found, expected = map(agreement.trained_alone, (device, torch.device("cpu")))
    torch.testing.assert_close(found, expected, rtol=0, atol=agreement.TOLERANCE)


@pytest.mark.parametrize(
    ("name", "mixed"), [("NovoGrad", False), ("K-FAC", False), ("BMUF", False), ("SGD", True)]
)
def test_two_workers_exchange_by_way_of_the_host_also_if_one_has_no_device(device, name, mixed):
    def take(run):
        with simulated.running(device):
            run.take(BLOCK)

    def weights(*devices):
        store, start = (
            listen(LOOPBACK),
            partial(agreement.start, devices_agree=len({*devices}) == 1),
        )
        with ThreadPoolExecutor(2) as threads, ExitStack() as stack:
            copy = stack.enter_context(store.dup())
            groups = threads.map(join, (0, 1), (2, 2), (store, copy), devices)
            runs = [start(RECIPES[name], stack.enter_context(group)) for group in groups]
            list(threads.map(take, runs))
            return [run.weights for run in runs]

    cpu = torch.device("cpu")
    found, expected = weights(device, cpu if mixed else device), weights(cpu, cpu)
    torch.testing.assert_close(found, expected, rtol=0, atol=agreement.TOLERANCE)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["SGD", "BMUF"])
def test_mixed_precision_is_near_full_precision_and_not_equal(device, name, precision):
    def moves(recipe):
        with alone(device) as group:
            run = agreement.start(recipe, group, torch.float32)
            before = run.weights
            run.take(agreement.STEPS)
            return run.weights - before

    full, mixed = moves(RECIPES[name]), moves(replace(RECIPES[name], precision=precision))
    assert 1e-5 < (mixed - full).norm() / full.norm() < 0.15  # fp16 skips a step to find its scale


@pytest.mark.parametrize("name", RECIPES)
def test_the_host_waits_only_at_the_end_of_a_span_or_a_block(device, count_waits, name):
    expected = 1 + 3 + FACTORS if name == "K-FAC" else 1
    assert agreement.steady_waits(RECIPES[name], device, count_waits) == expected


@pytest.mark.parametrize("name", ["SGD", "BMUF"])
@pytest.mark.parametrize(("precision", "expected"), [("bf16", 1), ("fp16", BLOCK + 1)])
def test_each_step_waits_for_the_loss_scale(device, count_waits, name, precision, expected):
    recipe = replace(RECIPES[name], precision=precision)
    assert agreement.steady_waits(recipe, device, count_waits) == expected


@pytest.mark.parametrize("name", operators.JOBS)
def test_a_step_has_few_more_operators_than_a_plain_loops(device, name):
    job = operators.JOBS[name]
    plain = operators.in_a_plain_step(job, device)
    assert operators.in_our_step(job, device, operators.adamw) <= plain + 15
    assert operators.in_our_step(job, device, speed.OURS["LARS"]) <= plain + 30


def written_to(how):
    def loss(output, target):
        how(target)[:20] = -100
        return F.cross_entropy(output, target)

    return loss


@pytest.mark.parametrize(
    ("loss", "waits"),
    [
        (lambda output, target: F.cross_entropy(output, target, ignore_index=1), 0),
        (lambda output, target: F.cross_entropy(output[9::2], target[9::2], ignore_index=1), 0),
        (lambda output, target: F.cross_entropy(output, target - 1, ignore_index=-1), 1),
        (lambda output, target: F.cross_entropy(output, target * 0, ignore_index=0), 1),
        (written_to(lambda target: target), 1),
        (written_to(lambda target: target.data), 1),
    ],
    ids=["ignored", "a view", "computed", "none counted", "written", "written through data"],
)
def test_the_host_counts_the_targets_that_it_uploaded_unless_they_changed(
    device, count_waits, loss, waits
):
    def trained(where):
        with alone(where) as group:
            run = agreement.start(recipe, group)
            return torch.tensor([figures[:2] for figures in run.take(3)]), run.weights

    recipe = replace(RECIPES["SGD"], loss=loss)
    torch.testing.assert_close(*map(trained, (device, torch.device("cpu"))))
    assert agreement.steady_waits(recipe, device, count_waits) == 1 + waits * BLOCK


class Failing(nn.Linear):
    """In its third pass it gives the bias an infinite gradient, or makes the loss NaN."""

    def __init__(self, spoils_loss):
        super().__init__(4, 3)
        self.spoils_loss = spoils_loss
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, rows):
        distance = self.passes.add_(1).sub(3).abs()
        spoilt = distance / distance if self.spoils_loss else (self.bias * 0 + distance).sqrt()
        return super().forward(rows) + spoilt


@pytest.mark.parametrize(
    ("spoils_loss", "fault"), [(True, "the loss is nan"), (False, "the gradient of 'bias'")]
)
def test_the_first_bad_step_of_a_span_is_named(device, spoils_loss, fault):
    rows = torch.randn(8, 4), torch.randint(3, (8,))
    with alone(device) as group, pytest.raises(NonFiniteError, match=f"At step 3 {fault}"):
        Run(Failing(spoils_loss), RECIPES["SGD"], rows, group).take(6)


def test_a_bad_step_is_named_although_the_next_one_raises(device):
    def loss(output, target):
        if output.isnan().any():
            raise ValueError("the scores are NaN")
        return F.cross_entropy(output, target)

    rows, recipe = (torch.randn(8, 4), torch.randint(3, (8,))), replace(RECIPES["SGD"], loss=loss)
    with alone(device) as group, pytest.raises(NonFiniteError, match="At step 3 the gradient"):
        Run(Failing(spoils_loss=False), recipe, rows, group).take(6)
