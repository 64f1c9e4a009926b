"""The time that K-FAC and SGD take to one accuracy."""

import statistics
from collections.abc import Iterator

from benchmarks.algorithms.recipes import fit, recipe
from sparkopt.job.session import spark_session


def kfac_race(seeds: int) -> Iterator[str]:
    """Each recipe is the shortest run that was found to reach the goal on the validation rows.

    The engines give the same weights, and `rdd` takes minutes, so it runs only the first seed.
    """
    with spark_session():
        for model in "mlp", "convnet":
            for engine, runs in ("barrier", seeds), ("rdd", 1):
                names, on = (f"kfac-{model}", f"kfac-{model}-sgd"), f"trainer.engine={engine}"
                fit(recipe(names[0], on, "trainer.max_steps=2"), 0)  # so that neither starts cold
                found = [[fit(recipe(name, on), seed) for name in names] for seed in range(runs)]
                (ours, our_score), (sgd, sgd_score) = (
                    (statistics.median(o.seconds for o in of), statistics.mean(o.score for o in of))
                    for of in zip(*found, strict=True)
                )
                yield (
                    f"{model} on {engine}: K-FAC {our_score:.4f} in {ours:.2f} s, "
                    f"SGD {sgd_score:.4f} in {sgd:.2f} s; {ours / sgd:.2f} of its time"
                )
