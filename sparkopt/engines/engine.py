"""The verbs that the training loop asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pyspark import Broadcast
from torch import Tensor

from sparkopt.cluster.jobs import Jobs
from sparkopt.data.dataset import Dataset
from sparkopt.data.order import Slot
from sparkopt.worker.block import Block
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.state import State
from sparkopt.worker.summary import Tally


@dataclass(frozen=True)
class Setting:
    """What every attempt of one fit shares."""

    jobs: Jobs
    program: Broadcast  # the pickled `Program`
    training: Dataset
    validation: Dataset | None
    timeout: float

    def validation_cut(self, workers: int) -> tuple[int, int]:
        """The validation chunks, and the rows of a batch: as many as a worker trains on."""
        assert self.validation is not None
        return self.validation.order.chunks, -(-self.training.order.batch_size // workers)


class Engine(ABC):
    """One attempt at training. After a fault an engine can only be closed."""

    def __init__(self, setting: Setting, plan: Plan) -> None:
        self.setting, self.plan = setting, plan

    @abstractmethod
    def start(self, state: State) -> None: ...

    @abstractmethod
    def train(self, steps: Sequence[Step], slots: Sequence[Slot]) -> Tally:
        """Take synchronous steps."""

    @abstractmethod
    def train_block(self, block: Block, slots: Sequence[Slot]) -> Tally:
        """Take local steps, and close the block."""

    @abstractmethod
    def evaluate(self, averaged: bool) -> dict[str, np.ndarray]:
        """A [sum, count] over the validation rows, for the loss and each metric."""

    @abstractmethod
    def tensors(self, averaged: bool) -> dict[str, Tensor]:
        """The parameters, or the optimizer's running average of them, and the buffers."""

    @abstractmethod
    def state(self) -> State:
        """All that is needed to go on. Its `local` works until the next verb."""

    @abstractmethod
    def close(self) -> None:
        """Leave no task, block, broadcast or port behind."""
