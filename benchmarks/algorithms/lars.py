"""LARS against SGD as the batch grows, and the epochs stay the same."""

from collections.abc import Iterator

from benchmarks.algorithms.plots import plot
from benchmarks.algorithms.recipes import mean_scores, recipe

_RECIPES = {"LARS": "lars", "SGD": "lars-sgd"}
# The best rate on the validation rows, by the size of the batch.
_RATES = {"LARS": {256: 0.003, 2048: 0.025, 16_384: 0.04}, "SGD": {256: 0.1, 2048: 0.5, 16_384: 2}}
_ROWS_PER_WORKER = 256  # so that batch norm sees as many in every run


def lars_batches(seeds: int) -> Iterator[str]:
    runs = {
        (method, batch): recipe(
            *(_RECIPES[method], f"optimizer.lr={rate}", f"trainer.batch_size={batch}"),
            f"trainer.num_workers={batch // _ROWS_PER_WORKER}",
        )
        for method, rates in _RATES.items()
        for batch, rate in rates.items()
    }
    scores = mean_scores(runs, seeds)
    curves = {method: {b: scores[method, b] for b in rates} for method, rates in _RATES.items()}
    for method, points in curves.items():
        yield f"{method}: " + ", ".join(f"{a:.4f} at batch {b:,}" for b, a in points.items())
    plot("batch-size", "batch size", {"A convolutional net with batch norm": curves})
