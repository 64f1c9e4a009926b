"""What a batch and its passes must agree on: gradients in training, and figures in validation."""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from sparkopt.data.tensors import Batch
from sparkopt.devices.transfers import tensors_in
from sparkopt.model.evaluation import Evaluation, figures
from sparkopt.model.losses.measured import Form, total_and_count
from sparkopt.model.losses.whole_batch import whole_batch
from sparkopt.model.objective import Objective
from sparkopt.model.totals import LossSum
from sparkopt.params.plan import LossNeeds

_NOISE = 0.01  # of the largest gradient; one that is zero on paper is nothing but rounding
_OF_A_MEAN = 0.1  # of the tolerance, since rounding cancels in a figure over many values


def same_gradients(
    objective: Objective,
    parameters: Collection[Tensor],
    most_needs: LossNeeds,
    batch: Batch,
    passes: list[Batch],
    tolerance: float,
) -> bool:
    """The batch's gradient is subtracted from that of the passes, so neither is held twice."""
    needs = objective.form.needs
    while True:
        if needs > most_needs:
            return False
        for parameter in parameters:
            parameter.grad = None
        if (split := _backward(objective, passes, needs)).needs == needs:
            break
        needs = split.needs
    norms = _gradient_norms(parameters)
    called = objective.call(objective.forward(batch, training=True), batch)
    whole = total_and_count(called, Form(), batch)
    factor = float(split.count / whole.counted)
    objective.backward(whole, -factor, ())
    allowed = tolerance * (norms + _NOISE * norms.max())
    is_same_loss = math.isclose(split.total, factor * whole.total.detach(), rel_tol=tolerance)
    return is_same_loss and bool((_gradient_norms(parameters) < allowed).all())


def same_figures(
    evaluate: Callable[[list[Batch]], Evaluation],
    batch: Batch,
    passes: list[Batch],
    tolerance: float,
) -> bool:
    whole, split = (figures([evaluate(batches)]) for batches in ([batch], passes))
    values = [sum(t.numel() for t in tensors_in(part.target)) for part in (batch, *passes)]
    if values[0] > sum(values[1:]) and {0, 1} & {*whole.values()}:
        return False  # such as a share of exact matches, which may yet read the target's padding
    return whole.keys() == split.keys() and all(
        math.isclose(whole[name], split[name], rel_tol=_OF_A_MEAN * tolerance) for name in whole
    )


def _backward(objective: Objective, passes: list[Batch], needs: LossNeeds) -> LossSum:
    """As a step does it on a single worker."""
    total, whole = LossSum(), None
    if needs:
        parts = [objective.for_others(objective.forward(b, True), b, needs) for b in passes]
        whole = whole_batch(needs, [parts], objective.form)
    for batch in passes:
        objective.backward(loss := objective.loss(batch, whole), 1.0, ())
        total.add(loss, needs)
    return total


def _gradient_norms(parameters: Collection[Tensor]) -> Tensor:
    gradients = (torch.zeros(()) if p.grad is None else p.grad for p in parameters)
    values = (grad.coalesce().values() if grad.is_sparse else grad for grad in gradients)
    return torch.tensor([float(value.norm()) for value in values], dtype=torch.float64)
