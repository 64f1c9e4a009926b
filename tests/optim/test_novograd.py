import inspect

import pytest
import torch
from torch.testing import assert_close

from sparkopt.optim import NovoGrad
from tests.optim.cases import assert_matches, double, each_case, set_grads

APEX = {"betas": (0.9, 0.999), "reg_inside_moment": False}


@each_case("novograd_apex_reference", "novograd_kernel_transcription")
def test_matches_apex(case):
    params = [double(values) for values in case["inputs"]["params"]]
    optimizer = NovoGrad(params, **APEX | case["options"])
    for grads, expected in zip(case["inputs"]["grads"], case["expected"], strict=True):
        set_grads(params, grads)
        optimizer.step()
        for index, param in enumerate(params):
            assert_matches(param, expected["params"][index], case)
            for name in ("exp_avg", "grad_norm"):
                assert_matches(optimizer.state[param][name], expected[name][index], case)


def test_arguments_come_in_apexs_order():
    assert " ".join(inspect.signature(NovoGrad).parameters) == (
        "params lr bias_correction betas eps weight_decay amsgrad reg_inside_moment "
        "grad_averaging norm_type init_zero set_grad_none"
    )


@pytest.mark.parametrize("set_grad_none", [True, False])
def test_set_grad_none(set_grad_none):
    param = torch.ones(2)
    param.grad = torch.ones(2)
    NovoGrad([param], set_grad_none=set_grad_none).zero_grad()
    assert param.grad is None if set_grad_none else param.grad.tolist() == [0, 0]


def test_a_parameter_that_joins_late_counts_its_own_steps():
    early, late, alone = (double([1, 2]) for _ in range(3))
    optimizer, reference = NovoGrad([early, late]), NovoGrad([alone])
    early.grad = double([5, 6])
    optimizer.step()
    for grad in ([1, -3], [2, 2]):
        set_grads([late, alone], [grad, grad])
        optimizer.step()
        reference.step()
    assert_close(late, alone, rtol=0, atol=0)


def test_a_zero_gradient_without_eps_moves_nothing():
    param = torch.ones(2)
    param.grad = torch.zeros(2)
    NovoGrad([param], eps=0).step()
    assert param.tolist() == [1, 1]


def test_a_beta2_close_to_one_is_not_rounded_in_float32():
    param = torch.ones(1)
    optimizer = NovoGrad([param], betas=(0.9, 0.99999), norm_type=0)
    for grad in (0.0, 1.0):
        param.grad = torch.tensor([grad])
        optimizer.step()
    assert optimizer.state[param]["grad_norm"].item() == pytest.approx(1e-5, rel=1e-6)


def test_steps_are_as_long_as_the_rate_soon_after_large_first_gradients():
    """With apex's defaults they would be a hundred times shorter."""
    weight = torch.zeros(1)
    optimizer = NovoGrad([weight], lr=1)
    for step in range(200):
        weight.zero_().grad = torch.tensor([100.0 if step < 5 else 1.0])
        optimizer.step()
    assert weight.item() == pytest.approx(-1, rel=1e-3)
