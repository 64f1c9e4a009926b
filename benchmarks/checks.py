"""What the checks of docs/exactness.md add to a steady step. Needs no Spark.

Their cost is far below the noise between two runs. So one worker takes its share of a synchronous
step in this process, in short turns with the checks and without, and nothing is exchanged.
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from timeit import timeit
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F

from benchmarks.gpu.runs import alone
from benchmarks.workloads import WORKERS, Workload
from sparkopt.algorithms.objects import UserObjects
from sparkopt.algorithms.synchronous import SynchronousStep
from sparkopt.comm.group import Group
from sparkopt.data.columns import pack
from sparkopt.data.order import BatchAddress
from sparkopt.data.selection import Selection
from sparkopt.data.tensors import Batch
from sparkopt.engines.barrier.rank import Rank
from sparkopt.model.changes.tracker import ChangeTracker
from sparkopt.model.losses.measured import Measure, Measured
from sparkopt.model.objective import Objective
from sparkopt.model.pickling import pack_for_workers
from sparkopt.model.program import Program
from sparkopt.model.replica import Replica
from sparkopt.params.optimizer_spec import group_options
from sparkopt.params.plan import Plan, Step

_TURNS, _STEPS_A_TURN = 200, 10


def _unchecked_loss(objective: Objective, batch: Batch, *_: object) -> Measured:
    assert objective.program.loss is not None
    mean = objective.program.loss(objective.forward(batch, training=True).value, batch.target)
    return Measured(mean * batch.rows, batch.rows)


_WITHOUT_CHECKS = [
    (Objective, "loss", _unchecked_loss),
    (ChangeTracker, "load", lambda *_: None),
    (ChangeTracker, "drift", lambda *_: None),
]


def _lone_worker(loss: Measure, group: Group) -> Callable[[], object]:
    """A function that takes the next step."""
    workload = Workload(lr=1e-4)
    rows, model = workload.batch_size // WORKERS, workload.model()
    images, labels = pa.array(list(torch.rand(rows, 784).numpy())), pa.array(np.arange(rows) % 10)
    columns, selection = {"x": images, "y": labels}, Selection.of("x", "y")
    packed = pack(columns, np.arange(rows), ((784,), ()), selection, "float32")
    program, (kind, options) = Program(model, loss), workload.recipe()
    objects = UserObjects(program, kind(model.parameters(), **options), None)
    plan = Plan(0, objects.layout, objects.spec, (objects.layout.uncut(1),))
    algorithm, cpu = objects.algorithm(plan), torch.device("cpu")
    replica = Replica(pack_for_workers(program), plan, cpu)
    rank = Rank(algorithm, replica, group, lambda _: packed)
    start, _, shard, _ = algorithm.place(objects.state())
    rank.load(start, None, shard(0))
    batch, groups, numbers = BatchAddress(0, 0, 0, rows), group_options(objects.optimizer), count(1)
    return lambda: rank.run([SynchronousStep(Step(next(numbers), batch, groups))])


def check_cost(rounds: int) -> Iterator[str]:
    with alone(torch.device("cpu")) as group:
        plain = _lone_worker(F.cross_entropy, group)
        yield f"With F.cross_entropy, {_cost(plain, rounds)}"
        wrapped = _lone_worker(lambda *both: F.cross_entropy(*both), group)
        yield f"With that in a lambda, {_cost(wrapped, rounds)}"


def _cost(take_step: Callable[[], object], rounds: int) -> str:
    def turn(patches: list[tuple]) -> float:
        with ExitStack() as stack:
            for replacement in patches:
                stack.enter_context(patch.object(*replacement))
            return 1000 * timeit(take_step, number=_STEPS_A_TURN) / _STEPS_A_TURN

    turn([])  # the first steps, which check more
    pairs = [(turn([]), turn(_WITHOUT_CHECKS)) for _ in range(rounds * _TURNS)]
    added = statistics.median(checked - bare for checked, bare in pairs)
    bare = statistics.median(bare for _, bare in pairs)
    return f"the checks add {1000 * added:.0f} µs to a worker's {bare:.2f} ms, {added / bare:.1%}"
