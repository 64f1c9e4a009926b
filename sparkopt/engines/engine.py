"""What the training loop asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from torch import Tensor

from sparkopt.algorithms.base import Algorithm, Placement, Round
from sparkopt.data.dataset import Dataset
from sparkopt.data.order import Order
from sparkopt.engines.timings import Timings
from sparkopt.model.evaluation import Evaluation
from sparkopt.model.global_model import GlobalModel
from sparkopt.params.state import LocalState, UpdateState
from sparkopt.spark.profiles import AS_THE_SESSION, TaskResources
from sparkopt.spark.resources import Hardware
from sparkopt.spark.supervisor import Supervisor

Result = TypeVar("Result")
Jobs = TypeVar("Jobs", bound=Supervisor)
Sent = TypeVar("Sent")
Rows = TypeVar("Rows", bound=Dataset)

DEFAULT_TIMEOUT = 1800.0
IMPORT_SECONDS = 120.0  # that a cold worker may take to load torch, however short `timeout` is


@dataclass(frozen=True)
class EngineOptions:
    """The arguments of `Trainer` that concern the cluster and not the mathematics."""

    input_timeout: float | None  # the `timeout` that the user gave, if any
    slot_timeout: float
    min_workers: int | None
    allow_unencrypted: bool
    backend: str | None
    resources: TaskResources = AS_THE_SESSION

    @property
    def timeout(self) -> float:
        return self.input_timeout or DEFAULT_TIMEOUT


@dataclass(frozen=True)
class FitContext(Generic[Jobs, Sent, Rows]):
    """What every attempt of one fit shares, in the forms that its engine can use."""

    jobs: Jobs
    options: EngineOptions
    program: Sent  # the pickled `Program`
    training: Rows | None  # None if the model is only evaluated
    validation: Rows | None
    hardware: Hardware

    @property
    def order(self) -> Order:
        """That of the training rows, if there are any. It has the size of a batch."""
        dataset = self.training or self.validation
        assert dataset is not None
        return dataset.order


class Engine(ABC):
    """One attempt at training. After a fault an engine can only be closed."""

    connects_workers = False  # so that they can exchange tensors in the middle of a pass

    def __init__(self, fit: FitContext, algorithm: Algorithm) -> None:
        self.fit, self.algorithm, self.plan = fit, algorithm, algorithm.plan

    @staticmethod
    def workers_after_loss(fit: FitContext, workers: int, error: Exception) -> int:
        """How many workers the next attempt has, once an attempt with `workers` has lost one."""
        return workers  # their tasks take turns on whatever slots remain

    @staticmethod
    def backend(options: EngineOptions, hardware: Hardware, workers: int) -> str | None:
        """The library that carries tensors between the workers, unless Spark does."""
        return None

    @abstractmethod
    def start(self, placement: Placement) -> None: ...

    @abstractmethod
    def run(self, rounds: Sequence[Round[Result]]) -> tuple[list[Result], Timings]:
        """Each round's result, and where the first worker's time went."""

    @abstractmethod
    def evaluate(self, weights: Round[Tensor] | None) -> list[Evaluation]:
        """What each worker finds on its validation rows.

        `weights` gives the weights to evaluate, if they are not the global model's.
        """

    @abstractmethod
    def model(self) -> GlobalModel:
        """The global model, on the driver. The next round may change it in place."""

    def tensors(self, weights: Round[Tensor] | None, kind: str = "chosen") -> dict[str, Any]:
        """The model's tensors by name, with the weights that the round gives if there is one.

        Weights that stay with the workers are left out, and are kept there as `Shards` of `kind`.
        """
        model = self.model()
        if weights is not None:
            model = replace(model, weights=self.run([weights])[0][0])
        return model.tensors(self.plan.layout)

    @abstractmethod
    def local_state(self, rank: int) -> LocalState: ...

    @abstractmethod
    def shard_state(self, rank: int) -> UpdateState: ...

    @abstractmethod
    def visit_local_states(self, visit: Callable[[int, Any], Result]) -> list[Result]:
        """Call `visit` with each rank and its local state, where that is."""

    @abstractmethod
    def close(self) -> None:
        """Leave no task, cached partition, broadcast or port behind."""
