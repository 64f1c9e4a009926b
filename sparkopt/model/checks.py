"""Looking, on a few steps, for what no number of workers can do as a plain loop does."""

from collections.abc import Iterator
from contextlib import contextmanager

from sparkopt.errors import WorkerError
from sparkopt.model.changes.fingerprints import checksum
from sparkopt.model.totals import LossSum, SideEffects
from sparkopt.params.plan import Plan, Step
from sparkopt.params.store import ParameterStore


@contextmanager
def checking(
    step: Step, plan: Plan, store: ParameterStore, loss: LossSum, side_effects: SideEffects
) -> Iterator[None]:
    """Around the passes of one step, which add to `loss`.

    It raises for what one worker can tell, and leaves the rest to the global model.
    """
    # Local steps keep a write to trained weights, as a plain loop does.
    before = _checksums(plan, store) if plan.synchronous else None
    yield
    if before is not None and _checksums(plan, store) != before:
        raise written_weights_error(plan)
    if step.number == 1 and not any(store.used()) and loss.count:
        side_effects.has_detached_loss = True


def written_weights_error(plan: Plan) -> WorkerError:
    if plan.shards_model:
        return WorkerError(
            "A pass writes to weights, of which shard_model=True gives it only a copy. Compute "
            "with a changed copy, as in `self.scale.clamp(max=5)`, or register them as a buffer."
        )
    return WorkerError(
        "The forward or backward pass writes to trained weights, which in synchronous "
        "steps only the optimizer may change. Compute with a changed copy, as in "
        "`self.scale.clamp(max=5)`, move the write to the end of the optimizer's `step`, "
        "or use BMUF. If it sets them up from data, call the model once before `fit`."
    )


def _checksums(plan: Plan, store: ParameterStore) -> list[int]:
    """These show a write through `.data`. They leave out the tables, which may be huge."""
    copied = (store.parameters[name] for name in store.copied if name not in plan.layout.tables)
    return list(map(checksum, (store.weights[: plan.layout.dense_size], *copied)))
