"""What the release 0.1.0 stored, and the runs that it stored it from.

The files in stored/ were written by running this script with that release on PYTHONPATH, under
the versions of constraints-oldest.txt. Never write them again: add a folder for a later release.

Its checkpoints, its model folder and a fitted Spark ML stage are loaded beside the other tests of
those formats, in tests/training, tests/job and tests/ml.
"""

import copy
import pickle
from pathlib import Path

import torch
from torch import nn
from torch.optim import SGD, AdamW

from sparkopt.optim import BMUF, KFAC, LARS, NTASGD, KFACScheduler, NovoGrad

STORED = Path(__file__).parent / "stored" / "0.1.0"
INPUTS = torch.arange(12, dtype=torch.float64).sin().view(6, 2)
STEPS_BEFORE, STEPS_AFTER = 4, 5  # so the pickle falls inside a block, and between decompositions


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)).double()


def kfac_over_sgd(model):
    kfac = KFAC(model, damping=0.1, fac_update_freq=1, kfac_update_freq=3)
    return [kfac, SGD(model.parameters(), 0.1, momentum=0.5), KFACScheduler(kfac, 0.5, [2, 6])]


# Each gives the objects that step, in their order.
RUNS = {
    "lars": lambda model: [LARS.for_module(model, 0.1)],
    "novograd": lambda model: [NovoGrad(model.parameters(), 0.1, weight_decay=0.01)],
    "ntasgd": lambda model: [NTASGD(model.parameters(), 0.1, non_monotone_interval=0)],
    "bmuf": lambda model: [BMUF(AdamW(model.parameters(), 0.1), 0.5, sync_iter=3)],
    "kfac": kfac_over_sgd,
}


def train(model, steppers, steps):
    for _ in range(steps):
        model.zero_grad()
        (model(INPUTS)[:, 0] - INPUTS[:, 1]).square().mean().backward()
        for stepper in steppers:
            stepper.step()
    model.zero_grad()


def finish(model, steppers):
    """The weights at the end of the run."""
    train(model, steppers, STEPS_AFTER)
    if isinstance(steppers[0], NTASGD):
        steppers[0].average()
    return dict(model.state_dict())


def load(name):
    return pickle.loads((STORED / f"{name}.pkl").read_bytes())


def _store(name, content):
    (STORED / f"{name}.pkl").write_bytes(pickle.dumps(content))


def _write_optimizers():
    for name, build in RUNS.items():
        model = network()
        steppers = build(model)
        if name == "ntasgd":
            assert [steppers[0].observe(loss) for loss in (1, 2)] == [False, True]
        train(model, steppers, STEPS_BEFORE)
        objects = pickle.dumps((model, steppers))
        state_dicts = copy.deepcopy([part.state_dict() for part in (model, *steppers)])
        end = finish(model, steppers)
        _store(name, {"objects": objects, "state_dicts": state_dicts, "end": end})


def _write_models():
    """As torch.save and MLflow pickle them, each with an input and its output."""
    from sparkopt.job.models import CNN, MLP, WordLSTM

    hooked = network()
    KFAC(hooked)
    cases = {
        "with K-FAC's hooks": (hooked, INPUTS),
        "mlp": (MLP([2], 2, hidden=[2]), INPUTS),
        "cnn": (CNN([4], 2, channels=[1], hidden=[]), INPUTS.view(3, 4)),
        "lstm": (WordLSTM(3, width=2), torch.tensor([[0, 2, 1]])),
    }
    with torch.no_grad():
        _store("models", {name: (m.eval(), x, m(x)) for name, (m, x) in cases.items()})


def _write_estimator():
    from pyspark.sql import SparkSession

    from sparkopt import EarlyStopping
    from sparkopt.ml import TorchRegressor

    with SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate():
        TorchRegressor(
            nn.Linear(2, 1),
            loss=nn.L1Loss(),
            optimizer="bmuf",
            innerOptimizer="lars",
            syncIter=7,
            trainerOptions={"early_stopping": EarlyStopping(3, min_delta=0.5)},
        ).save(str(STORED / "estimator"))
    for marker in [*STORED.rglob(".*.crc"), *STORED.rglob("_SUCCESS")]:
        marker.unlink()


if __name__ == "__main__":
    STORED.mkdir(parents=True)
    torch.manual_seed(0)
    _write_optimizers()
    _write_models()
    _write_estimator()
