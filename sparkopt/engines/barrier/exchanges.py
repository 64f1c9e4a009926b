"""Each kind of exchange as collectives. One is carried out when its result is asked for."""

from typing import Any, TypeVar

from torch import Tensor

from sparkopt.engines.barrier.group import Group
from sparkopt.optim.layerwise import Statistics
from sparkopt.strategies.exchanges import (
    Collect,
    Exchange,
    Share,
    SumAtDriver,
    SumAtOwners,
    SumByKey,
)
from sparkopt.worker.plan import Plan
from sparkopt.worker.state import Keyed
from sparkopt.worker.timings import Timings

Kind = TypeVar("Kind")


class GroupExchanges:
    """The `Inbox` and the `Outcome` of one round. Sums are left in the tensors that were sent."""

    def __init__(self, group: Group, plan: Plan, timings: Timings) -> None:
        self._group, self._plan, self._timings = group, plan, timings
        self.sent: list[Exchange] = []

    def totals(self, statistics: Statistics) -> Statistics:
        if not self._plan.sharded:
            return statistics
        with self._timings.of("exchange"):
            return self._group.totals(statistics)

    def sum_at_owner(self) -> tuple[Tensor, Tensor]:
        (vector,), plan = self._latest(SumAtOwners), self._plan
        with self._timings.of("exchange"):
            if plan.sharded:
                self._group.reduce_scatter(vector, plan.cut)
            else:
                self._group.all_reduce(vector)
        return vector[plan.cut[self._group.rank]], vector[plan.layout.size :]

    def sum_by_key(self, topic: str) -> Keyed:
        (sent,) = (e for e in self.sent if isinstance(e, SumByKey) and e.topic == topic)
        with self._timings.of("exchange"):
            return self._group.keyed_sums(sent.terms, sent.route)

    def gather(self, into: Tensor) -> Any:
        (values, note), plan = self._latest(Share), self._plan
        own = into[plan.cut[self._group.rank]] if plan.sharded else into
        if own.data_ptr() != values.data_ptr():
            own.copy_(values)
        if plan.sharded:
            with self._timings.of("exchange"):
                self._group.all_gather(into, plan.cut)
        return note

    def sum_at_driver(self) -> SumAtDriver:
        """Every worker holds the global model, so every worker gets the sum."""
        vector, terms = self._latest(SumAtDriver)
        with self._timings.of("exchange"):
            self._group.all_reduce(vector)
            return SumAtDriver(vector, None if terms is None else self._group.shared_sums(terms))

    def collected(self) -> list[Any]:
        own = [exchange.item for exchange in self.sent if isinstance(exchange, Collect)]
        with self._timings.of("exchange"):
            return [item for items in self._group.all_gather_objects(own) for item in items]

    def _latest(self, kind: type[Kind]) -> Kind:
        return next(exchange for exchange in reversed(self.sent) if isinstance(exchange, kind))
