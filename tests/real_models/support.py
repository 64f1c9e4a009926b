"""Fits with no Spark over the 48 rows of `tests.exactness.problem`, in four steps an epoch."""

import torch.nn.functional as F

from sparkopt import Trainer
from tests.exactness.problem import X, Y


def trainer(model, optimizer, loss=F.cross_entropy, **options):
    options = {"batch_size": 12, "num_workers": 3, "progress": False} | options
    return Trainer(model, loss, optimizer, **options)


def plain_steps(model, optimizers, steps, x=X, y=Y, before_step=lambda: None):
    """Takes a step, and yields its loss, `steps` times."""
    for step in range(steps):
        rows = slice(step % 4 * 12, step % 4 * 12 + 12)
        model.zero_grad()
        loss = F.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        before_step()
        for optimizer in optimizers:
            optimizer.step()
        yield loss.item()
