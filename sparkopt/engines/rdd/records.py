"""The records that the rdd engine's tasks read and write, and the exchanges made of them.

A record is labelled with its topic and its sender, since a shuffle delivers them in any order.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from torch import Tensor

from sparkopt.cluster import rdds
from sparkopt.optim import wire
from sparkopt.strategies.exchanges import Collect, Exchange, SumAtOwners, SumByKey, add_by_key
from sparkopt.worker.plan import Plan, Segments
from sparkopt.worker.state import Keyed
from sparkopt.worker.timings import Timings

_KEPT, _SLICES, _TRAILERS = "kept", "slices", "trailers"


@dataclass
class Trailer:
    """What follows a round's tensors to the driver, by way of rank 0."""

    timings: Timings = field(default_factory=Timings)  # of rank 0 alone
    collected: list[tuple[int, Any]] = field(default_factory=list)  # each with its sender

    def add(self, other: "Trailer") -> "Trailer":
        self.timings.add(other.timings)
        self.collected += other.collected
        return self


@dataclass
class Output:
    """What a phase leaves on one worker: the state to keep, and what it sent."""

    state: Any = None
    segments: Segments | None = None  # of a shard
    sent: list[Exchange] = field(default_factory=list)
    timings: Timings = field(default_factory=Timings)
    earlier: Trailer = field(default_factory=Trailer)  # what rank 0 got from the earlier phases

    def trailer(self, rank: int) -> Trailer:
        """This phase's own."""
        items = [(rank, sent.item) for sent in self.sent if isinstance(sent, Collect)]
        return Trailer(Timings() if rank else self.timings, items)

    def to_record(self) -> bytes:
        return _record(_KEPT, 0, self)

    @staticmethod
    def from_record(record: bytes) -> "Output":
        return wire.loads(rdds.unlabelled(record)[1])


def addressed(plan: Plan, rank: int, output: Output) -> Iterator[tuple[int, bytes]]:
    """What a phase sent to other workers, as records with the rank that each is for."""
    for exchange in output.sent:
        match exchange:
            case SumAtOwners(vector):
                tail = vector[plan.layout.dense_size :]
                for owner, shard in enumerate(plan.cut):
                    yield owner, _record(_SLICES, rank, (vector[shard], tail))
            case SumByKey(topic, terms, route):
                by_receiver: defaultdict[int, Keyed] = defaultdict(dict)
                for key, term in terms.items():
                    for receiver in route(key):
                        by_receiver[receiver][key] = term
                for receiver, own in by_receiver.items():
                    yield receiver, _record(topic, rank, own)
    if (trailer := output.trailer(rank)).collected or rank == 0:
        yield 0, _record(_TRAILERS, rank, trailer)


class ShuffleInbox:
    """A shard's kept state, and all that the earlier phases of the round have sent to it."""

    def __init__(self, records: Iterable[bytes], timings: Timings) -> None:
        self._timings = timings
        self._payloads: defaultdict[str, list[tuple[int, memoryview]]] = defaultdict(list)
        for (topic, sender), payload in map(rdds.unlabelled, records):
            self._payloads[topic].append((sender, payload))

    def kept(self) -> Output:
        (output,) = self._received(_KEPT)
        return output

    def trailers(self) -> Trailer:
        return reduce(Trailer.add, self._received(_TRAILERS), Trailer())

    def sum_at_owner(self) -> tuple[Tensor, Tensor]:
        with self._timings.of("exchange"):
            slices, tails = zip(*self._received(_SLICES), strict=True)
            return reduce(operator.iadd, slices), reduce(operator.iadd, tails)

    def sum_by_key(self, topic: str) -> Keyed:
        with self._timings.of("exchange"):
            return reduce(add_by_key, self._received(topic), {})

    def _received(self, topic: str) -> Iterator[Any]:
        """In the order of the senders, so that sums are repeatable."""
        arrivals = sorted(self._payloads[topic], key=operator.itemgetter(0))
        return (wire.loads(payload) for _, payload in arrivals)


def _record(topic: str, sender: int, content: Any) -> bytes:
    return rdds.labelled((topic, sender), wire.dumps(content))
