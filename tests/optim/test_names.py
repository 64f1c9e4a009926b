import pytest
from torch import nn
from torch.optim import AdamW

from sparkopt.optim import BMUF, LARS
from sparkopt.optim.names import OPTIMIZERS, make_optimizer


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))


@pytest.mark.parametrize(("name", "kind"), OPTIMIZERS.items())
def test_a_name_gives_its_class(name, kind, model):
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


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("kfac", {"inner": "bmuf"}, "unknown inner optimizer"),
        ("sgd", {"nesterov": "no"}, "must be true or false"),
        ("adamw", {"betas": 0.9}, "must be a pair"),
        ("lars", {"trst": 0.1}, "did you mean 'trust'"),
    ],
)
def test_bad_options_are_refused(name, options, message, model):
    with pytest.raises(ValueError, match=message):
        make_optimizer(name, model, **options)
