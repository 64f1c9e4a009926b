"""The contract between an algorithm and the engines that run it.

Training is a sequence of rounds. A round has a phase on every replica, then phases on every shard,
and then a conclusion, which changes the global model. Collectives connect them. A phase depends
only on its round, the plan and its arguments, so an engine may store and restore those around it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from sparkopt.comm.collectives import Collectives, DriverResults, ShardResults
from sparkopt.data.order import BatchAddress
from sparkopt.model.batches import RowsOf
from sparkopt.model.global_model import GlobalModel
from sparkopt.model.replica import Replica
from sparkopt.model.totals import SideEffects
from sparkopt.params.plan import Plan, Segments
from sparkopt.params.shard import Shard
from sparkopt.params.state import LocalState, Shards, State, UpdateState

Result = TypeVar("Result", covariant=True)


class Worker(NamedTuple):
    """What a phase on the replicas works with. The replica holds the global model's values."""

    rank: int
    replica: Replica
    model: Any  # the algorithm's kind of `GlobalModel`
    local: Any  # what the algorithm's `open_local` made
    rows_of: RowsOf
    gathered: list[Any] | None = None  # the result of its `AllGatherObject`, if that is known


class ReplicaPhase(NamedTuple):
    """Work beside a replica, on the task's device.

    If it `gathers`, it yields one `AllGatherObject`. An engine whose tasks cannot wait for each
    other ends the phase there, and runs it again with the result in the `Worker`.
    """

    run: Callable[[Worker], Collectives]
    batches: Sequence[BatchAddress] = ()  # those that it reads, in that order
    reads_local: bool = False
    changes_local: bool = False
    gathers: bool = False


class ShardPhase(NamedTuple):
    """Work on a shard. It needs neither the model nor the rows.

    If it is a round's last and changes the shard, it may send only the shard's `all_gather`.
    """

    run: Callable[[Any, ShardResults], Collectives]  # gets what the algorithm's `open_shard` made
    reductions: int = 0  # exactly how often it yields an `AllReduce`; rdd builds a stage for each
    changes_shard: bool = True


class Phases(NamedTuple, Generic[Result]):
    """A round's work, in the order in which it runs."""

    on_replicas: ReplicaPhase | None
    on_shards: Sequence[ShardPhase]
    conclude: Callable[[Any, DriverResults], Result]  # wherever the global model, or a part, is


class Round(ABC, Generic[Result]):
    """A step, a block or a query. It is small, since it is pickled for every worker."""

    @property
    @abstractmethod
    def description(self) -> str:
        """A few words for Spark's list of jobs."""

    @abstractmethod
    def phases(self, plan: Plan) -> Phases[Result]: ...

    def read(self, result: Any, plan: Plan) -> Result:
        """Complete a result that left something on a GPU, now that it is on the host."""
        return result


class EmaWeights(Round[Tensor]):
    """Gives the moving average, which the global model holds under every algorithm."""

    description = "read the moving average"

    def phases(self, plan: Plan) -> Phases[Tensor]:
        return Phases(None, (), lambda model, _: model.ema.to(plan.layout.dtype, copy=True))


class StepFigures(NamedTuple):
    """Of one step, over all workers."""

    loss: float  # a sum
    counted: float  # what it is a sum over
    grad_norm: float | Tensor  # before clipping, or NaN; a tensor spares a wait for the device


class Report(NamedTuple):
    """The result of a round of training."""

    steps: Sequence[StepFigures]
    side_effects: Sequence[SideEffects]
    unread: Tensor | None = None  # of its `Totals`, for `Round.read`


class Placement(NamedTuple):
    """The state that an attempt starts from. Each function, if there is one, takes a rank."""

    model: GlobalModel
    local: Callable[[int], LocalState] | None = None
    shard: Callable[[int], UpdateState] | None = None
    stored: Shards | None = None  # what the rest lacks, for a fully sharded model's workers to read


class Footprint(NamedTuple):
    """The bytes of trained weights, and of what training adds to them, that a process must hold."""

    worker: int
    driver: int


Offload = Callable[[State], State]
"""Moves a state's weights into the user's model, so that the driver holds them only once."""


class StateSource(Protocol):
    """The methods of an engine with which an algorithm collects the state."""

    def run(self, rounds: Sequence[Round[Any]]) -> Any: ...

    def model(self) -> Any: ...

    def local_state(self, rank: int) -> Any: ...

    def shard_state(self, rank: int) -> UpdateState: ...

    def visit_local_states(self, visit: Callable[[int, Any], Any]) -> list[Any]: ...


@dataclass(frozen=True)
class Algorithm(ABC):
    """How the state of one attempt is laid out over the workers. They each get a copy."""

    plan: Plan

    @abstractmethod
    def place(self, state: State) -> Placement: ...

    @abstractmethod
    def collect(self, engine: StateSource, offload: Offload) -> State:
        """The inverse of `place`. The result's `local` works until the next round."""

    @abstractmethod
    def evaluation_weights(self) -> Round[Tensor]:
        """A round that gives the flat weights which the optimizer wants evaluated."""

    @abstractmethod
    def footprint(self, state_bytes: int) -> Footprint: ...

    def open_local(self, rank: int, replica: Replica, state: Any) -> Any:
        """The object that a worker keeps beside its replica. Its `state()` gives `state` back."""
        return None

    def open_shard(self, rank: int, segments: Segments, state: UpdateState) -> Shard:
        return Shard(self.plan, rank, segments, state)
