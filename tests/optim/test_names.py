import pytest
from torch import nn
from torch.optim import SGD, AdamW, SparseAdam

from sparkopt.optim import BMUF, LARS
from sparkopt.optim.names import OPTIMIZERS, make_optimizer


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))


@pytest.fixture
def towers():
    layers = {"table": nn.Embedding(5, 2, sparse=True), "a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}
    return nn.ModuleDict(layers)


def held(optimizer, model):
    names = {param: name for name, param in model.named_parameters()}
    return [[names[param] for param in group["params"]] for group in optimizer.param_groups]


@pytest.mark.parametrize(("name", "kind"), OPTIMIZERS.items())
def test_a_name_gives_its_class(name, kind):
    model = nn.ModuleList(nn.Embedding(2, 2, sparse=True) for _ in range(2))
    optimizer, preconditioner = make_optimizer(name, model, lr=0.25)
    assert (type(optimizer), preconditioner) == (kind, None)
    assert [group["lr"] for group in optimizer.param_groups] == [0.25] * (2 if kind is LARS else 1)


def test_bmuf_shares_out_the_options(model):
    bmuf, _ = make_optimizer("bmuf", model, inner="adamw", betas=[0.5, 0.6], block_lr=0.7)
    assert (type(bmuf), bmuf.block_lr) == (BMUF, 0.7)
    assert (type(bmuf.optimizer), bmuf.optimizer.defaults["betas"]) == (AdamW, (0.5, 0.6))


def test_kfac_follows_the_inner_rate(model):
    sgd, kfac = make_optimizer("kfac", model, lr=0.03, momentum=0.9, damping=0.5)
    assert (sgd.defaults["lr"], sgd.defaults["momentum"]) == (0.03, 0.9)
    assert (kfac.param_groups[0]["lr"], kfac.param_groups[0]["damping"]) == (0.03, 0.5)


def test_parts_take_their_parameters_in_order_and_leave_the_rest(towers):
    towers["b"].bias.requires_grad_(False)
    parts = [
        {"name": "sparse_adam", "parameters": "*", "lr": 0.5},
        {"name": "lars", "parameters": ["a.w*", "*.bias"], "exclude_bias_and_norm": True},
    ]
    bmuf, _ = make_optimizer("bmuf", towers, lr=0.25, parts=parts)
    assert [type(member) for member in bmuf.optimizer.members] == [SGD, SparseAdam, LARS]
    assert held(bmuf, towers) == [["b.weight"], ["table.weight"], ["a.weight"], ["a.bias"]]
    assert [group["lr"] for group in bmuf.param_groups] == [0.25, 0.5, 1e-3, 1e-3]
    assert bmuf.param_groups[-1]["adapt"] is False


@pytest.mark.skipif("muon" not in OPTIMIZERS, reason="this torch has no Muon")
def test_muon_takes_only_matrices(towers):
    optimizer, _ = make_optimizer("adamw", towers, parts=[{"name": "muon", "parameters": "[ab].*"}])
    assert held(optimizer, towers) == [
        ["table.weight", "a.bias", "b.bias"],
        ["a.weight", "b.weight"],
    ]
    with pytest.raises(ValueError, match=r"only matrices, and not a\.bias, b\.bias"):
        make_optimizer("muon", towers)


def test_a_torch_without_muon_is_named(model, monkeypatch):
    monkeypatch.delitem(OPTIMIZERS, "muon", raising=False)
    with pytest.raises(ValueError, match="has no Muon: upgrade"):
        make_optimizer("muon", model)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("kfac", {"inner": "bmuf"}, "unknown inner optimizer"),
        ("sgd", {"nesterov": "no"}, "must be true or false"),
        ("adamw", {"betas": 0.9}, "must be a pair"),
        ("sparse_adam", {}, "only the weights of embeddings with sparse=True"),
        ("sgd", {"parts": {"name": "sgd"}}, "must be a list of tables"),
        ("sgd", {"parts": [{"name": "sgd"}]}, "needs a name and parameters"),
        ("sgd", {"parts": [{"name": "bmuf", "parameters": "0.*"}]}, "optimizer for a part"),
        ("sgd", {"parts": [{"name": "sgd", "parameters": "0.*", "rl": 1}]}, "sgd option 'rl'"),
        ("sgd", {"parts": [{"name": "sgd", "parameters": "0"}]}, "choose from 0.weight, 0.bias"),
        ("sgd", {"parts": [{"name": "lars", "parameters": "*"}]}, "no parameter is left for sgd"),
        ("lars", {"trst": 0.1}, "did you mean 'trust'"),
    ],
)
def test_bad_options_are_refused(name, options, message, model):
    with pytest.raises(ValueError, match=message):
        make_optimizer(name, model, **options)
