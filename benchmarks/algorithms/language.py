"""NovoGrad and NT-ASGD on word-level language models."""

from collections.abc import Iterator

from torch import Tensor

from benchmarks.algorithms.recipes import fit, mean_scores, recipe
from sparkopt.job.session import spark_session


def _state_per_weight(name: str) -> float:
    outcome = fit(recipe(name, "trainer.max_steps=1"), 0)
    kept = (value for state in outcome.optimizer.state.values() for value in state.values())
    state_bytes = sum(value.nbytes for value in kept if isinstance(value, Tensor))
    return state_bytes / sum(weight.nbytes for weight in outcome.model.parameters())


def novograd_transformer(seeds: int) -> Iterator[str]:
    names = {"NovoGrad": "novograd", "AdamW": "novograd-adamw"}
    scores = mean_scores({method: recipe(name) for method, name in names.items()}, seeds)
    with spark_session():
        for method, name in names.items():
            state = _state_per_weight(name)
            yield f"{method}: perplexity {scores[method]:.2f}, state of {state:.3f} times the model"


def ntasgd_lstm(seeds: int) -> Iterator[str]:
    runs = {
        "NT-ASGD": recipe("ntasgd"),
        "SGD with a decay": recipe("ntasgd-sgd"),
        "SGD at a constant rate": recipe("ntasgd-sgd", "schedule.name=constant"),
    }
    for method, score in mean_scores(runs, seeds).items():
        yield f"{method}: perplexity {score:.2f}"
