"""The messages that the rdd engine's tasks read and write, and the exchanges made of them.

A message is cut into frames, and each frame is one record. A shuffle keeps a sender's
records together and in order, but delivers the senders in any order.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

from sparkopt.comm import wire
from sparkopt.comm.collectives import (
    Collective,
    Keyed,
    ReduceByKey,
    ReduceScatter,
    Scattered,
    add_by_key,
)
from sparkopt.comm.compression import add_term, sendable
from sparkopt.engines.sums import Sums
from sparkopt.engines.timings import Timings
from sparkopt.params.plan import Plan
from sparkopt.spark import rdds

# From 512 KiB on, an array in a heap of 1 GB takes whole regions, which the JVM cannot compact.
SMALL_FRAME_BYTES = 256 << 10
FAN_IN = 4  # of the tree that sums for the driver

Records = Iterable[bytes]
Output = Iterator[tuple[int, "Message"]]
"""Messages with their keys."""


class Label(IntEnum):
    """The kinds of a task's output, which the JVM can pick out of a cached partition."""

    SENT = 1  # to a later phase, or to the driver
    RESULT = 2  # of a round that the shards conclude
    STATE = 3  # a worker's own, or a shard's
    SHARED = 4  # what replicas read of a shard's part of the global model
    REST = 5  # the same part without its weights, but with its moving average


class Message(NamedTuple):
    topic: Any  # a label, the type of the content, or the topic of a `ReduceByKey`
    sender: int
    content: Any

    def to(self, receiver: int) -> Output:
        yield rdds.key(Label.SENT, receiver), self

    def kept(self) -> Output:
        """Under the label that is its topic."""
        yield rdds.key(self.topic), self


def framed(task: Callable[..., Output], size: int, *arguments: Any) -> Iterator[tuple[int, bytes]]:
    """The records of a task's messages, with their keys."""
    for key, message in task(*arguments):
        yield from ((key, frame) for frame in wire.frames(message, size))


def to_driver(rank: int, sums: Sums) -> Output:
    """For the next node of the tree that sums for the driver."""
    return Message(Sums, rank, sums).to(rank // FAN_IN)


def to_shards(plan: Plan, rank: int, sent: Sequence[Collective], timings: Timings) -> Output:
    """What a phase sent, as a message for each shard that is to get a part of it."""
    for_driver: list[Collective] = []
    for collective in sent:
        match collective:
            case ReduceScatter(vector):
                tail = vector[plan.layout.dense_size :]
                for owner in range(plan.workers):
                    slices = [sendable(plan.codec, vector[s]) for s in plan.dense_slices(owner)]
                    yield from Message(ReduceScatter, rank, [*slices, tail]).to(owner)
            case ReduceByKey(topic, terms, route):
                by_receiver: defaultdict[int, Keyed] = defaultdict(dict)
                for key, term in terms.items():
                    for receiver in route(key):
                        by_receiver[receiver][key] = term
                for receiver, routed in by_receiver.items():
                    yield from Message(topic, rank, routed).to(receiver)
            case _:
                for_driver.append(collective)
    if for_driver or rank == 0:  # shard 0 concludes with it, or passes it on to the driver
        yield from Message(Sums, rank, Sums.of(plan, rank, for_driver, timings)).to(0)


class ShuffleResults:
    """The `ShardResults` in a task's records. Reading a topic frees its memory."""

    def __init__(self, records: Records, timings: Timings, workers: int = 0) -> None:
        self._timings = timings
        self._messages: defaultdict[Any, list[Message]] = defaultdict(list)
        self.reduced: list[bytes] = []  # what `reduceByKey` delivered
        rest = iter(records)
        for record in rest:
            if wire.is_first_frame(record):
                self._add(next(wire.messages(chain([record], rest))))
                if len(self._messages[ReduceScatter]) == workers > 0:
                    self._sum_gradients()
            else:
                self.reduced.append(record)

    def take(self, topic: Any) -> list[Any]:
        """In the order of the senders, so that sums are repeatable."""
        arrivals = sorted(self._messages.pop(topic, []), key=operator.attrgetter("sender"))
        return [message.content for message in arrivals]

    def for_driver(self) -> Sums:
        return reduce(Sums.add, self.take(Sums), Sums())

    def reduce_scatter(self) -> Scattered:
        return vars(self).pop("_scattered")

    def reduce_by_key(self, topic: str) -> Keyed:
        with self._timings.of("exchange"):
            return reduce(add_by_key, self.take(topic), {})

    def _add(self, message: Message) -> None:
        self._messages[message.topic].append(message)

    def _sum_gradients(self) -> None:
        by_slice: Iterable[Any] = zip(*self.take(ReduceScatter), strict=True)
        *slices, tail = (reduce(add_term, rest, add_term(None, first)) for first, *rest in by_slice)
        self._scattered = Scattered(slices, tail)
