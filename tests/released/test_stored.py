"""What the release stored still loads, and goes on as it did in the release."""

import pickle

import pytest
from torch import nn
from torch.testing import assert_close

from sparkopt import EarlyStopping
from sparkopt.ml import TorchRegressor
from tests.released.fixtures import RUNS, STORED, finish, load, network


@pytest.mark.parametrize("name", RUNS)
def test_a_pickled_optimizer_reaches_the_releases_weights(name):
    stored = load(name)
    model, steppers = pickle.loads(stored["objects"])
    assert_close(finish(model, steppers), stored["end"], rtol=1e-10, atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_a_state_dict_reaches_the_releases_weights(name):
    stored, model = load(name), network()
    steppers = RUNS[name](model)
    for part, state_dict in zip((model, *steppers), stored["state_dicts"], strict=True):
        part.load_state_dict(state_dict)
    assert_close(finish(model, steppers), stored["end"], rtol=1e-10, atol=0)


@pytest.mark.parametrize("name", ["with K-FAC's hooks", "mlp", "cnn", "lstm"])
def test_a_pickled_model_gives_the_releases_outputs(name):
    model, inputs, outputs = load("models")[name]
    assert_close(model(inputs), outputs)
    assert any(module._forward_hooks for module in model.modules()) == ("hooks" in name)


def test_a_saved_estimator_keeps_objects_whose_module_has_moved(spark):
    estimator = TorchRegressor.load(str(STORED / "estimator"))
    assert estimator.getTrainerOptions() == {"early_stopping": EarlyStopping(3, min_delta=0.5)}
    assert (type(estimator.getModel()), type(estimator.getLoss())) == (nn.Linear, nn.L1Loss)
    assert (estimator.getInnerOptimizer(), estimator.getSyncIter()) == ("lars", 7)
