import copy
import math

import pytest
import torch
from torch.testing import assert_close

from sparkopt.optim import NTASGD
from tests.optim.cases import assert_matches, double, each_case, set_grads


@each_case("ntasgd")
def test_matches_the_reference_class(case):
    options = dict(case["options"])
    del options["dataset_size"], options["batch_size"], options["logging_interval"]
    params = [double(values) for values in case["inputs"]["params"]]
    optimizer = NTASGD([{"params": [param]} for param in params], **options)
    metrics = iter(case["inputs"]["validation_values"])
    for grads, expected in zip(case["inputs"]["grads"], case["expected"], strict=True):
        set_grads(params, grads)
        optimizer.step()
        if expected["evaluated"]:
            optimizer.observe(next(metrics))
        assert optimizer.triggered == (expected["average"] is not None)
        with optimizer.averaged():
            for param, mean in zip(params, expected["average"] or expected["params"], strict=True):
                assert_matches(param, mean, case)
        for param, values in zip(params, expected["params"], strict=True):
            assert_matches(param, values, case)


def descending(dtype=torch.float64, steps=2):
    """A weight that is 0 at the trigger and then falls by 1 at each step."""
    param = torch.zeros((), dtype=dtype)
    optimizer = NTASGD([param], non_monotone_interval=0)
    assert [optimizer.observe(1), optimizer.observe(2)] == [False, True]
    param.grad = torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    return param, optimizer


def test_swapping_twice_either_way_loses_nothing():
    param, optimizer = descending()
    optimizer.average()
    optimizer.average()
    with optimizer.averaged():
        pass
    assert optimizer.swapped and param == -1
    with pytest.raises(RuntimeError, match="revert"):
        optimizer.step()
    optimizer.revert()
    optimizer.revert()
    assert not optimizer.swapped and param == -2


def test_an_exception_still_reverts():
    param, optimizer = descending()
    with pytest.raises(KeyError), optimizer.averaged():
        raise KeyError
    assert param == -2


def test_a_checkpoint_taken_while_swapped_keeps_the_iterate_and_the_log():
    param, optimizer = descending()
    with optimizer.averaged():
        restored, saved = param.clone(), optimizer.state_dict()
    resumed = NTASGD([restored])
    resumed.load_state_dict(saved)
    assert resumed.swapped and resumed.triggered
    assert resumed.log == copy.deepcopy(optimizer).log == [1, 2]
    resumed.revert()
    assert restored == -2


def test_a_parameter_without_a_gradient_is_still_averaged():
    param, optimizer = descending()
    param.grad = None
    optimizer.step()
    optimizer.average()
    assert_close(param, double((0 - 1 - 2 - 2) / 4))


def test_the_average_of_bfloat16_weights_does_not_stall():
    param, optimizer = descending(torch.bfloat16, steps=200)
    param.grad = None
    for _ in range(799):
        optimizer.step()
    assert optimizer.state[param]["average"].item() == pytest.approx(-179.9, rel=1e-4)


def test_nan_is_refused_and_not_logged():
    optimizer = NTASGD([torch.zeros(1)])
    with pytest.raises(ValueError, match="NaN"):
        optimizer.observe(math.nan)
    assert optimizer.log == []


def test_groups_cannot_disagree_about_the_interval():
    with pytest.raises(ValueError, match="one trigger"):
        NTASGD([{"params": [torch.zeros(1)], "non_monotone_interval": 2}])
