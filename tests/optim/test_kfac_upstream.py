"""K-FAC and its scheduler against upstream, and several ranks against one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD
from torch.testing import assert_close

from sparkopt.optim import KFAC, KFACScheduler
from tests.optim.cases import assert_matches, double, each_case


def replay(rank, case):
    layers = [dict(layer) for layer in case["model"]]
    model = nn.Sequential(*(getattr(nn, layer.pop("type"))(**layer) for layer in layers)).double()
    model.load_state_dict({name: double(v) for name, v in case["inputs"]["params"].items()})
    options = {"factor_init": "identity", **case["options"]}
    size, optimizer = options.pop("world_size"), SGD(model.parameters(), options.pop("sgd_lr"))
    kfac = KFAC(model, method="inverse" if case["variant"] == "inverse" else "eigen", **options)
    batches = case["inputs"]["batches"]
    records = []
    for batch, epoch in zip(batches, case["inputs"].get("epochs", [None] * 99), strict=False):
        x, y = double(batch[rank]["x"]), double(batch[rank]["y"])
        optimizer.zero_grad()
        loss = 0.5 * (model(x) - y).square().sum()
        (loss / len(x) if case["loss"] == "mean" else loss).backward()
        for param in model.parameters():
            dist.all_reduce(param.grad.div_(size))
        kfac.step(epoch)
        grads = {name: param.grad for name, param in model.named_parameters()}
        records.append((grads, dict(kfac.curvature.factors)))
        optimizer.step()
    return records


@each_case("kfac_batch_averaged", "kfac_agc")
def test_matches_upstream(case, ranks):
    for records in ranks(case["options"]["world_size"], replay, case):
        for (grads, factors), expected in zip(records, case["expected"], strict=True):
            for name, values in expected["grads"].items():
                assert_matches(grads[name], values, case)
            for layer, pair in expected.get("factors", {}).items():
                for kind, values in pair.items():
                    assert_matches(factors[layer, kind], values, case)


@each_case("kfac_scheduler")
def test_scheduler_matches_upstream(case):
    kfac = KFAC(nn.Linear(1, 1), **case["inputs"])
    scheduler = KFACScheduler(kfac, **case["options"])
    for expected in case["expected"]:
        scheduler.step()
        options = kfac.options(scheduler.epoch)
        assert {name: getattr(options, name) for name in expected} == pytest.approx(expected)


def test_scheduler_resumes_without_decaying_twice_and_keeps_intervals_above_zero():
    def scheduled(kfac):
        return KFACScheduler(kfac, 0.5, [1, 2], 0.01, [1])

    kfac, resumed = KFAC(nn.Linear(1, 1), damping=1), KFAC(nn.Linear(1, 1))
    scheduler = scheduled(kfac)
    scheduler.step()
    resumed.load_state_dict(kfac.state_dict())
    continued = scheduled(resumed)
    continued.load_state_dict(scheduler.state_dict())
    assert resumed.options().damping == 0.5
    continued.step()
    assert (resumed.options().damping, resumed.options().fac_update_freq) == (0.25, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"damping_alpha": 0},
        {"update_freq_alpha": float("nan")},
        {"damping_schedule": 3},
        {"update_freq_schedule": [0.5]},
        {"start_epoch": -1},
    ],
    ids=str,
)
def test_scheduler_names_a_bad_argument(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KFACScheduler(KFAC(nn.Linear(1, 1)), **options)


def train_on_shares(rank, shares, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2)).double()
    kfac = KFAC(model, fac_update_freq=1, kfac_update_freq=2, factor_decay=0.5, **options)
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(5):
        x = torch.randn(sum(shares), 2, 3, 3, dtype=torch.float64).split(shares)[rank]
        optimizer.zero_grad()
        model(x).square().sum().div(max(len(x), 1)).backward()
        for param in model.parameters():
            dist.all_reduce(param.grad.mul_(len(x) / sum(shares)))
        kfac.step()
        optimizer.step()
    return model.state_dict(), kfac.curvature


@pytest.mark.parametrize(
    "options",
    [
        {"distribute_layer_factors": True},
        {"distribute_layer_factors": False},
        {"method": "inverse", "factor_init": "first_batch"},
        {"diag_blocks": 4},  # more blocks than ranks, decomposed repeatedly
        {"sparse": True, "sparse_ratio": 1.0},
    ],
    ids=str,
)
def test_unequal_shares_and_an_idle_rank_equal_one_process(options, ranks):
    [(expected, _)] = ranks(1, train_on_shares, [7], options | {"sparse": False})
    for weights, _ in ranks(3, train_on_shares, [5, 0, 2], options):
        assert_close(weights, expected, rtol=1e-9, atol=1e-11)


def test_sparse_messages_keep_the_ranks_in_step(ranks):
    first, second = ranks(2, train_on_shares, [4, 4], {"sparse": True, "sparse_ratio": 0.3})
    assert_close(first[0], second[0], rtol=0, atol=0)
    assert all(torch.equal(factor, factor.T) for factor in first[1].factors.values())


def test_excluding_communication_leaves_each_rank_with_its_own(ranks):
    (_, first), (_, second) = ranks(
        2, train_on_shares, [4, 4], {"exclude_parts": "CommunicateFactor"}
    )
    assert not torch.allclose(first.factors["0", "A"], second.factors["0", "A"])
    results = ranks(2, train_on_shares, [4, 4], {"exclude_parts": "CommunicateInverse"})
    owned = [sorted(curvature.decompositions) for _, curvature in results]
    assert owned == [[("3", "A"), ("3", "G")], [("0", "A"), ("0", "G")]]
