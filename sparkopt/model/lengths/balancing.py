"""Handing passes from workers whose rows are long to workers whose rows are short.

A step takes as long as its slowest worker. The gradients are summed, and each pass brings its own
seed, so it makes no difference where one runs.
"""

import heapq
from collections.abc import Sequence

from sparkopt.data.tensors import Batch
from sparkopt.model.lengths.passes import cost_of
from sparkopt.model.named_state import is_plain
from sparkopt.model.peers import AllToAll
from sparkopt.params.plan import Trimming


def balanced(
    passes: list[Batch], trimming: Trimming, rank: int, workers: int, all_to_all: AllToAll
) -> list[Batch]:
    """The passes that this worker takes in place of its own."""
    costs = [cost_of(batch, trimming) for batch in passes]
    may_move = all(batch.seed is not None and is_plain(batch[:2]) for batch in passes)
    takers = assign(all_to_all([(costs, may_move)] * workers))
    if takers is None:
        return passes
    by_taker: list[list[Batch]] = [[] for _ in range(workers)]
    for batch, taker in zip(passes, takers[rank], strict=True):
        by_taker[taker].append(batch)
    kept, by_taker[rank] = by_taker[rank], []
    return kept + [batch for arrived in all_to_all(by_taker) for batch in arrived]


def assign(offers: Sequence[tuple[list[int], bool]]) -> list[list[int]] | None:
    """For each worker's passes, who takes them. None if the slowest worker would gain nothing.

    An offer has the costs of a worker's passes, and whether they may move. The costliest pass goes
    to the worker with the least work, and so on.
    """
    takers = [[rank] * len(costs) for rank, (costs, _) in enumerate(offers)]
    loads = sorted((0 if moves else sum(costs), rank) for rank, (costs, moves) in enumerate(offers))
    movable = [
        (cost, rank, index)
        for rank, (costs, moves) in enumerate(offers)
        for index, cost in enumerate(costs if moves else ())
    ]
    for cost, rank, index in sorted(movable, reverse=True):
        load, idlest = heapq.heappop(loads)
        takers[rank][index] = idlest
        heapq.heappush(loads, (load + cost, idlest))
    return takers if max(loads)[0] < max(sum(costs) for costs, _ in offers) else None
