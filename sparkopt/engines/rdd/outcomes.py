"""The two places where the rdd engine concludes a round: on each shard, or on the driver."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor

from sparkopt.engines.rdd.records import Message, Trailer, add_terms
from sparkopt.strategies.exchanges import Share, SumAtDriver
from sparkopt.worker.plan import Plan


class ShardOutcome(NamedTuple):
    """For a shard's own part of the global model, whose weights it has updated in place."""

    share: Share
    trailer: Trailer  # empty but on rank 0, whose part has all that is not a vector

    def gather(self, into: Tensor) -> Any:
        return self.share.note

    def sum_at_driver(self) -> SumAtDriver:
        raise TypeError("a round that ends by changing the shards cannot sum at the driver")

    def collected(self) -> list[Any]:
        return self.trailer.items()


class DriverOutcome:
    """Takes in the messages of a round's last phase one at a time, in the order of the ranks."""

    def __init__(self, messages: Iterable[Message], plan: Plan) -> None:
        self._messages, self._plan = messages, plan
        self.trailer = Trailer()

    def gather(self, into: Tensor) -> Any:
        for _, rank, share in self._besides_trailers():
            share.write(into, self._plan.cut[rank])
            if rank == 0:
                note = share.note
        return note

    def sum_at_driver(self) -> SumAtDriver:
        return reduce(add_terms, (message.content for message in self._besides_trailers()))

    def collected(self) -> list[Any]:
        return self.trailer.items()

    def _besides_trailers(self) -> Iterator[Message]:
        for message in self._messages:
            if message.topic is Trailer:
                self.trailer.add(message.content)
            else:
                yield message
