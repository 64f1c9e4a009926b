"""Faults of data, cluster, checkpoint or worker. The first line gives the cause and the cure."""


class SparkOptError(Exception):
    """Base of every fault that sparkopt reports. A bad argument is a `ValueError` instead."""


class DataError(SparkOptError):
    """The rows or the file cannot be used as they are."""


class ClusterError(SparkOptError):
    """The cluster or its settings cannot run this job."""


class WorkerLostError(ClusterError):
    """A worker or an executor died. `Trainer` retries this fault, and no other."""


class WorkerTimeoutError(ClusterError):
    """A worker made no progress for longer than `timeout`."""


class CheckpointError(SparkOptError):
    """A checkpoint cannot be written, or belongs to another run."""


class WorkerError(SparkOptError):
    """The model, loss, transform or a metric raised an exception in a worker."""


class NonFiniteError(SparkOptError):
    """The loss or a gradient became NaN or infinite."""


def missing_module(name: str) -> ClusterError:
    return ClusterError(
        f"The executors cannot import the module {name!r}; install it on every node, or ship it "
        "with --py-files or SparkContext.addPyFile."
    )
