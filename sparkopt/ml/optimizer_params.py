"""The Params that choose the optimizer. One that is not set takes its class's default."""

import json
from typing import Any

from pyspark.ml.param import Params
from pyspark.ml.param import TypeConverters as To
from torch import nn

from sparkopt.ml.declaring import accessors, declare, value_of
from sparkopt.optim.names import Optimization, make_optimizer

_OPTION_OF_PARAM = {
    "lr": "lr",
    "momentum": "momentum",
    "weightDecay": "weight_decay",
    "betas": "betas",
    "eps": "eps",
    "trust": "trust",
    "regInsideMoment": "reg_inside_moment",
    "nonMonotoneInterval": "non_monotone_interval",
    "innerOptimizer": "inner",
    "syncIter": "sync_iter",
    "blockMomentum": "block_momentum",
    "blockLr": "block_lr",
    "bmufVariant": "variant",
    "kfacMethod": "method",
    "damping": "damping",
    "klClip": "kl_clip",
    "factorDecay": "factor_decay",
    "facUpdateFreq": "fac_update_freq",
    "kfacUpdateFreq": "kfac_update_freq",
}


def _plain_dict(value: Any) -> dict[str, Any]:
    """As it will be once saved and loaded; what JSON cannot hold is a TypeError."""
    if not isinstance(value, dict):
        raise TypeError(f"Expected a dict, not {value!r}")
    return json.loads(json.dumps(value))


class OptimizerParams(Params):
    optimizer = declare(
        "optimizer", To.toString, "sgd, adamw, lars, novograd, ntasgd, bmuf or kfac."
    )
    getOptimizer, setOptimizer = accessors(optimizer)
    lr = declare("lr", To.toFloat, "The learning rate.")
    getLr, setLr = accessors(lr)
    momentum = declare("momentum", To.toFloat, "SGD, LARS, NT-ASGD: the momentum.")
    getMomentum, setMomentum = accessors(momentum)
    weightDecay = declare("weightDecay", To.toFloat, "The weight decay.")
    getWeightDecay, setWeightDecay = accessors(weightDecay)
    betas = declare("betas", To.toListFloat, "AdamW, NovoGrad: the decay of the two moments.")
    getBetas, setBetas = accessors(betas)
    eps = declare("eps", To.toFloat, "AdamW, NovoGrad: added to the denominator.")
    getEps, setEps = accessors(eps)
    trust = declare("trust", To.toFloat, "LARS: the trust coefficient.")
    getTrust, setTrust = accessors(trust)
    regInsideMoment = declare(
        "regInsideMoment", To.toBoolean, "NovoGrad: decay weights inside the moment."
    )
    getRegInsideMoment, setRegInsideMoment = accessors(regInsideMoment)
    nonMonotoneInterval = declare(
        "nonMonotoneInterval", To.toInt, "NT-ASGD: the trigger's n, in epochs."
    )
    getNonMonotoneInterval, setNonMonotoneInterval = accessors(nonMonotoneInterval)
    innerOptimizer = declare(
        "innerOptimizer", To.toString, "BMUF, K-FAC: what steps; sgd if unset."
    )
    getInnerOptimizer, setInnerOptimizer = accessors(innerOptimizer)
    syncIter = declare("syncIter", To.toInt, "BMUF: the local steps in a block.")
    getSyncIter, setSyncIter = accessors(syncIter)
    blockMomentum = declare("blockMomentum", To.toFloat, "BMUF: 1 - 1/numWorkers if unset.")
    getBlockMomentum, setBlockMomentum = accessors(blockMomentum)
    blockLr = declare("blockLr", To.toFloat, "BMUF: the block learning rate.")
    getBlockLr, setBlockLr = accessors(blockLr)
    bmufVariant = declare("bmufVariant", To.toString, "BMUF: nesterov, classic or fairseq.")
    getBmufVariant, setBmufVariant = accessors(bmufVariant)
    kfacMethod = declare("kfacMethod", To.toString, "K-FAC: eigen or inverse.")
    getKfacMethod, setKfacMethod = accessors(kfacMethod)
    damping = declare("damping", To.toFloat, "K-FAC: the damping of the factors.")
    getDamping, setDamping = accessors(damping)
    klClip = declare("klClip", To.toFloat, "K-FAC: the bound on the size of an update.")
    getKlClip, setKlClip = accessors(klClip)
    factorDecay = declare("factorDecay", To.toFloat, "K-FAC: the weight of the old factors.")
    getFactorDecay, setFactorDecay = accessors(factorDecay)
    facUpdateFreq = declare("facUpdateFreq", To.toInt, "K-FAC: steps between factor updates.")
    getFacUpdateFreq, setFacUpdateFreq = accessors(facUpdateFreq)
    kfacUpdateFreq = declare("kfacUpdateFreq", To.toInt, "K-FAC: steps between decompositions.")
    getKfacUpdateFreq, setKfacUpdateFreq = accessors(kfacUpdateFreq)
    optimizerOptions = declare("optimizerOptions", _plain_dict, "Other options, by Python name.")
    getOptimizerOptions, setOptimizerOptions = accessors(optimizerOptions)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(optimizer="adamw")

    def _optimization(self, module: nn.Module) -> Optimization:
        options = dict(self.getOptimizerOptions() or {})
        for name, option in _OPTION_OF_PARAM.items():
            if (value := value_of(self, name)) is not None:
                if option in options:
                    raise ValueError(f"{name} is set twice: as a Param, and in optimizerOptions")
                options[option] = value
        return make_optimizer(self.getOptimizer(), module, **options)
