import numpy as np
import pytest
import torch
from torch.testing import assert_close

from sparkopt.optim import LAMB
from tests.optim.cases import double


def reference(w, grads, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01):
    """One tensor's weights after each step, straight from the formulas."""
    m = v = 0
    for t, g in enumerate(grads, start=1):
        m = betas[0] * m + (1 - betas[0]) * g
        v = betas[1] * v + (1 - betas[1]) * g**2
        u = m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps) + weight_decay * w
        r = np.linalg.norm(w) / np.linalg.norm(u) if w.any() and u.any() else 1
        w = w - lr * r * u
        yield w


@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.3}, {"weight_decay": 0}],
    ids=["defaults", "large", "no decay"],
)
def test_matches_the_formulas(options):
    random = np.random.default_rng(0)
    starts = [random.normal(size=(4, 3)), np.zeros(3), random.normal(size=5), np.array(2.0)]
    grads = [random.normal(size=(20, *start.shape)) for start in starts]
    grads[2][:3] = 0  # without decay, u is zero too
    params = list(map(double, starts))
    optimizer = LAMB(params, **options)
    expected = [list(reference(w, g, **options)) for w, g in zip(starts, grads, strict=True)]
    for step in range(20):
        for param, grad in zip(params, grads, strict=True):
            param.grad = double(grad[step])
        optimizer.step()
        assert_close(params, [double(path[step]) for path in expected], rtol=1e-12, atol=1e-15)


def test_a_tensor_counts_only_the_steps_in_which_it_has_a_gradient():
    always, seldom, grads = double([1, 2]), double([3, 4]), torch.randn(6, 2).double()
    optimizer = LAMB([always, seldom], lr=0.1)
    for step, grad in enumerate(grads):
        always.grad, seldom.grad = grad, grad if step % 2 else None
        optimizer.step()
    *_, expected = reference(np.array([3.0, 4.0]), grads[1::2].numpy(), lr=0.1)
    assert_close(seldom, double(expected), rtol=1e-12, atol=0)


def test_a_group_that_does_not_adapt_takes_adams_steps_without_decay():
    weight, bias, twin = double([1, 2]), double([3, 4]), double([3, 4])
    groups = [{"params": [weight]}, {"params": [bias], "adapt": False}]
    lamb, adam = LAMB(groups, lr=0.1, weight_decay=0.5), torch.optim.Adam([twin], 0.1, eps=1e-6)
    for grad in torch.randn(10, 2).double():
        weight.grad = bias.grad = twin.grad = grad
        lamb.step()
        adam.step()
    assert_close(bias, twin, rtol=1e-12, atol=0)
