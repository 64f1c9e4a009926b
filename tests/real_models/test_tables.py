"""Embeddings with sparse gradients: the plain loop's result, with only touched rows on the move."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from sparkopt import NonFiniteError
from sparkopt.comm import wire
from sparkopt.engines.sums import Sums
from sparkopt.optim import BMUF, LARS
from tests import without_spark
from tests.exactness.problem import Y, table, twice
from tests.real_models.support import plain_steps, trainer
from tests.support import assert_same_model, plain_bmuf

IDS = torch.randint(40, (48, 2), generator=torch.Generator().manual_seed(0))
IDS[12:24] %= 5  # a step that touches only the first worker's rows

OPTIMIZERS = {
    "SparseAdam": lambda m: [
        optim.SparseAdam(m[0].parameters(), 0.1),
        optim.SGD(m[2].parameters()),
    ],
    "only SparseAdam": lambda m: [optim.SparseAdam(m[0].parameters(), 0.1, maximize=True)],
    "SGD": lambda m: [optim.SGD(m.parameters(), 0.1)],
    "SGD with momentum": lambda m: [optim.SGD(m.parameters(), 0.1, momentum=0.5)],
    "Adagrad": lambda m: [optim.Adagrad(m.parameters(), 0.1, lr_decay=0.1)],
    "beside LARS": lambda m: [optim.Adagrad(m[0].parameters(), 0.1), LARS(m[2].parameters(), 0.1)],
}


def embedder(rows=40, sparse=True):
    return nn.Sequential(
        nn.Embedding(rows, 3, sparse=sparse), nn.Flatten(), nn.Linear(6, 3)
    ).double()


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_equal_the_plain_loops(heard, name, workers):
    model, expected = twice(embedder)
    ours, theirs = OPTIMIZERS[name](model), OPTIMIZERS[name](expected)
    list(plain_steps(expected, theirs, 8, x=IDS))
    list(plain_steps(model, ours, 4, x=IDS))  # so that there is state to take along
    without_spark.fit(trainer(model, ours, num_workers=workers), table(IDS))
    assert_same_model(model, expected)
    for key, value in theirs[0].state[expected[0].weight].items():
        value = value.to_dense() if torch.is_tensor(value) else value
        torch.testing.assert_close(ours[0].state[model[0].weight][key], value)
    assert heard() == []


@pytest.mark.parametrize(
    "make",
    [
        lambda m: optim.AdamW(m.parameters(), 0.1),
        lambda m: optim.SGD(m.parameters(), 0.1, weight_decay=0.1),
        lambda m: optim.Adagrad(m.parameters(), 0.1, weight_decay=0.1),
    ],
)
def test_an_optimizer_that_refuses_sparse_gradients_gets_them_dense(make):
    (model, _), (expected, _) = twice(embedder), twice(lambda: embedder(sparse=False))
    list(plain_steps(expected, [make(expected)], 4, x=IDS))
    without_spark.fit(trainer(model, make(model)), table(IDS))
    assert_same_model(model, expected)


def test_clipping_and_micro_batches_count_a_tables_rows():
    (model, _), (expected, _) = twice(embedder), twice(lambda: embedder(sparse=False))
    norms = []

    def clip():
        nn.utils.clip_grad_value_(expected.parameters(), 0.1)
        norms.append(nn.utils.clip_grad_norm_(expected.parameters(), 0.2).item())

    list(plain_steps(expected, OPTIMIZERS["SGD"](expected), 4, x=IDS, before_step=clip))
    options = {"clip_grad_norm": 0.2, "clip_grad_value": 0.1, "micro_batch_size": 3}
    result = without_spark.fit(trainer(model, OPTIMIZERS["SGD"](model), **options), table(IDS))
    assert_same_model(model, expected)
    assert [step["grad_norm"] for step in result.steps] == pytest.approx(norms)


def test_rows_whose_targets_are_all_ignored_are_still_touched():
    model, expected = twice(embedder)
    labels = Y.clone()
    labels[12:24:3] = -100  # all of one worker's in one step
    list(plain_steps(expected, OPTIMIZERS["SparseAdam"](expected), 4, IDS, labels))
    without_spark.fit(trainer(model, OPTIMIZERS["SparseAdam"](model)), table(IDS, labels))
    assert_same_model(model, expected)


def test_a_list_with_sparse_adam_runs_under_bmuf():
    model, expected = twice(embedder)

    class Both:
        def __init__(self, replica):
            self.members, self.zero_grad = OPTIMIZERS["SparseAdam"](replica), replica.zero_grad
            self.param_groups = self.members[0].param_groups

        def step(self):
            for member in self.members:
                member.step()

    plain_bmuf(expected, Both, [list(zip(IDS.split(12), Y.split(12), strict=True))] * 2, 3, 3)
    bmuf = BMUF(OPTIMIZERS["SparseAdam"](model), sync_iter=3)
    without_spark.fit(trainer(model, bmuf), table(IDS), epochs=2)
    assert_same_model(model, expected)


def test_what_a_step_sends_does_not_grow_with_the_table(monkeypatch):
    def bytes_sent(rows):
        sizes, model, of = [], embedder(rows), Sums.of

        def measuring(plan, rank, sent):
            sizes.append(sum(len(wire.dumps(collective[:2])) for collective in sent))
            return of(plan, rank, sent)

        with monkeypatch.context() as patched:
            patched.setattr(Sums, "of", measuring)
            without_spark.fit(trainer(model, OPTIMIZERS["SparseAdam"](model)), table(IDS))
        return sizes

    small, large = bytes_sent(1_000), bytes_sent(100_000)
    assert len(small) == 4 * 2 * 3  # each step's replicas and shards
    assert large == pytest.approx(small, rel=0.02)


def test_a_rows_gradient_that_is_not_finite_is_named():
    model = nn.Sequential(nn.EmbeddingBag(40, 3, sparse=True))
    nn.init.zeros_(model[0].weight)

    def loss(output, target):
        return F.cross_entropy(output.sqrt(), target)

    with pytest.raises(NonFiniteError, match=r"gradient of '0\.weight'"):
        without_spark.fit(trainer(model, optim.SparseAdam(model.parameters()), loss), table(IDS))
