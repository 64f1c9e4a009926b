import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adam
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torch.testing import assert_close

from sparkopt import NonFiniteError
from sparkopt.optim import BMUF, KFAC
from sparkopt.optim.blocks import BlockClock
from tests.optim.cases import assert_matches, double, load, set_grads

CASES = [
    *[{**case, "nesterov": "fairseq"} for case in load("bmuf_fairseq")],
    *[{**case, "nesterov": "nesterov"} for case in load("bmuf_nesterov_standard_transcription")],
]


def replay(rank, case):
    options = case["options"]
    params = [double(values) for values in case["inputs"]["params"]]
    inner = dict(options["inner"])
    optimizer = BMUF(
        getattr(torch.optim, inner.pop("type"))(params, **inner),
        options["block_momentum"],
        options["sync_iter"],
        options["block_lr"],
        variant=case["nesterov"] if options["use_nbm"] else "classic",
        warmup_iterations=options["warmup_iterations"],
        average_state=options["average_sync"],
    )
    trajectory = []
    for grads in case["inputs"]["grads"]:
        set_grads(params, grads[rank])
        optimizer.step()
        trajectory.append([param.clone() for param in params])
    return trajectory


def cases(quirks):
    chosen = [case for case in CASES if case["name"].startswith("quirk") == quirks]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


@cases(quirks=False)
def test_matches_upstream(case, ranks):
    for rank, trajectory in enumerate(ranks(case["options"]["world_size"], replay, case)):
        for params, expected in zip(trajectory, case["expected"], strict=True):
            for param, values in zip(params, expected["params_by_rank"][rank], strict=True):
                assert_matches(param, values, case)


@cases(quirks=True)
def test_applies_the_formula_where_fairseq_skips_it(case, ranks):
    options = case["options"]
    trajectory = ranks(options["world_size"], replay, case)[0]
    grads = double([[tensors[0] for tensors in step] for step in case["inputs"]["grads"]])
    weights, velocity = double(case["inputs"]["params"][0]), 0
    for end in (3, 6, 9):
        block_gradient = options["inner"]["lr"] * grads[end - 3 : end].sum(0).mean(0)
        velocity = options["block_momentum"] * velocity + options["block_lr"] * block_gradient
        weights = weights - velocity
        assert_close(trajectory[end - 1][0], weights)
    assert not torch.allclose(weights, double(case["expected"][8]["params_by_rank"][0][0]))


def short_block(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].bias.requires_grad_(False)
    model.register_buffer("constant", torch.tensor([0.1, -math.inf]))
    optimizer = BMUF(SGD(model.parameters(), 0.1), None, sync_iter=5, buffers=model)
    states = [copy.deepcopy(model.state_dict())]
    for _ in range(2):
        model(torch.randn(4, 2)).pow(3).mean().backward()
        optimizer.step()
    states.append(copy.deepcopy(model.state_dict()))
    optimizer.sync()
    optimizer.sync()  # nothing is pending, so the momentum must not be applied again
    return *states, model.state_dict(), optimizer.clock.steps_to_sync()


def test_starts_from_rank_zero_and_closes_a_short_block(ranks):
    starts, apart, closed, next_block = zip(*ranks(3, short_block), strict=True)
    for rank in (1, 2):
        assert_close(starts[rank], starts[0], rtol=0, atol=0)
        assert_close(closed[rank], closed[0], rtol=0, atol=0)
    start, end = starts[0], closed[0]
    mean = {name: sum(state[name] for state in apart) / 3 for name in start}
    move = mean["0.weight"] - start["0.weight"]
    assert_close(end["0.weight"], start["0.weight"] + (1 + 2 / 3) * move)  # η is 1 − 1/N
    assert_close(end["1.running_mean"], mean["1.running_mean"])
    assert torch.equal(end["0.bias"], start["0.bias"])
    assert torch.equal(end["constant"], start["constant"])
    assert end["1.num_batches_tracked"] == 2 and next_block == (5, 5, 5)


def one_rank_diverges(rank):
    param = torch.ones(2)
    optimizer = BMUF(SGD([param], 0.1), sync_iter=1)
    param.grad = torch.full((2,), math.nan if rank == 1 else 1.0)
    try:
        optimizer.step()
    except NonFiniteError as error:
        return str(error)
    return "no error"


def test_all_ranks_stop_when_one_diverges(ranks):
    assert all("by step 1" in message for message in ranks(2, one_rank_diverges))


def uneven_state(rank):
    param = torch.ones(1, dtype=torch.bfloat16)
    optimizer = BMUF(SGD([param], 0.1, momentum=0.9), sync_iter=1, average_state=True)
    if rank:
        param.grad = torch.full_like(param, rank)
    optimizer.step()
    return [buffer.item() for buffer in optimizer.state[param].values()]


def test_state_is_averaged_over_the_ranks_that_have_it(ranks):
    assert ranks(3, uneven_state) == [[], [1.5], [1.5]]


def in_a_subgroup(rank):
    group = dist.new_group([1, 2])
    param = double([rank])
    if rank:
        optimizer = BMUF(SGD([param], 1), 0, 1, process_group=group)
        param, optimizer = copy.deepcopy((param, optimizer))
        param.grad = double([rank])
        optimizer.step()
    return param.item()


def test_a_given_process_group_is_used_and_survives_a_copy(ranks):
    assert ranks(3, in_a_subgroup) == [0, -0.5, -0.5]


def test_the_clock_through_warm_up_and_an_early_close():
    clock, ends = BlockClock(sync_iter=4, warmup_iterations=5), []
    for _ in range(3):
        clock.advance(clock.steps_to_sync())
        ends.append((clock.steps, clock.warming_up))
    assert ends == [(5, True), (8, False), (12, False)]
    clock.advance(1)
    assert clock.steps_to_sync() == 3
    clock.restart()
    assert clock.steps_to_sync() == 4


def factors(optimizer, workers, steps, blocks):
    """1/(1 − η) in each of some blocks of that many steps."""
    found = []
    for _ in range(blocks):
        optimizer.clock.advance(steps)
        found.append(1 / (1 - optimizer.end_block(workers).momentum))
    return found


@pytest.mark.parametrize(
    ("make_inner", "workers", "last"),
    [
        (lambda params: SGD(params, 1), 1, 1),
        (lambda params: SGD(params, 1), 3, 3),
        (lambda params: SGD(params, 1), 64, 10),
        (lambda params: SGD(params, 1, momentum=0.8), 64, 2),
        (lambda params: SGD(params, 1, momentum=1), 64, 1),
        (lambda params: Adam(params, betas=(0.5, 0.9)), 64, 5),
        (lambda params: [SGD(params[:1], 1), Adam(params[1:], betas=(0.8, 0.9))], 64, 2),
        (lambda params: OneCycleLR(SGD(params, 1), 1, 9, max_momentum=0.8).optimizer, 64, 2),
    ],
)
def test_the_default_momentum_grows_to_its_bound(make_inner, workers, last):
    # The blocks are shorter than sync_iter, as when an epoch's end closes each.
    optimizer = BMUF(make_inner([torch.ones(1), torch.ones(1)]), sync_iter=50)
    expected = [min(max(1, block / 2), last) for block in range(1, 21)]
    assert factors(optimizer, workers, steps=8, blocks=20) == pytest.approx(expected)


def test_the_default_momentum_counts_from_the_warm_up_and_is_saved():
    def make():
        return BMUF(SGD([torch.ones(1)], 1, momentum=0.8), sync_iter=8, warmup_iterations=800)

    optimizer, resumed = make(), make()
    assert factors(optimizer, 9, 800, 1) + factors(optimizer, 9, 8, 2) == [1, 1, 1]
    resumed.load_state_dict(optimizer.state_dict())
    assert factors(resumed, 9, 8, 3) == pytest.approx([1.5, 2, 2])


def test_the_end_of_warm_up_restores_the_inner_state_but_not_the_rate():
    param = torch.ones(1)
    param.grad = torch.ones(1)
    inner = Adagrad([param], 1.0, initial_accumulator_value=7)
    optimizer, scheduler = BMUF(inner, warmup_iterations=2), StepLR(inner, 1, 0.5)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert inner.state[param]["sum"] == 8 and optimizer.param_groups[0]["lr"] == 0.125


def test_groups_stay_shared_after_loading():
    optimizer = BMUF(SGD([torch.ones(1)], 0.1))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups is optimizer.optimizer.param_groups
    assert optimizer.state is optimizer.optimizer.state


def test_rebase_forgets_the_pending_steps():
    param = torch.ones(1)
    param.grad = torch.ones(1)
    optimizer = BMUF(SGD([param], 1), 0.5, 3)
    optimizer.step()
    optimizer.rebase()
    optimizer.sync()
    assert param == 0 and optimizer.clock.steps_to_sync() == 3


def test_wraps_an_optimizer_that_needs_a_closure():
    param = nn.Parameter(double([0]))
    optimizer = BMUF(LBFGS([param]), sync_iter=1)

    def closure():
        optimizer.zero_grad()
        loss = (param - 3).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert param.item() == pytest.approx(3)


def test_refuses_what_it_cannot_wrap():
    model = nn.Linear(2, 2)
    for inner in (BMUF(SGD(model.parameters(), 0.1)), KFAC(model), model.parameters()):
        with pytest.raises(ValueError, match="wrap"):
            BMUF(inner)
