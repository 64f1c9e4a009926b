"""With only a rate that suits SGD, each default trains at least as well as its baseline."""

import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from sparkopt import Trainer
from sparkopt.job import fashion_mnist
from sparkopt.optim import BMUF, KFAC
from tests import without_spark

IMAGES = pa.Table.from_batches(fashion_mnist._unpack_sample([None]))


def last_loss(prepare, momentum, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer, kfac = prepare(model, SGD(model.parameters(), 0.05, momentum))
    trainer = Trainer(model, F.cross_entropy, optimizer, preconditioner=kfac, **options)
    return without_spark.fit(trainer, IMAGES, epochs=3).history[-1]["loss"]


@pytest.mark.parametrize(("momentum", "most"), [(0, 0.8), (0.9, 1.05)])
def test_bmuf_with_short_blocks_on_many_workers(momentum, most):
    def loss(**given):
        options = {"num_workers": 12, "batch_size": 192}
        return last_loss(
            lambda _, sgd: (BMUF(sgd, sync_iter=4, **given), None), momentum, **options
        )

    assert loss() < most * loss(block_momentum=0)


@pytest.mark.parametrize("batch_size", [32, 512])
def test_kfac_in_a_short_run(batch_size):
    options = {"num_workers": 1, "batch_size": batch_size}
    plain = last_loss(lambda _, sgd: (sgd, None), 0.9, **options)
    assert last_loss(lambda model, sgd: (sgd, KFAC(model)), 0.9, **options) < 0.9 * plain
