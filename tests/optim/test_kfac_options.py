"""Each option of K-FAC, against the dense Kronecker product where there is one to compare."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparkopt.optim import KFAC
from sparkopt.optim.kfac.linalg import damped_inverse, eigen_decompositions


def matrix(layer):
    return torch.cat([layer.weight.grad.flatten(1), layer.bias.grad[:, None]], 1)


def step(layer, kfac, epoch=None, x=None):
    """One step on a single layer. Gives its gradient before and after."""
    if x is None:
        shape = (5, 2, 3, 3) if isinstance(layer, nn.Conv2d) else (5, layer.in_features)
        x = torch.randn(shape).to(layer.weight)
    kfac.zero_grad()
    layer(x).square().mean().backward()
    raw = matrix(layer)
    kfac.step(epoch)
    return raw, matrix(layer)


def solve(a, g, gradient, method="eigen", damping=0.03):
    def damped(factor):
        return factor + damping * torch.eye(len(factor), dtype=factor.dtype)

    fisher = damped(torch.kron(g, a)) if method == "eigen" else torch.kron(damped(g), damped(a))
    return torch.linalg.solve(fisher, gradient.flatten()).view_as(gradient)


@pytest.fixture
def layer():
    return nn.Linear(3, 2).double()


@pytest.mark.parametrize("method", ["eigen", "inverse"])
@pytest.mark.parametrize("kl_clip", [1e9, 1e-5])
def test_solves_the_damped_system_and_damping_never_builds_up(layer, method, kl_clip):
    options = {"fac_update_freq": 1, "kfac_update_freq": 1, "factor_decay": 0.5}
    kfac = KFAC(layer, 0.3, method=method, damping=0.2, kl_clip=kl_clip, **options)
    a = None
    for _ in range(3):
        x = torch.randn(5, 3).double()
        raw, result = step(layer, kfac, x=x)
        rows = nn.functional.pad(x, (0, 1), value=1)
        batch = rows.T @ rows / 5
        a = batch + 0.1 * torch.eye(4).double() if a is None else 0.5 * a + 0.5 * batch
        solved = solve(a, kfac.curvature.factors["", "G"], raw, method, 0.2)
        scale = min(1, (kl_clip / (0.3**2 * (solved * raw).sum())) ** 0.5)
        assert (scale < 1) == (kl_clip < 1)
        assert_close(result, scale * solved)


def test_the_two_intervals(layer):
    kfac = KFAC(layer, fac_update_freq=2, kfac_update_freq=4)
    changed = {"factors": [], "decompositions": []}
    for number in range(7):
        before = kfac.state_dict()
        step(layer, kfac)
        for name, steps in changed.items():
            if before[name].get(("", "A")) is not kfac.state_dict()[name]["", "A"]:
                steps.append(number)
    assert changed == {"factors": [0, 2, 4, 6], "decompositions": [0, 4]}


def test_a_decay_of_one_keeps_the_identity(layer):
    kfac = KFAC(layer, factor_decay=1, factor_init="identity", damping=1, kl_clip=1e9)
    raw, result = step(layer, kfac)
    assert_close(result, raw / 2)


@pytest.mark.parametrize("method", ["eigen", "inverse"])
@pytest.mark.parametrize(
    ("epoch", "a_sizes", "g_sizes"),
    [(0, [9], [3]), (1, [2, 2, 2, 3], [1, 1, 1]), (None, [2, 2, 2, 3], [1, 1, 1])],
)
def test_diagonal_blocks_after_their_warm_up(method, epoch, a_sizes, g_sizes):
    conv = nn.Conv2d(2, 3, 2).double()
    with pytest.warns(UserWarning, match="diag_blocks"):
        kfac = KFAC(conv, method=method, diag_blocks=4, diag_warmup=1, kl_clip=1e9)
    raw, result = step(conv, kfac, epoch)
    a, g = (
        kfac.curvature.factors["", kind] * torch.block_diag(*(torch.ones(n, n) for n in sizes))
        for kind, sizes in {"A": a_sizes, "G": g_sizes}.items()
    )
    assert_close(result, solve(a, g, raw, method))


def test_hooks_can_be_switched_between_steps(layer):
    kfac = KFAC(layer, hook_enabled=False, fac_update_freq=1, kfac_update_freq=1)
    assert torch.equal(*step(layer, kfac))
    kfac.hook_enabled = True
    step(layer, kfac)
    factors = copy.deepcopy(kfac.curvature.factors)
    kfac.hook_enabled = False
    assert not torch.equal(*step(layer, kfac))
    assert_close(kfac.curvature.factors, factors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("parts", "factors", "decompositions"),
    [
        ("ComputeFactor", 0, 0),
        ("CommunicateFactor,ComputeInverse", 2, 0),
        ("CommunicateInverse", 2, 2),
    ],
)
def test_excluded_parts_are_skipped_with_a_warning(layer, parts, factors, decompositions):
    with pytest.warns(UserWarning, match="profiling"):
        kfac = KFAC(layer, exclude_parts=parts, kl_clip=1e-12)
    raw, result = step(layer, kfac)
    curvature = kfac.curvature
    assert (len(curvature.factors), len(curvature.decompositions)) == (factors, decompositions)
    assert_close(result, solve(*curvature.factors.values(), raw) if decompositions else raw)


def test_only_doubtful_intervals_warn(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        KFAC(layer)
    with pytest.warns(UserWarning, match="multiple") as caught:
        KFAC(layer, fac_update_freq=3, kfac_update_freq=10)
    assert caught[0].filename == __file__


def test_agc_flattens_a_convolution_and_leaves_its_bias():
    conv = nn.Conv2d(2, 3, 2).double()
    conv.weight.data *= 0.01  # so that every unit is clipped
    raw, result = step(conv, KFAC(conv, gradient_clip="agc"))
    limits = 0.02 * conv.weight.detach().flatten(1).norm(dim=0).clamp(min=1e-3)
    assert_close(result[:, :-1].norm(dim=0), limits, rtol=0.01, atol=0)
    assert torch.equal(result[:, -1], raw[:, -1])


def test_other_layers_keep_their_raw_gradient():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
    kfac = KFAC(model, kl_clip=1e-9)
    model(torch.randn(4, 3)).pow(3).mean().backward()
    raw = [param.grad.clone() for param in model.parameters()]
    kfac.step()
    same = [torch.equal(p.grad, grad) for p, grad in zip(model.parameters(), raw, strict=True)]
    assert same == [False, False, True, True]


def test_a_zero_gradient_stays_zero(layer):
    kfac = KFAC(layer)
    (0 * layer(torch.ones(2, 3).double())).sum().backward()
    kfac.step()
    assert not matrix(layer).any()


@pytest.mark.parametrize("method", ["eigen", "inverse"])
def test_singular_factors_give_a_finite_descent_direction(method):
    layer = nn.Linear(40, 30)
    kfac = KFAC(layer, method=method, factor_init="first_batch")
    raw, result = step(layer, kfac, x=torch.full((2, 40), 300.0))
    assert result.isfinite().all() and (raw * result).sum() > 0


def test_an_indefinite_factor_is_inverted_without_its_negative_part():
    inverse = damped_inverse(torch.diag(torch.tensor([3.0, -5.0])), 1, damping=1)
    assert_close(inverse, torch.diag(torch.tensor([0.25, 1.0])))


@pytest.mark.parametrize("failures", [2, 3])
def test_a_failing_eigh_is_retried_and_then_replaced_by_the_diagonal(failures, monkeypatch, caplog):
    eigh, remaining = torch.linalg.eigh, iter(range(failures))

    def failing(factor):
        if next(remaining, None) is not None:
            raise torch.linalg.LinAlgError("failed to converge")
        return eigh(factor)

    monkeypatch.setattr(torch.linalg, "eigh", failing)
    factor = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    vectors, values = eigen_decompositions([(factor, 1)])[0].split(2)
    assert_close(vectors * values @ vectors.T, factor if failures == 2 else factor.diag().diag())
    assert len(caplog.messages) == failures - 2


def test_the_state_of_another_model_is_refused(layer):
    kfac = KFAC(layer)
    step(layer, kfac)
    with pytest.raises(ValueError, match="does not fit"):
        KFAC(nn.Linear(4, 2)).load_state_dict(kfac.state_dict())
