"""The figures of a model on the validation rows, within a fit or on their own."""

import logging
from contextlib import closing
from typing import Any

from torch import Tensor

from sparkopt.algorithms.base import Placement, Round
from sparkopt.algorithms.objects import UserObjects
from sparkopt.algorithms.synchronous import Synchronous
from sparkopt.checkpoint.store import Checkpoints
from sparkopt.checkpoint.weights import checkpoint_weights
from sparkopt.engines.engine import Engine, FitContext
from sparkopt.errors import CheckpointError, WorkerLostError
from sparkopt.model import evaluation
from sparkopt.model.building import first_difference
from sparkopt.model.global_model import GlobalModel
from sparkopt.params.state import State, read_all
from sparkopt.spark.supervisor import Cleanup
from sparkopt.training.options import TrainerOptions
from sparkopt.training.reporter import Warnings

logger = logging.getLogger("sparkopt")


def validate(engine: Engine, weights: Round[Tensor] | None, warnings: Warnings) -> dict[str, Any]:
    """The loss, each metric, and the number of rows that they are over."""
    assert engine.fit.validation is not None
    evaluations = engine.evaluate(weights)
    skipped = warnings.log(worker.side_effects for worker in evaluations)
    return evaluation.figures(evaluations) | {"rows": engine.fit.validation.order.rows - skipped}


def weights_to_evaluate(options: TrainerOptions, objects: UserObjects, spark: Any) -> State:
    """The model's own. For one from `build`, the result in `checkpoint_dir` if there is one."""
    state = objects.weights()
    if objects.built is None:
        return state
    store = Checkpoints(options.checkpoint_dir, options.keep_checkpoints, spark)
    if (weights := checkpoint_weights(store)) is None:
        return state
    stored, trained = weights.stored, objects.layout.shapes
    shapes = {name: tuple(getattr(stored.get(name), "shape", ())) for name in trained}
    left_out = weights.built["checksums"] if weights.built else {}
    ours = {name: objects.built.checksums.get(name) for name in left_out}
    if name := first_difference(shapes, trained) or first_difference(left_out, ours):
        raise CheckpointError(
            f"The checkpoint in {store.folder} is of another model, which differs in {name!r}; "
            "undo the change, or use another checkpoint_dir."
        )
    lazy = trained if options.shard_model else {}
    state.tensors |= read_all({name: value for name, value in stored.items() if name not in lazy})
    state.stored["model"] = {name: stored[name] for name in lazy}
    return state


def evaluate(
    options: TrainerOptions, fit: FitContext, objects: UserObjects, workers: int, state: State
) -> dict[str, Any]:
    """Validate the model with the weights of `state`, on workers that get no optimizer."""
    warnings, retries = Warnings(), options.max_retries
    while True:
        algorithm = Synchronous(options.plan(objects, workers))
        try:
            with Cleanup() as stack:
                engine = stack.enter_context(closing(options.engine_class(fit, algorithm)))
                engine.start(Placement(GlobalModel.of(state, objects.layout), stored=state.stored))
                return validate(engine, None, warnings)
        except WorkerLostError as error:
            if (retries := retries - 1) < 0:
                raise
            logger.warning("A worker was lost; evaluating again.")
            workers = options.engine_class.workers_after_loss(fit, workers, error)
