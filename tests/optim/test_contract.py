"""What torch.optim promises, checked for every optimizer in the table of names."""

import copy
import io
import math
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.testing import assert_close

from sparkopt.optim import BMUF, KFAC, LAMB, LARS, NTASGD, DiLoCo, NovoGrad
from sparkopt.optim.names import WRAPPERS, default_options
from tests.optim.cases import OURS


def triggered(params, lr):
    optimizer = NTASGD(params, lr, momentum=0.5, non_monotone_interval=0)
    optimizer.observe(1.0)
    optimizer.observe(2.0)
    return optimizer


def blocks_of(inner, **options):
    return lambda params, lr: BMUF(inner(params, lr), 0.3, 3, **options)


# Every row of the table runs with its defaults, alone and inside BMUF, unless it is named here.
STEPPERS = {
    **OURS,
    **{f"bmuf-{name}": blocks_of(kind) for name, kind in OURS.items()},
    "lars": partial(LARS, momentum=0.9, trust=0.2),
    "lars-shared": partial(LARS, shared_norm=True),
    "lamb-unadapted": partial(LAMB, adapt=False),
    "novograd": partial(NovoGrad, weight_decay=0.01, bias_correction=False),
    "novograd-paper": partial(NovoGrad, reg_inside_moment=True, bias_correction=False),
    "novograd-max": partial(NovoGrad, norm_type=0, init_zero=True),
    "ntasgd": partial(NTASGD, momentum=0.5),
    "ntasgd-triggered": triggered,
    "bmuf-sgd": blocks_of(partial(SGD, momentum=0.5)),
    "bmuf-adamw": blocks_of(AdamW, variant="fairseq", warmup_iterations=5),
    "bmuf-lars": blocks_of(LARS, variant="classic"),
    "bmuf-novograd": blocks_of(partial(NovoGrad, bias_correction=False)),
    "bmuf-ntasgd": blocks_of(triggered),
}
PRECONDITIONERS = {
    "kfac": {},
    "kfac-inverse": {"method": "inverse", "factor_init": "first_batch", "damping": 0.1},
    "kfac-sparse": {"sparse": True, "sparse_ratio": 0.5, "damping": 0.1},
}
every_stepper = pytest.mark.parametrize("name", STEPPERS)
every_optimizer = pytest.mark.parametrize("name", [*STEPPERS, *PRECONDITIONERS])


def network(dtype=torch.float64):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(dtype)


def build(name, model):
    if name in PRECONDITIONERS:
        return KFAC(model, 0.05, fac_update_freq=2, kfac_update_freq=6, **PRECONDITIONERS[name])
    return STEPPERS[name](model.parameters(), 0.05)


def backward(model):
    inputs = torch.randn(16, 3, generator=torch.Generator().manual_seed(1)).to(model[0].weight)
    loss = (model(inputs)[:, 0] - inputs[:, 0] + inputs[:, 1]).square().mean()
    loss.backward()
    return loss


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = backward(model)
        optimizer.step()
        if isinstance(optimizer, KFAC):
            SGD(model.parameters(), optimizer.param_groups[0]["lr"]).step()
    return loss.item()


def assert_identical(first, second):
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@every_optimizer
def test_fits_a_linear_target(name):
    model = network()
    optimizer = build(name, model)
    assert train(model, optimizer, 1) > 1
    train(model, optimizer, 100)
    optimizer.param_groups[0]["lr"] = 0.01
    assert train(model, optimizer, 50) < 0.1


@every_optimizer
def test_closure_runs_once_with_gradients_and_its_loss_is_returned(name):
    model = network()
    twin = copy.deepcopy(model)
    losses = []

    def closure():
        losses.append(backward(model))
        return losses[-1]

    with torch.no_grad():
        returned = build(name, model).step(closure=closure)
    optimizer = build(name, twin)
    backward(twin)
    optimizer.step()
    assert len(losses) == 1 and returned is losses[0]
    assert_identical(model, twin)
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


@every_stepper
def test_groups_step_like_separate_optimizers(name):
    model = network()
    twin = copy.deepcopy(model)
    joint = STEPPERS[name]([{"params": model[0].parameters()}], 0.05)
    joint.add_param_group({"params": model[2].parameters(), "lr": 0.01})
    apart = [STEPPERS[name](twin[0].parameters(), 0.05), STEPPERS[name](twin[2].parameters(), 0.01)]
    train(model, joint, 7)
    for _ in range(7):
        twin.zero_grad()
        backward(twin)
        for optimizer in apart:
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-12, atol=0)


@every_optimizer
def test_a_parameter_without_a_gradient_stays_put(name):
    model = network()
    model[1].unused = nn.Linear(2, 2).double()
    before = copy.deepcopy(model[1])
    optimizer = build(name, model)
    optimizer.step()
    train(model, optimizer, 8)
    assert_identical(model[1], before)
    assert model[1].unused.weight.grad is None


@every_stepper
def test_gradients_are_left_as_they_were(name):
    model = network(torch.float32)
    backward(model)
    before = [param.grad.clone() for param in model.parameters()]
    build(name, model).step()
    assert_close([param.grad for param in model.parameters()], before, rtol=0, atol=0)


@every_optimizer
@pytest.mark.filterwarnings("error::UserWarning:torch.optim.lr_scheduler")
def test_a_scheduler_sets_the_rate(name):
    model = network()
    twin, unscheduled = copy.deepcopy(model), copy.deepcopy(model)
    optimizer, by_hand = build(name, model), build(name, twin)
    scheduler = LambdaLR(optimizer, lambda step: 0.5**step)
    for step in range(4):
        train(model, optimizer, 1)
        scheduler.step()
        by_hand.param_groups[0]["lr"] = 0.05 * 0.5**step
        train(twin, by_hand, 1)
    train(unscheduled, build(name, unscheduled), 4)
    assert_identical(model, twin)
    assert not torch.equal(model[0].weight, unscheduled[0].weight)


@every_stepper
def test_one_cycle_finds_the_momentum(name):
    optimizer = build(name, network())
    OneCycleLR(optimizer, 0.1, total_steps=10, max_momentum=0.77, base_momentum=0.6)
    group = optimizer.param_groups[0]
    assert (group["betas"][0] if "betas" in group else group["momentum"]) == pytest.approx(0.77)


@every_optimizer
def test_step_hooks_run_once(name):
    model = network()
    SGD(model.parameters(), 0.1)  # makes torch wrap SGD.step, which NTASGD builds on
    optimizer, calls = build(name, model), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train(model, optimizer, 1)
    assert calls == [1]


def through_state_dict(name, model, optimizer):
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    restored = network(model[0].weight.dtype)
    fresh = build(name, restored)
    restored.load_state_dict(weights)
    fresh.load_state_dict(state)
    return restored, fresh


@every_optimizer
@pytest.mark.parametrize("steps_before", [0, 4])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "round_trip",
    [
        through_state_dict,
        lambda name, *pair: copy.deepcopy(pair),
        lambda name, *pair: pickle.loads(pickle.dumps(pair)),
    ],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_a_round_trip_continues_identically(name, round_trip, dtype, steps_before):
    model = network(dtype)
    optimizer = build(name, model)
    if steps_before:
        train(model, optimizer, steps_before)
    restored, resumed = round_trip(name, model, optimizer)
    train(model, optimizer, 7)
    train(restored, resumed, 7)
    assert_identical(model, restored)
    assert_close(optimizer.state_dict()["state"], resumed.state_dict()["state"], rtol=0, atol=0)


def construct(name, **options):
    model = network()
    if wrapper := {"bmuf": BMUF, "diloco": DiLoCo}.get(name):
        return wrapper(SGD(model.parameters(), 0.1), **options)
    return KFAC(model, **options) if name == "kfac" else OURS[name](model.parameters(), **options)


BAD_BETAS = [(1, 0.9), (0.9, -0.1), (0.9, math.nan), (0.9,)]
INVALID = {
    "lars": {"lr": [-1], "trust": [0, 1.1], "momentum": [-1], "weight_decay": [-1, math.inf]}
    | {"zero_weight_scale": [0]},
    "lamb": {"lr": [-1], "betas": BAD_BETAS, "eps": [0], "weight_decay": [-1], "adapt": []},
    "novograd": {"lr": [-1], "eps": [-1], "weight_decay": [-1], "norm_type": [1], "amsgrad": [True]}
    | {"betas": BAD_BETAS},
    "ntasgd": {"lr": [-1], "momentum": [-1], "weight_decay": [-1], "dampening": []}
    | {"non_monotone_interval": [-1, 1.5]},
    "bmuf": {"block_momentum": [-0.1, 1, "automatic"], "sync_iter": [0, 2.5, True], "block_lr": [0]}
    | {"variant": [], "warmup_iterations": [-1]},
    "diloco": {"sync_iter": [0, 2.5, True], "outer_lr": [0], "outer_momentum": [-0.1, 1]},
    "kfac": {"lr": [-1], "method": [], "factor_decay": [0, 1.1], "damping": [0], "kl_clip": [0]}
    | {"fac_update_freq": [0], "kfac_update_freq": [0], "diag_blocks": [0], "diag_warmup": [-1]}
    | {"sparse_ratio": [0, 2], "exclude_parts": [], "gradient_clip": [], "factor_init": []}
    | {"max_factor_size": [0], "distribute_layer_factors": []},
}


def checked_options():
    """Every numeric option of every row, and the others that INVALID lists."""
    for name in [*OURS, *WRAPPERS]:
        numeric = {key: [] for key, v in default_options(name).items() if type(v) in (int, float)}
        for option, values in (numeric | INVALID.get(name, {})).items():
            yield pytest.param(name, option, values, id=f"{name}-{option}")


@pytest.mark.parametrize(("name", "option", "values"), list(checked_options()))
def test_a_bad_argument_is_named(name, option, values):
    for value in [*values, math.nan, "wrong"]:
        with pytest.raises(ValueError, match=option):
            construct(name, **{option: value})


@pytest.mark.parametrize("name", OURS)
def test_a_bad_option_in_a_group_is_refused(name):
    with pytest.raises(ValueError, match="lr"):
        STEPPERS[name]([{"params": network().parameters(), "lr": math.nan}], 0.1)


@pytest.mark.parametrize("name", ["ntasgd", "bmuf-sgd", "kfac"])
def test_another_optimizers_state_is_refused(name):
    model = network()
    with pytest.raises(ValueError, match="did not write"):
        build(name, model).load_state_dict(SGD(model.parameters(), 0.1).state_dict())


def test_importing_the_optimizers_does_not_import_pyspark():
    code = "import sys, sparkopt.optim; sys.exit('pyspark' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
