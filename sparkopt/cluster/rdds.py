"""RDDs whose records are plain bytes, joined and cut inside the JVM.

pyspark's public `zip`, `union` and `partitionBy` re-pickle and buffer records, and each extra trip
through a Python worker costs as much as a small training step. This module does the same work with
one trip per stage. It is the only code that reaches into an RDD's JVM handle.
"""

import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame

from sparkopt.cluster.tasks import run_task

Task = Callable[[int, Iterable[Any]], Iterable[Any]]

_SHUFFLE = "ShuffleDependency"
_PARTITIONER_ID = 0x5350524B  # the same for every delivery, so that `merge` finds them aligned


def pipe(rdd: RDD, task: Task, same_partitioning: bool = True) -> RDD:
    """Run `task` on each partition, for another step of the same stage to consume."""
    return rdd.mapPartitionsWithIndex(partial(run_task, task), same_partitioning)


def apply(rdd: RDD, task: Task, same_partitioning: bool = True) -> RDD:
    """Run `task`, which yields bytes, on each partition. One yield is one JVM record."""
    piped: Any = pipe(rdd, task, same_partitioning)
    piped._bypass_serializer = True
    return _wrap(rdd, piped._jrdd)


def deliver(rdd: RDD, task: Task, partitions: int) -> RDD:
    """Run `task`, which yields (partition, bytes), and shuffle the bytes to that partition."""
    jvm = _jvm(rdd)
    addressed = apply(rdd, partial(_address, task), same_partitioning=False)
    pairs = jvm.PairwiseRDD(_handle(addressed).rdd()).asJavaPairRDD()
    partitioner = jvm.PythonPartitioner(partitions, _PARTITIONER_ID)
    return _wrap(rdd, jvm.PythonRDD.valueOfPair(pairs.partitionBy(partitioner)))


def _address(task: Task, index: int, records: Iterable[Any]) -> Iterator[bytes]:
    for partition, record in task(index, records):
        yield struct.pack("!q", partition)
        yield record


def merge(*rdds: RDD) -> RDD:
    """Join equal partitions of RDDs that all descend from a delivery to as many partitions."""
    return _join(rdds, lambda left, right: left.union(right))


def side_by_side(*rdds: RDD) -> RDD:
    """Join equal partitions of RDDs that hold one record in each; the records keep this order."""
    return _join(rdds, lambda left, right: left.zip(right).rdd().toJavaRDD())


def _join(rdds: tuple[RDD, ...], join: Callable[[Any, Any], Any]) -> RDD:
    if len(rdds) == 1:
        return rdds[0]
    half = len(rdds) // 2  # a balanced tree, since Spark recurses through it
    left, right = _join(rdds[:half], join), _join(rdds[half:], join)
    return _wrap(left, join(_handle(left), _handle(right)))


def select(rdd: RDD, partitions: Iterable[int]) -> RDD:
    """Only these partitions, in ascending order, at no cost for the others."""
    jvm = _jvm(rdd)
    wanted = jvm.PythonUtils.toSeq(list(partitions)).toSet()  # a Scala set is a predicate
    pruned = jvm.org.apache.spark.rdd.PartitionPruningRDD.create(_handle(rdd).rdd(), wanted)
    return _wrap(rdd, pruned.toJavaRDD())


def keep(rdd: RDD, owner: ExitStack) -> RDD:
    """Cache until `owner` closes, spilling to disk. Spark computes a lost block again."""
    owner.callback(rdd.unpersist)
    return rdd.persist(StorageLevel.MEMORY_AND_DISK)


def pin(rdd: RDD, owner: ExitStack) -> RDD:
    """Cache and forget the lineage, which would grow with every step. A lost block is final."""
    keep(rdd, owner).localCheckpoint()
    return rdd


def materialise(rdd: RDD) -> None:
    _handle(rdd).count()


def own_shuffle(rdd: RDD, owner: ExitStack) -> RDD:
    """Remove the files of the last shuffle behind `rdd` when `owner` closes.

    Spark would wait for a garbage collection, and `cleanShuffleDependencies` also removes the
    shuffles further up, the user's included.
    """
    node = _handle(rdd).rdd()
    while (dependency := node.dependencies().head()).getClass().getSimpleName() != _SHUFFLE:
        node = dependency.rdd()
    cleaner = node.context().cleaner()
    if cleaner.isDefined():
        owner.callback(cleaner.get().doCleanupShuffle, dependency.shuffleId(), False)
    return rdd


def arrow_batches(df: DataFrame) -> RDD:
    """The rows of `df` as an RDD of Arrow record batches."""

    def serialise(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            parts = [batch.schema.serialize(), batch.serialize()]
            yield pa.record_batch([pa.array([b"".join(parts)], pa.binary())], names=["stream"])

    streams = df.mapInArrow(serialise, "stream binary").rdd
    return streams.map(lambda row: pa.ipc.open_stream(row[0]).read_next_batch())


def labelled(label: Any, payload: bytes) -> bytes:
    """A record whose label can be read without copying the payload."""
    header = pickle.dumps(label)
    header += bytes(-len(header) % 8)  # keeps Arrow's buffers aligned
    return b"".join([struct.pack("!q", len(header)), header, payload])


def unlabelled(record: bytes) -> tuple[Any, memoryview]:
    end = 8 + struct.unpack_from("!q", record)[0]
    return pickle.loads(record[8:end]), memoryview(record)[end:]


def _wrap(like: RDD, handle: Any) -> RDD:
    return RDD(handle, like.context, NoOpSerializer())


def _handle(rdd: RDD) -> Any:
    return rdd._jrdd


def _jvm(rdd: RDD) -> Any:
    return rdd.context._jvm
