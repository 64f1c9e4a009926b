import pytest
from torch import nn

from sparkopt.ml import TorchClassifier, TorchRegressor
from sparkopt.optim import BMUF, LARS, NTASGD, NovoGrad
from sparkopt.optim.names import OPTIMIZERS, default_options


def optimization(**params):
    return TorchClassifier(**params)._optimization(nn.Linear(3, 2))


@pytest.mark.parametrize(
    ("kind", "params", "options"),
    [
        (
            LARS,
            {"optimizer": "lars", "lr": 2, "trust": 0.02, "momentum": 0.9, "weightDecay": 0.1},
            {"lr": 2, "trust": 0.02, "momentum": 0.9, "weight_decay": 0.1, "shared_norm": True},
        ),
        (LARS, {"optimizer": "lars"}, {"lr": 1e-3, "momentum": 0.5, "weight_decay": 5e-4}),
        (
            NovoGrad,
            {"optimizer": "novograd", "betas": (0.8, 0.25), "eps": 0.1, "regInsideMoment": True},
            {"betas": (0.8, 0.25), "eps": 0.1, "reg_inside_moment": True},
        ),
        (
            NTASGD,
            {"optimizer": "ntasgd", "momentum": 0.5, "optimizerOptions": {"nesterov": True}},
            {"lr": 1.0, "nesterov": True},
        ),
    ],
)
def test_params_reach_the_optimizer(kind, params, options):
    optimizer, preconditioner = optimization(**params)
    assert type(optimizer) is kind and preconditioner is None
    assert {name: optimizer.param_groups[0][name] for name in options} == options


@pytest.mark.parametrize(("name", "kind"), OPTIMIZERS.items())
def test_every_row_of_the_table_of_names_is_offered(name, kind):
    table = nn.Embedding(3, 2, sparse=True)  # which every optimizer takes
    optimizer, _ = TorchClassifier(optimizer=name, lr=0.25)._optimization(table)
    assert (type(optimizer), optimizer.defaults["lr"]) == (kind, 0.25)
    estimator = TorchClassifier()
    assert name in estimator.explainParam("optimizer")
    assert (name in estimator.explainParam("betas")) == ("betas" in default_options(name))


def test_params_reach_bmuf_and_its_inner_optimizer():
    bmuf, _ = optimization(
        optimizer="bmuf",
        innerOptimizer="lars",
        trust=0.5,
        syncIter=7,
        blockMomentum=0.25,
        blockLr=0.75,
        bmufVariant="classic",
    )
    assert type(bmuf) is BMUF and bmuf.param_groups[0]["trust"] == 0.5
    found = (bmuf.clock.sync_iter, bmuf.block_momentum, bmuf.block_lr, bmuf.variant)
    assert found == (7, 0.25, 0.75, "classic")


def test_max_steps_is_limited_only_by_epochs_that_were_set():
    assert TorchClassifier(maxSteps=5)._length()["epochs"] is None
    assert TorchClassifier(maxSteps=5, epochs=1)._length()["epochs"] == 1


def test_params_reach_kfac():
    _, kfac = optimization(
        optimizer="kfac",
        kfacMethod="inverse",
        damping=0.5,
        klClip=0.25,
        factorDecay=0.75,
        facUpdateFreq=2,
        kfacUpdateFreq=4,
    )
    names = ["method", "damping", "kl_clip", "factor_decay", "fac_update_freq", "kfac_update_freq"]
    assert [kfac.param_groups[0][name] for name in names] == ["inverse", 0.5, 0.25, 0.75, 2, 4]


@pytest.mark.parametrize("kind", [TorchClassifier, TorchRegressor])
def test_every_param_has_a_getter_and_a_setter(kind):
    estimator = kind()
    for param in estimator.params:
        name = param.name[0].upper() + param.name[1:]
        assert hasattr(estimator, f"get{name}") and hasattr(estimator, f"set{name}")
    assert estimator.setLr(1).setLabelCol("y").copy({estimator.epochs: 3}).getEpochs() == 3
    assert (estimator.getLr(), estimator.getLabelCol(), estimator.getEpochs()) == (1.0, "y", 1)
    assert (estimator.getSeed(), estimator.getTrust()) == (0, None)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"batch_size": 8}, "did you mean 'batchSize'"),
        ({"model": None}, "set `model`"),
        ({"optimizer": "lras"}, "did you mean 'lars'"),
        ({"optimizer": "sgd", "trust": 0.1}, "sgd option 'trust'"),
        ({"lr": 0.1, "optimizerOptions": {"lr": 0.2}}, "set twice"),
        ({"trainerOptions": {"batch_size": 8}}, "set the Param batchSize"),
        ({"trainerOptions": {"time_out": 8}}, "did you mean 'timeout'"),
        ({"trainerOptions": {"max_steps": 8}}, "set the Param maxSteps"),
        ({"optimizerOptions": {"parts": []}}, "set the Param optimizerParts"),
        ({"maxSteps": 0}, "maxSteps must be"),
        ({"excludeBiasAndNorm": True}, "adamw option 'exclude_bias_and_norm'"),
        ({"handleInvalid": "drop"}, "handleInvalid must be one of"),
    ],
)
def test_a_bad_param_is_refused_before_the_data_is_touched(params, message):
    with pytest.raises(ValueError, match=message):
        TorchClassifier(**{"model": nn.Linear(3, 2), **params}).fit(None)


@pytest.mark.parametrize("params", [{"model": nn.Linear}, {"epochs": 1.5}, {"loss": "mse"}])
def test_a_wrong_type_is_refused_as_spark_does(params):
    with pytest.raises(TypeError, match=next(iter(params))):
        TorchClassifier(**params)
