"""A block of local steps, and the additive term that it contributes to the block's mean."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from sparkopt.optim.blocks import is_averaged
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.replica import Replica
from sparkopt.worker.shard import Keyed, Shard, alone, check_finite
from sparkopt.worker.summary import Summary, Tally


@dataclass(frozen=True)
class Block:
    steps: Sequence[Step]
    warm_up: bool  # worker 0's weights replace the others', and the momentum starts again
    next_state: Mapping[str, Mapping[str, Any]] | None = None  # replaces the inner optimizer's


def run_block(
    replica: Replica,
    shard: Shard,
    block: Block,
    batches: Iterable[Callable[[], pa.RecordBatch | None]],
    tally: Tally,
) -> Keyed:
    """Train alone, then fill `replica.message`; give this worker's term of the mean state."""
    rows = 0
    count: Tensor | float = 0.0
    watched: list[tuple[int, list[str], Tensor]] = []  # each step's loss, then its gradients' sums
    for step, fetch in zip(block.steps, batches, strict=True):
        with tally.timing("data"):
            packed = fetch()
        if packed is not None:
            with tally.timing("compute"):
                loss, counted = replica.backward(packed, step, shard.worker, None, shard.loss_scale)
                rows, count = rows + len(packed), count + counted
                gradients = replica.gradients()
                # Overflow is routine under loss scaling.
                probed = {} if shard.plan.scales_loss else gradients
                sums = (gradient.sum(dtype=replica.message.dtype) for gradient in probed.values())
                probes = torch.stack([loss.to(replica.device), *sums])
                watched.append((step.number, list(probed), probes))
                shard.update(gradients, step, alone)
    # Checked here and not at each step, so that a GPU never waits for the host.
    if watched and not torch.cat([probes for *_, probes in watched]).isfinite().all():
        for number, names, probes in watched:
            check_finite(number, probes[0].item(), dict(zip(names, probes[1:], strict=True)))

    if block.next_state is not None:
        shard.load_optimizer_state(block.next_state)
    share = rows / sum(step.rows for step in block.steps)
    share = float(shard.worker == 0) if block.warm_up else share
    replica.message[: len(replica.weights)].copy_(replica.weights).mul_(share)
    losses = [replica.message.new_zeros(()), *(probes[0] for *_, probes in watched)]
    replica.post_summary(torch.stack(losses).sum(), count, {}, share)
    return state_terms(shard.state()["optimizer"], share) if shard.plan.averages_state else {}


def close_block(
    plan: Plan, block: Block, start: Tensor, velocity: Tensor, total: Tensor
) -> Summary:
    """Filter the summed messages into `start` and `velocity`, in place."""
    assert plan.block_filter is not None
    mean = total[: plan.layout.size].to(start.dtype)
    if not math.isfinite(total[: plan.layout.size].sum()):
        sums = {name: view.abs().max() for name, view in plan.layout.views(mean).items()}
        check_finite(block.steps[-1].number, 0.0, sums)
    if block.warm_up:
        start.copy_(mean)
        velocity.zero_()
    else:
        plan.block_filter.apply(start, mean, velocity)
    return Summary(total[plan.layout.size :], len(plan.layout.shapes))


def state_terms(states: Mapping[str, Mapping[str, Any]], share: float) -> Keyed:
    """Terms whose sums over workers `mean_state` turns into a weighted mean."""
    terms: Keyed = {}
    for name, entries in states.items():
        for key, value in entries.items():
            if is_averaged(key, value):
                terms[name, key, "sum"] = value * share
                terms[name, key, "share"] = torch.tensor(share, dtype=torch.float64)
    return terms


def mean_state(totals: Keyed, own: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The mean of each entry in `own`. Those of parameters that it never used stay absent."""
    return {
        name: {
            key: totals[name, key, "sum"] / share
            if (share := float(totals.get((name, key, "share"), 0)))
            else value
            for key, value in entries.items()
        }
        for name, entries in own.items()
    }


def add_terms(total: dict[Any, Any], terms: Mapping[Any, Any]) -> dict[Any, Any]:
    return total | {key: total[key] + term if key in total else term for key, term in terms.items()}
