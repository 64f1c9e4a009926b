"""BMUF against plain averaging, which is BMUF without a block momentum."""

import statistics
from collections.abc import Iterator
from itertools import product
from typing import Any

from torch.nn.utils import parameters_to_vector

from benchmarks.algorithms import images
from benchmarks.algorithms.plots import plot
from benchmarks.algorithms.recipes import fit, mean_scores, recipe
from sparkopt import Callback
from sparkopt.job.session import spark_session
from sparkopt.reporting import RunInfo

_BMUF, _PLAIN = "BMUF", "plain averaging"
# The best rate on the validation rows, by the number of workers.
_RATES = {
    "mlp": {_BMUF: {16: 0.4, 32: 0.6, 64: 0.8}, _PLAIN: {1: 0.03, 16: 0.2, 32: 0.4, 64: 0.5}},
    "lstm": {
        _BMUF: {16: 0.006, 32: 0.01, 64: 0.018},
        _PLAIN: {1: 0.006, 16: 0.04, 32: 0.09, 64: 0.09},
    },
}
# Without a block momentum, the inner optimizer needs its own.
_INNER_MOMENTUM = {"mlp": "optimizer.momentum=0.9", "lstm": "optimizer.betas=[0.8, 0.999]"}
# With rates that suit one worker.
_INNER = {
    "SGD": ["optimizer.lr=0.3"],
    "SGD with momentum": ["optimizer.lr=0.05", "optimizer.momentum=0.9"],
    "AdamW": ["optimizer.lr=0.003", "optimizer.inner=adamw"],
}
# By the number of workers. An epoch's end closes the block, so 64 workers need more rows.
_RUNS = {
    2: ["trainer.batch_size=120", "trainer.epochs=3"],
    8: ["trainer.batch_size=240", "trainer.epochs=3"],
    64: ["trainer.batch_size=4096", "trainer.epochs=1", f"data.path={images.FOLDER / 'shifted'}"],
}
_AVERAGING = {_BMUF: [], _PLAIN: ["optimizer.block_momentum=0"]}


def bmuf_workers(seeds: int) -> Iterator[str]:
    """Each run sees the same rows once."""
    runs = {}
    for model, methods in _RATES.items():
        momentum = {_BMUF: [], _PLAIN: [_INNER_MOMENTUM[model]]}
        for method, rates in methods.items():
            for workers, rate in rates.items():
                settings = f"optimizer.lr={rate}", *_AVERAGING[method], *momentum[method]
                sizes = f"trainer.num_workers={workers}", f"trainer.batch_size={32 * workers}"
                runs[model, method, workers] = recipe(f"bmuf-{model}", *sizes, *settings)
    scores, panels = mean_scores(runs, seeds), {}
    for model, methods in _RATES.items():
        one = scores[model, _PLAIN, 1]
        curves = panels[model.upper()] = {
            method: {1: one} | {workers: scores[model, method, workers] for workers in rates}
            for method, rates in methods.items()
        }
        for workers in methods[_BMUF]:
            ours, plain = (curves[method][workers] for method in (_BMUF, _PLAIN))
            yield (
                f"{model.upper()} on {workers} workers: BMUF {ours:.4f}, plain averaging "
                f"{plain:.4f}, one worker {one:.4f}; {(one - ours) / (one - plain):.2f} of the loss"
            )
    plot("workers", "workers", panels)


def bmuf_defaults(seeds: int) -> Iterator[str]:
    """Nothing is tuned to the workers or the blocks."""
    cases = list(product((4, 25, 200), _INNER))
    runs = {
        (workers, block, inner, method): recipe(
            *("bmuf-defaults", f"trainer.num_workers={workers}", f"optimizer.sync_iter={block}"),
            *(*_RUNS[workers], *_INNER[inner], *_AVERAGING[method]),
        )
        for workers, (block, inner), method in product(_RUNS, cases, _AVERAGING)
    }
    scores = mean_scores(runs, seeds)
    for workers in _RUNS:
        gains = [scores[workers, *case, _BMUF] - scores[workers, *case, _PLAIN] for case in cases]
        yield (
            f"On {workers} workers, BMUF's default against plain averaging: "
            f"at worst {min(gains):+.4f}, on average {statistics.mean(gains):+.4f}"
        )


class _StopAfter(Callback):
    """Unlike `max_steps`, it leaves the schedule as long as that of the whole run."""

    def __init__(self, steps: int) -> None:
        self.steps, self.taken = steps, 0

    def on_fit_start(self, run: RunInfo) -> None:
        self.run = run

    def on_steps(self, records: list[dict[str, Any]]) -> None:
        self.taken = records[-1]["step"]
        if self.taken >= self.steps:
            self.run.stop()


def bmuf_on_rdd(_: int) -> Iterator[str]:
    """The first blocks of the MLP's run on 64 workers. From the third on they have a momentum."""
    weights, steps = [], []
    with spark_session():
        for engine in "rdd", "local":
            stop = _StopAfter(24)
            model = fit(recipe("bmuf-mlp", f"trainer.engine={engine}"), 0, [stop]).model
            weights.append(parameters_to_vector(model.parameters()).detach())
            steps.append(stop.taken)
    gap = (weights[0] - weights[1]).abs().max()
    yield f"After {steps[0]} steps on rdd and {steps[1]} on local, the weights differ by {gap:.1e}"
