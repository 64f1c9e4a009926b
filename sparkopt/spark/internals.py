"""Every private name of pyspark, and every way into the JVM. Check these when Spark is upgraded.

Nothing here imports pyspark or py4j until it is called: a Spark Connect client may have neither
py4j nor pyspark's core, and `storage` works without pyspark.

The underscore methods that pyspark.ml asks of its subclasses (`_fit`, `_set`, ...) are not here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark import RDD, Broadcast, SparkContext, StorageLevel
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType


# Starting and stopping a session


def has_active_context() -> bool:
    return _context_class()._active_spark_context is not None


def launch_jvm() -> None:
    """Start the JVM, or connect to spark-submit's, without making a context."""
    _context_class()._ensure_initialized()


def java_property(name: str) -> str:
    return _context_class()._jvm.System.getProperty(name)


def silence_jvm() -> None:
    """Turn its log off before there is a context, which spark.log.level cannot do."""
    apache = _context_class()._jvm.org.apache
    # Otherwise Spark loads its default profile later, over this level.
    _scala_object(apache.spark.util, "Utils").initializeLogIfNecessary(False, True)
    log4j = apache.logging.log4j
    log4j.core.config.Configurator.setRootLevel(log4j.Level.OFF)


def stop_retrying(connect_session: Any) -> None:
    """Otherwise pyspark tries a lost server for ten minutes."""
    with suppress(AttributeError):  # before Spark 4.0
        connect_session.client.set_retry_policies([])


def _context_class() -> Any:
    from pyspark import SparkContext

    return SparkContext


# Python objects of pyspark


def uncache_broadcast(broadcast: Broadcast) -> None:
    """Drop this process's copy of the value, if pyspark has a file to read it from again."""
    if "_path" in vars(broadcast):
        vars(broadcast).pop("_value", None)


def with_uid(stage: Any, uid: str) -> Any:
    """Give a Spark ML stage and its Params this uid, as pyspark's own reader does."""
    return stage._resetUid(uid)


def spark_and_arrow_types(kind: pa.DataType) -> tuple[DataType, pa.DataType]:
    """Spark's type for an Arrow type, and the Arrow type in which Spark expects its values."""
    from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type

    spark_type = from_arrow_type(kind)
    return spark_type, to_arrow_type(spark_type)


class JavaError(NamedTuple):
    class_name: str  # without its package
    message: str | None
    text: str  # as Java prints it


def java_causes(error: Exception) -> Iterator[JavaError]:
    """The Java exception behind an error of py4j or pyspark, if any, and then its causes."""
    java = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
    while java is not None:
        yield JavaError(java.getClass().getSimpleName(), java.getMessage(), java.toString())
        java = java.getCause()


# Executors and jobs. `status` has an estimate for each of these that fails.


def max_concurrent_tasks(context: SparkContext, profile: Any = None) -> int:
    scala = context._jsc.sc()
    default = scala.resourceProfileManager().defaultResourceProfile()
    return scala.maxNumConcurrentTasks(profile._java_resource_profile if profile else default)


def driver_heap(context: SparkContext) -> int:
    return context._jvm.Runtime.getRuntime().maxMemory()  # type: ignore[union-attr]


def executor_count(context: SparkContext) -> int:
    return context._jsc.sc().getExecutorIds().size()


def slot_changes(context: SparkContext) -> list[tuple[int, int]]:
    """The time at which each executor came or went, and the task slots gained or lost by it."""
    changes = []
    for executor in _as_list(context._jsc.sc().statusStore().executorList(False)):
        changes.append((executor.addTime().getTime(), executor.maxTasks()))
        if executor.removeTime().isDefined():
            changes.append((executor.removeTime().get().getTime(), -executor.maxTasks()))
    return changes


def job_ids_for_tag(context: SparkContext, tag: str) -> set[int]:
    return set(context._jsc.sc().statusTracker().getJobIdsForTag(tag))


def stage_counters(context: SparkContext, stage: int) -> int:
    """The sum of a stage's counters of input and of shuffled records."""
    data = context._jsc.sc().statusStore().lastStageAttempt(stage)
    shuffled = data.shuffleReadRecords() + data.shuffleWriteRecords()
    return data.inputBytes() + data.inputRecords() + shuffled


def running_tasks(context: SparkContext, stage: int, attempt: int) -> list[tuple[int, str]]:
    """The index and the host of each."""
    tasks = _as_list(context._jsc.sc().statusStore().taskList(stage, attempt, 1000))
    return [(task.index(), task.host()) for task in tasks if task.status() == "RUNNING"]


# Files


def parse_json(reader: Any, texts: DataFrame) -> DataFrame:
    """Parse a column of text in the JVM. The public way would send each row through Python."""
    encoder = _context_class()._jvm.org.apache.spark.sql.Encoders.STRING()
    return reader._df(reader._jreader.json(getattr(texts._jdf, "as")(encoder)))


class HadoopPath:
    """A `path` in one of the driver's Hadoop file systems, `fs`. Failures are py4j's or pyspark's.

    Both are Java objects, whose public methods callers use directly.
    """

    def __init__(self, spark: Any, uri: str) -> None:
        self._java, self._apache = spark._jvm.java, spark._jvm.org.apache
        self._hadoop = self._apache.hadoop
        # Unlike the context's configuration, this one has what `spark.conf.set` has added.
        self._conf = spark._jsparkSession.sessionState().newHadoopConf()
        self.path = self._hadoop.fs.Path(uri)
        self.fs = self.path.getFileSystem(self._conf)

    def at(self, uri: str) -> HadoopPath:
        """Another path in the same file system."""
        other = copy.copy(self)
        other.path = self._hadoop.fs.Path(uri)
        return other

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def read(self, size: int, start: int = 0) -> bytes:
        """At most `size` bytes, decompressed. Only a plain file can take a `start`."""
        io, codec, stream = self._apache.commons.io, self.codec(), self.fs.open(self.path)
        try:
            if start:
                stream.seek(start)
            if codec is not None:
                stream = codec.createInputStream(stream)
            return bytes(io.IOUtils.toByteArray(io.input.BoundedInputStream(stream, size)))
        finally:
            stream.close()

    def parquet_schema(self) -> str:
        footer = self._apache.parquet.hadoop.ParquetFileReader.readFooter(self._conf, self.path)
        return footer.getFileMetaData().getSchema().toString()

    def download(self, local: Path) -> None:
        with closing(self._java.io.FileOutputStream(str(local))) as target:
            self._hadoop.io.IOUtils.copyBytes(self.fs.open(self.path), target, self._conf, True)

    def upload(self, local: Path) -> None:
        with closing(self._java.io.FileInputStream(str(local))) as source:
            target = self.fs.create(self.path, True)
            self._hadoop.io.IOUtils.copyBytes(source, target, self._conf, True)

    def move(self, target: HadoopPath) -> None:
        fs, old, new = self.fs, self.path, target.path
        fs.mkdirs(new.getParent())
        # Hadoop cannot rename over a file, and deleting it could undo another process's move.
        if fs.exists(new) or not fs.rename(old, new):
            self._hadoop.fs.FileUtil.copy(fs, old, fs, new, True, True, self._conf)

    def codec(self) -> Any:
        """What decompresses it, or None if it is plain."""
        return self._hadoop.io.compress.CompressionCodecFactory(self._conf).getCodec(self.path)


# RDDs. `jvm_rdds` tries all of this once in each session, and does without it if anything fails.


class ScalaRdds:
    """Operations on Scala RDDs of byte arrays, or of `pairs` of a long and a byte array.

    Each call into the JVM takes time, so classes and functions are looked up once.
    """

    def __init__(self, context: Any) -> None:
        self._context, self._sc, jvm = context, context._jsc.sc(), context._jvm
        self._spark, self._scala = jvm.org.apache.spark, jvm.scala
        self._PairwiseRDD, self._to_seq = jvm.PairwiseRDD, jvm.PythonUtils.toSeq
        rdd, self._Some = self._spark.rdd, self._scala.Some
        self._MapPartitionsRDD, self._ShuffledRDD = rdd.MapPartitionsRDD, rdd.ShuffledRDD
        self._UnionRDD, self._AlignedUnionRDD = rdd.UnionRDD, rdd.PartitionerAwareUnionRDD
        self._prune = rdd.PartitionPruningRDD.create
        tags = _scala_object(self._scala.reflect, "ClassTag")
        self._long, self._any = tags.Long(), tags.AnyRef()
        self._bytes = tags.apply(self._class("[B"))
        # The same for all our RDDs, so that Spark finds them aligned.
        self._partitioner = lru_cache(lambda partitions: jvm.PythonPartitioner(partitions, 0))
        self._filter = lru_cache(self._make_filter)
        self._partitioner_field = self._field("org.apache.spark.rdd.RDD", "partitioner")
        self._function_field = self._field("org.apache.spark.rdd.MapPartitionsRDD", "f")
        (constructor,) = self._class("org.apache.spark.rdd.MapPartitionsRDD").getConstructors()
        # `preservesPartitioning` is on. The other flags, whose number differs by version, are off.
        self._flags = True, *[False] * (constructor.getParameterCount() - 5)
        self._no_pairs = self._sc.emptyRDD(self._any)
        pairs = self._spark.api.java.JavaPairRDD(self._no_pairs, self._long, self._bytes)
        self._drop_keys = self._function_field.get(jvm.PythonRDD.valueOfPair(pairs).rdd())
        cleaner = self._sc.cleaner()
        self._cleaner = cleaner.get() if cleaner.isDefined() else None
        # Java's serializer, told to forget each record at once. By default it keeps a hundred.
        conf = self._spark.SparkConf(False).set("spark.serializer.objectStreamReset", "2")
        self._serializer = self._spark.serializer.JavaSerializer(conf)

    def from_column(self, df: DataFrame) -> Any:
        return getattr(df._jdf, "as")(self._spark.sql.Encoders.BINARY()).rdd()

    def from_python(self, rdd: Any) -> Any:
        """`rdd` must be new, since it is told not to pickle the bytes that it yields."""
        rdd._bypass_serializer = True
        return rdd._jrdd.rdd()

    def to_python(self, rdd: Any) -> RDD:
        from pyspark import RDD
        from pyspark.serializers import NoOpSerializer

        return RDD(rdd.toJavaRDD(), self._context, NoOpSerializer())

    def pairs(self, rdd: Any) -> Any:
        """Of an RDD in which keys of eight bytes and their values alternate."""
        return self._PairwiseRDD(rdd)

    def pairs_before_shuffle(self, reduced: Any) -> Any:
        """What the map side of pyspark's `reduceByKey` would send."""
        return reduced.prev._jrdd.rdd().prev().prev()

    def numbered(self, rdd: Any, keys: range) -> Any:
        """Pairs of the `keys` and the records of an RDD of one partition, which has as many."""
        return self._sc.range(keys.start, keys.stop, 1, 1).zip(rdd, self._bytes)

    def values(self, pairs: Any) -> Any:
        return self._MapPartitionsRDD(pairs, self._drop_keys, *self._flags, self._bytes, self._any)

    def filter_by_range(self, pairs: Any, first: int, last: int) -> Any:
        keep = self._filter(first, last)
        return self._MapPartitionsRDD(pairs, keep, *self._flags, self._any, self._any)

    def shuffle(self, pairs: Any, partitions: int, owner: ExitStack) -> Any:
        """Its files go when `owner` closes; Spark would keep them until a garbage collection."""
        tags = self._long, self._bytes, self._bytes
        shuffled = self._ShuffledRDD(pairs, self._partitioner(partitions), *tags)
        shuffled.setSerializer(self._serializer)
        if self._cleaner is not None:
            number = shuffled.dependencies().head().shuffleId()
            owner.callback(self._cleaner.doCleanupShuffle, number, False)
        return shuffled

    def submit_map_stage(self, shuffled: Any) -> Callable[[], object]:
        """Start writing a shuffle, and give a function that waits for it."""
        return self._sc.submitMapStage(shuffled.dependencies().head()).get

    def aligned_union(self, parents: list[Any]) -> Any:
        """Partition i holds partition i of every parent."""
        return self._AlignedUnionRDD(self._sc, self._to_seq(parents), self._bytes)

    def union(self, parents: list[Any]) -> Any:
        """Partition i is parent i, which has one partition."""
        union = self._UnionRDD(self._sc, self._to_seq(parents), self._bytes)
        return self._with_partitioner(union, len(parents))

    def prune(self, rdd: Any, partitions: range) -> Any:
        wanted = self._to_seq(list(partitions)).toSet()  # a Scala set is a predicate
        return self._with_partitioner(self._prune(rdd, wanted), len(partitions))

    def persist(self, pairs: Any, level: StorageLevel, owner: ExitStack) -> None:
        # Byte arrays, unlike pairs, are stored without Java's serializer and its tables.
        parent = pairs.firstParent(self._bytes)
        parent.persist(self._context._getJavaStorageLevel(level))
        # The RDD's `unpersist` would log a warning for each one whose lineage was cut.
        owner.callback(self._sc.unpersistRDD, parent.id(), False)

    def local_checkpoint(self, pairs: Any) -> Any:
        """Gives the RDD that it marked, from which `pairs` were read."""
        return pairs.firstParent(self._bytes).localCheckpoint()

    def _with_partitioner(self, rdd: Any, partitions: int) -> Any:
        """Declare that partition i of a new RDD is for worker i. Spark has no call that says so."""
        self._partitioner_field.set(rdd, self._Some(self._partitioner(partitions)))
        return rdd

    def _make_filter(self, first: int, last: int) -> Any:
        longs = _scala_object(self._scala.math, "Ordering$Long")
        tags = self._long, self._bytes, self._any
        ordered = self._spark.rdd.OrderedRDDFunctions(self._no_pairs, longs, *tags)
        return self._function_field.get(ordered.filterByRange(first, last))

    def _class(self, name: str) -> Any:
        return self._spark.util.Utils.classForName(name, True, False)

    def _field(self, class_name: str, name: str) -> Any:
        field = self._class(class_name).getDeclaredField(name)
        field.setAccessible(True)
        return field


def _scala_object(package: Any, name: str) -> Any:
    return getattr(getattr(package, f"{name}$"), "MODULE$")


def _as_list(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]
