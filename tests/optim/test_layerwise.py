"""The layer-wise optimizers across shards, dtypes and devices."""

import random
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from torch.testing import assert_close

from sparkopt.optim import LAMB, LARS, LayerwiseOptimizer, NovoGrad, Statistics
from tests.optim.cases import OURS

# Every layer-wise row of the table runs with its defaults, unless it is named here.
OPTIMIZERS = {
    **{
        name: partial(kind, lr=0.1)
        for name, kind in OURS.items()
        if issubclass(kind, LayerwiseOptimizer)
    },
    "lamb-unadapted": partial(LAMB, lr=0.1, adapt=False),
    "lars": partial(LARS, lr=0.1, weight_decay=0.05),
    "lars-shared": partial(LARS, lr=0.1, weight_decay=0.05, shared_norm=True),
    "lars-bare": partial(LARS, lr=0.1, momentum=0, weight_decay=0),
    "novograd": partial(NovoGrad, lr=0.1, weight_decay=0.05, betas=(0.9, 0.5)),
    "novograd-paper": partial(NovoGrad, lr=0.1, weight_decay=0.05, reg_inside_moment=True),
    "novograd-max": partial(NovoGrad, lr=0.003, norm_type=0, init_zero=True),
}
pytestmark = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def grouped(make, params):
    return make([{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.01}])


@pytest.mark.parametrize("seed", range(10))
def test_any_cut_into_shards_gives_the_whole_step(make, seed):
    choose = random.Random(seed)
    sizes = [choose.choice([0, 1, 2, 7, 30]) for _ in range(choose.randint(3, 8))]
    layers = list(pairwise(accumulate(sizes, initial=0)))
    cuts = [0, *sorted(choose.choices(range(sum(sizes) + 1), k=choose.randint(1, 5))), sum(sizes)]
    flat = torch.randn(sum(sizes), dtype=torch.float64)
    whole = [flat[start:stop].clone() for start, stop in layers]
    reference = grouped(make, whole)
    spans = [
        [slice(max(start, low), min(stop, high)) for start, stop in layers]
        for low, high in pairwise(cuts)
    ]
    slices = [[flat[span] for span in shard] for shard in spans]
    shards = [grouped(make, params) for params in slices]

    for _ in range(5):
        grad = torch.randn_like(flat)
        for layer, (start, stop) in enumerate(layers):
            used = choose.random() < 0.75
            whole[layer].grad = grad[start:stop] if used else None
            for params, shard in zip(slices, spans, strict=True):
                params[layer].grad = grad[shard[layer]] if used and len(params[layer]) else None
        reference.step()
        sums, maxima = zip(*(shard.measure() for shard in shards), strict=True)
        for shard in shards:
            shard.apply(Statistics(sum(sums), torch.stack(maxima).amax(0)))
        assert_close(flat, torch.cat(whole), rtol=1e-12, atol=1e-14)


def check_against_float64(make, params, grad_size, tolerances):
    exact = [param.to("cpu", torch.float64, copy=True) for param in params]
    optimizer, reference = make(params), make(exact)
    for _ in range(3):
        for param, twin in zip(params, exact, strict=True):
            param.grad = torch.randn_like(param) * grad_size
            twin.grad = param.grad.to("cpu", torch.float64)
        optimizer.step()
        reference.step()
    for param, twin in zip(params, exact, strict=True):
        tolerance = tolerances[param.dtype]
        assert_close(param.to(twin), twin, rtol=tolerance, atol=tolerance)
    return optimizer


@pytest.mark.parametrize("grad_size", [1e-12, 1, 1e6, 1e12])
def test_float32_agrees_with_float64_in_any_layout(make, grad_size):
    channels_last = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    params = [torch.randn(101), torch.randn(5, 7).T, channels_last, torch.tensor(2.0)]
    check_against_float64(make, params, grad_size, {torch.float32: 2e-6})


@pytest.mark.parametrize("grad_size", [1e-3, 1e4])  # the squares leave float16's range either way
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_one_group_mixes_dtypes(make, grad_size, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    tolerances = {torch.float32: 3e-3, torch.float16: 3e-3, torch.bfloat16: 2e-2}
    params = [torch.randn(shape).to(device, dtype) for shape in [(64,), ()] for dtype in tolerances]
    optimizer = check_against_float64(make, params, grad_size, tolerances)
    assert {part.dtype for part in optimizer.measure()} == {torch.float32}


def test_a_step_reads_no_value_back_from_the_device(make):
    # A meta tensor has no values, so any such read raises.
    dtypes = (torch.float32, torch.float16, torch.bfloat16, torch.float32)
    params = [torch.empty(3, 2, dtype=dtype, device="meta") for dtype in dtypes]
    optimizer = make(params)
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer.step()
    optimizer.step()
    assert len(optimizer.state) == len(params)


def test_sparse_gradients_are_refused_before_anything_moves(make):
    dense, sparse = torch.ones(2), torch.ones(2)
    dense.grad, sparse.grad = torch.ones(2), torch.ones(2).to_sparse()
    with pytest.raises(ValueError, match="sparse"):
        make([dense, sparse]).step()
    assert dense.tolist() == [1, 1]
