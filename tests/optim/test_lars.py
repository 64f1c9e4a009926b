import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close

from sparkopt.optim import LARS
from tests.optim.cases import assert_matches, double, each_case


@each_case("lars_bigdl")
@pytest.mark.parametrize("pieces", [1, 2], ids=["one tensor", "weight and bias"])
def test_matches_bigdl(case, pieces):
    params = [piece.clone() for piece in double(case["inputs"]["weights"]).chunk(pieces)]
    options = {name: case["options"][name] for name in ("trust", "momentum", "weight_decay")}
    optimizer = LARS(params, shared_norm=pieces > 1, zero_weight_scale=1e4, **options)
    for grad, expected in zip(case["inputs"]["grads"], case["expected"], strict=True):
        optimizer.param_groups[0]["lr"] = expected["lr"]
        for param, piece in zip(params, double(grad).chunk(pieces), strict=True):
            param.grad = piece
        optimizer.step()
        velocity = torch.cat([optimizer.state[param]["momentum_buffer"] for param in params])
        assert_matches(torch.cat(params), expected["weights"], case)
        assert_matches(velocity, expected["velocity"], case)


def test_unlike_in_bigdl_an_all_zero_layer_takes_a_plain_step():
    param = torch.zeros(2, dtype=torch.float64)
    param.grad = double([3, 4])
    LARS([param], lr=0.1).step()
    assert_close(param, double([-0.3, -0.4]))


def test_for_module_groups_by_first_owner():
    model = nn.Sequential(nn.Embedding(3, 2), nn.ReLU(), nn.Linear(2, 2), nn.Linear(2, 3))
    model[3].weight = model[0].weight
    model.gain = nn.Parameter(torch.ones(()))
    groups = LARS.for_module(model, 0.1, momentum=0.9).param_groups
    assert {group["name"]: list(map(id, group["params"])) for group in groups} == {
        "": [id(model.gain)],
        "0": [id(model[0].weight)],
        "2": [id(model[2].weight), id(model[2].bias)],
        "3": [id(model[3].bias)],
    }
    assert {(g["lr"], g["momentum"], g["shared_norm"]) for g in groups} == {(0.1, 0.9, True)}
    with pytest.raises(ValueError, match="the model itself"):
        LARS.for_module(model.parameters())


def test_each_layer_follows_its_own_schedule():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).double()
    optimizer = LARS.for_module(model, 0.1, momentum=0, weight_decay=0)
    LambdaLR(optimizer, [lambda step: 1, lambda step: 0.25])
    before = [nn.utils.parameters_to_vector(layer.parameters()) for layer in model]
    model(torch.randn(4, 2).double()).sum().backward()
    optimizer.step()
    for layer, start, rate in zip(model, before, [0.1, 0.025], strict=True):
        moved = nn.utils.parameters_to_vector(layer.parameters()) - start
        assert (moved.norm() / start.norm()).item() == pytest.approx(rate)


def test_excluded_biases_and_norms_leave_their_layers_norm_and_get_no_ratio_or_decay():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.LayerNorm(2)).double()
    options = {"momentum": 0.5, "weight_decay": 0.1, "trust": 0.2}
    lars = LARS.for_module(model, 0.3, exclude_bias_and_norm=True, **options)
    expected = {p: (p.detach().clone(), 0.0) for p in model.parameters()}
    for _ in range(3):
        for parameter, (w, u) in expected.items():
            g = parameter.grad = torch.randn_like(w)
            if w.dim() > 1:
                g = 0.2 * w.norm() / (g.norm() + 0.1 * w.norm()) * (g + 0.1 * w)
            u = 0.5 * u + 0.3 * g
            expected[parameter] = w - u, u
        lars.step()
    for parameter, (w, _) in expected.items():
        torch.testing.assert_close(parameter.detach(), w)
