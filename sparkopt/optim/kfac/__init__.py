"""K-FAC, as phases that a single process, torchrun and Spark's engines all run.

A `Recorder` on each replica sums the batch factors. `Curvature` folds the totals into running
factors, decomposes those that `assign_factors` gives it, and preconditions the gradients, which
`kl_scale` then bounds. `KFAC.step` runs them in that order.
"""

from sparkopt.optim.kfac.curvature import Curvature, kl_scale
from sparkopt.optim.kfac.layers import FactorKey, Layer, assign_factors
from sparkopt.optim.kfac.options import Options
from sparkopt.optim.kfac.preconditioner import KFAC
from sparkopt.optim.kfac.recorder import Recorder
from sparkopt.optim.kfac.scheduler import KFACScheduler

__all__ = [
    "KFAC",
    "Curvature",
    "FactorKey",
    "KFACScheduler",
    "Layer",
    "Options",
    "Recorder",
    "assign_factors",
    "kl_scale",
]
