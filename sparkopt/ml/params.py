"""The Params of the estimators and their models."""

import json
import re
from collections.abc import Callable
from typing import Any, Self

from pyspark.ml.param import Param, Params, shared
from pyspark.ml.param import TypeConverters as To
from torch import nn

from sparkopt.optim.checks import require_choice
from sparkopt.optim.names import (
    OPTIMIZER_NAMES,
    Optimization,
    check_name,
    default_options,
    make_optimizer,
)


def declare(name: str, converter: Callable[[Any], Any], doc: str) -> Param[Any]:
    return Param(Params._dummy(), name, doc, converter)


def setter(param: Param[Any]) -> Callable[..., Any]:
    def set_(self: Params, value: Any) -> Params:
        return self._set(**{param.name: value})

    set_.__doc__ = f"Sets {param.name}: {param.doc}"
    return set_


def accessors(param: Param[Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def get(self: Params) -> Any:
        return value_of(self, param.name)

    get.__doc__ = f"Gets {param.name}: {param.doc}"
    return get, setter(param)


def value_of(owner: Params, name: str) -> Any:
    """A Param's value, or None if it has none."""
    return owner.getOrDefault(name) if owner.isDefined(name) else None


def instance_of(kind: Any, description: str) -> Callable[[Any], Any]:
    """A converter that only checks. Spark expects a TypeError, and adds the Param's name to it."""

    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"Expected {description}, not {value!r}")
        return value

    return check


_function = instance_of(Callable, "a function")


class ScoringParams(shared.HasFeaturesCol, shared.HasPredictionCol):
    """The Params that a fitted model uses in `transform`."""

    setFeaturesCol = setter(shared.HasFeaturesCol.featuresCol)
    setPredictionCol = setter(shared.HasPredictionCol.predictionCol)
    inputTransform = declare("inputTransform", _function, "Applied to each batch.")
    getInputTransform, setInputTransform = accessors(inputTransform)
    padValue = declare("padValue", To.toFloat, "Fills up the shorter feature arrays of a batch.")
    getPadValue, setPadValue = accessors(padValue)
    precision = declare("precision", To.toString, "bf16 or fp16; the module's own dtype if unset.")
    getPrecision, setPrecision = accessors(precision)
    device = declare("device", To.toString, "cpu or cuda; the task's GPU, if any, when unset.")
    getDevice, setDevice = accessors(device)
    microBatchSize = declare("microBatchSize", To.toInt, "The most rows in one forward pass.")
    getMicroBatchSize, setMicroBatchSize = accessors(microBatchSize)
    handleInvalid = declare("handleInvalid", To.toString, "error, skip, or keep with null outputs.")
    getHandleInvalid, setHandleInvalid = accessors(handleInvalid)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(handleInvalid="error")

    def setParams(self, **params: Any) -> Self:
        """Sets Params by name."""
        for name in params:
            check_name(name, (param.name for param in self.params), "Param")
        return self._set(**params)

    def _pad(self) -> dict[str, float] | None:
        value = self.getPadValue()
        return None if value is None else {self.getFeaturesCol(): value}

    def _on_invalid(self) -> str:
        require_choice("handleInvalid", self.getHandleInvalid(), ("error", "skip", "keep"))
        return "error" if self.getHandleInvalid() == "error" else "skip"


class _Option(Param[Any]):
    """A Param for an optimizer's option, which by default has the same name in snake case."""

    def __init__(
        self, name: str, converter: Callable[[Any], Any], doc: str, option: str | None = None
    ) -> None:
        self.option = option or re.sub("([A-Z])", r"_\1", name).lower()
        kinds = (kind for kind in OPTIMIZER_NAMES if self.option in default_options(kind))
        super().__init__(Params._dummy(), name, f"{doc} For {', '.join(kinds)}.", converter)


def _plain_dict(value: Any) -> dict[str, Any]:
    """The dict as saving and loading will leave it. Raises TypeError if JSON cannot hold it."""
    if not isinstance(value, dict):
        raise TypeError(f"Expected a dict, not {value!r}")
    return json.loads(json.dumps(value))


def _plain_dicts(value: Any) -> list[dict[str, Any]]:
    return [_plain_dict(item) for item in To.toList(value)]


class OptimizerParams(Params):
    """The Params that choose the optimizer. One that is not set takes its class's default."""

    optimizer = declare("optimizer", To.toString, f"One of {', '.join(OPTIMIZER_NAMES)}.")
    getOptimizer, setOptimizer = accessors(optimizer)
    lr = _Option("lr", To.toFloat, "The learning rate.")
    getLr, setLr = accessors(lr)
    momentum = _Option("momentum", To.toFloat, "The momentum.")
    getMomentum, setMomentum = accessors(momentum)
    weightDecay = _Option("weightDecay", To.toFloat, "The weight decay.")
    getWeightDecay, setWeightDecay = accessors(weightDecay)
    betas = _Option("betas", To.toListFloat, "The decay of the two moments.")
    getBetas, setBetas = accessors(betas)
    eps = _Option("eps", To.toFloat, "Added to the denominator.")
    getEps, setEps = accessors(eps)
    trust = _Option("trust", To.toFloat, "The trust coefficient.")
    getTrust, setTrust = accessors(trust)
    excludeBiasAndNorm = _Option(
        "excludeBiasAndNorm", To.toBoolean, "Whether biases and norms skip the ratio and the decay."
    )
    getExcludeBiasAndNorm, setExcludeBiasAndNorm = accessors(excludeBiasAndNorm)
    regInsideMoment = _Option(
        "regInsideMoment", To.toBoolean, "Whether to decay weights inside the moment."
    )
    getRegInsideMoment, setRegInsideMoment = accessors(regInsideMoment)
    nonMonotoneInterval = _Option(
        "nonMonotoneInterval", To.toInt, "The trigger's n, in validations."
    )
    getNonMonotoneInterval, setNonMonotoneInterval = accessors(nonMonotoneInterval)
    innerOptimizer = _Option(
        "innerOptimizer",
        To.toString,
        "The optimizer that takes the steps; if unset, sgd, or adamw under diloco.",
        option="inner",
    )
    getInnerOptimizer, setInnerOptimizer = accessors(innerOptimizer)
    syncIter = _Option("syncIter", To.toInt, "The local steps in a block.")
    getSyncIter, setSyncIter = accessors(syncIter)
    blockMomentum = _Option("blockMomentum", To.toFloat, "Grows towards 1 - 1/numWorkers if unset.")
    getBlockMomentum, setBlockMomentum = accessors(blockMomentum)
    blockLr = _Option("blockLr", To.toFloat, "The block learning rate.")
    getBlockLr, setBlockLr = accessors(blockLr)
    bmufVariant = _Option(
        "bmufVariant", To.toString, "nesterov, classic or fairseq.", option="variant"
    )
    getBmufVariant, setBmufVariant = accessors(bmufVariant)
    kfacMethod = _Option("kfacMethod", To.toString, "eigen or inverse.", option="method")
    getKfacMethod, setKfacMethod = accessors(kfacMethod)
    damping = _Option("damping", To.toFloat, "The damping of the factors.")
    getDamping, setDamping = accessors(damping)
    klClip = _Option("klClip", To.toFloat, "The bound on the size of an update.")
    getKlClip, setKlClip = accessors(klClip)
    factorDecay = _Option("factorDecay", To.toFloat, "The weight of the old factors.")
    getFactorDecay, setFactorDecay = accessors(factorDecay)
    facUpdateFreq = _Option("facUpdateFreq", To.toInt, "Steps between factor updates.")
    getFacUpdateFreq, setFacUpdateFreq = accessors(facUpdateFreq)
    kfacUpdateFreq = _Option("kfacUpdateFreq", To.toInt, "Steps between decompositions.")
    getKfacUpdateFreq, setKfacUpdateFreq = accessors(kfacUpdateFreq)
    optimizerOptions = declare("optimizerOptions", _plain_dict, "Other options, by Python name.")
    getOptimizerOptions, setOptimizerOptions = accessors(optimizerOptions)
    optimizerParts = declare(
        "optimizerParts", _plain_dicts, "More optimizers: dicts of name, parameters and options."
    )
    getOptimizerParts, setOptimizerParts = accessors(optimizerParts)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(optimizer="adamw")

    def _optimization(self, module: nn.Module) -> Optimization:
        options = dict(self.getOptimizerOptions() or {})
        if "parts" in options:
            raise ValueError("set the Param optimizerParts, not 'parts' in optimizerOptions")
        options["parts"] = self.getOptimizerParts() or []
        for param in self.params:
            if isinstance(param, _Option) and (value := value_of(self, param.name)) is not None:
                if param.option in options:
                    raise ValueError(
                        f"{param.name} is set twice: as a Param, and in optimizerOptions"
                    )
                options[param.option] = value
        return make_optimizer(self.getOptimizer(), module, **options)


class TrainingParams(
    OptimizerParams,
    shared.HasLabelCol,
    shared.HasWeightCol,
    shared.HasValidationIndicatorCol,
    shared.HasSeed,
):
    """The plain values that a fit uses, and that its model keeps as a record."""

    setLabelCol = setter(shared.HasLabelCol.labelCol)
    setWeightCol = setter(shared.HasWeightCol.weightCol)
    setValidationIndicatorCol = setter(shared.HasValidationIndicatorCol.validationIndicatorCol)
    setSeed = setter(shared.HasSeed.seed)
    epochs = declare("epochs", To.toInt, "Passes over the training rows.")
    getEpochs, setEpochs = accessors(epochs)
    maxSteps = declare(
        "maxSteps", To.toInt, "The most steps; unless epochs is set, the only limit."
    )
    getMaxSteps, setMaxSteps = accessors(maxSteps)
    validateEvery = declare("validateEvery", To.toInt, "Steps between validations.")
    getValidateEvery, setValidateEvery = accessors(validateEvery)
    batchSize = declare("batchSize", To.toInt, "Rows in a step, over all workers.")
    getBatchSize, setBatchSize = accessors(batchSize)
    numWorkers = declare("numWorkers", To.toInt, "The cluster's task slots if unset.")
    getNumWorkers, setNumWorkers = accessors(numWorkers)
    engine = declare(
        "engine",
        To.toString,
        "rdd, barrier, dataframe, local or auto. Unset, it is dataframe over Spark Connect.",
    )
    getEngine, setEngine = accessors(engine)
    clipGradNorm = declare("clipGradNorm", To.toFloat, "The largest norm of a step's gradient.")
    getClipGradNorm, setClipGradNorm = accessors(clipGradNorm)
    earlyStopping = declare("earlyStopping", To.toInt, "The patience, in validations.")
    getEarlyStopping, setEarlyStopping = accessors(earlyStopping)
    emaDecay = declare("emaDecay", To.toFloat, "The decay of a moving average of the weights.")
    getEmaDecay, setEmaDecay = accessors(emaDecay)
    compile = declare("compile", To.toBoolean, "Whether workers train through torch.compile.")
    getCompile, setCompile = accessors(compile)
    progress = declare("progress", To.toBoolean, "Whether to show the progress of a fit.")
    getProgress, setProgress = accessors(progress)

    def __init__(self) -> None:
        super().__init__()
        # Spark's default seed is a string's hash, which differs from one process to the next.
        self._setDefault(epochs=1, batchSize=256, engine="rdd", progress=True, seed=0)


class ObjectParams(Params):
    """The Python objects that only an estimator holds."""

    model = declare(
        "model",
        instance_of(nn.Module, "a torch.nn.Module"),
        "The module to train. It is copied, never changed.",
    )
    getModel, setModel = accessors(model)
    loss = declare("loss", _function, "Replaces the default loss(output, target).")
    getLoss, setLoss = accessors(loss)
    scheduler = declare(
        "scheduler", _function, "(optimizer, steps_per_epoch, epochs) -> scheduler."
    )
    getScheduler, setScheduler = accessors(scheduler)
    callbacks = declare("callbacks", To.toList, "sparkopt.Callback objects. They are not saved.")
    getCallbacks, setCallbacks = accessors(callbacks)
    trainerOptions = declare(
        "trainerOptions", instance_of(dict, "a dict"), "Other arguments of Trainer, by Python name."
    )
    getTrainerOptions, setTrainerOptions = accessors(trainerOptions)
