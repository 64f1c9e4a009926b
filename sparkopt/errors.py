"""Faults of data, cluster, checkpoint or worker. The first line gives the cause and the cure."""


class SparkOptError(Exception):
    """The base of every fault that sparkopt reports. A bad argument is a `ValueError` instead.

    Example:
        >>> from sparkopt import predict
        >>> try:
        ...     predict(nn.Identity(), spark.range(3), features="id", output="id")
        ... except SparkOptError as error:
        ...     print(error)
        The DataFrame already has a column 'id'; pass another `output`.
    """


class DataError(SparkOptError):
    """The rows or the file cannot be used as they are.

    Example:
        >>> from sparkopt import predict
        >>> predict(nn.Identity(), spark.range(3).toDF("height"), features="heigth")
        Traceback (most recent call last):
        sparkopt.errors.DataError: ...'heigth'...'height'...
    """


class ClusterError(SparkOptError):
    """The cluster or its settings cannot run this job.

    Example:
        The barrier engine needs a task slot for every worker at once.

        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> Trainer(model, F.mse_loss, sgd, engine="barrier", num_workers=100).fit(df)
        Traceback (most recent call last):
        sparkopt.errors.ClusterError: ...100...slots...
    """


class WorkerLostError(ClusterError):
    """Workers or executors died more often than `max_retries` allows.

    Example:
        This loss ends its process, as a lack of memory would.

        >>> import os
        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> Trainer(model, lambda *_: os._exit(1), sgd, num_workers=1, max_retries=0).fit(df)
        Traceback (most recent call last):
        sparkopt.errors.WorkerLostError: Workers were lost...
    """


class WorkerTimeoutError(ClusterError):
    """The input made no progress for `timeout` seconds, or workers hung too often to go on.

    Example:
        >>> import time
        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> Trainer(model, lambda *_: time.sleep(60), sgd, num_workers=1, timeout=1,
        ...         max_retries=0).fit(df)
        Traceback (most recent call last):
        sparkopt.errors.WorkerTimeoutError: ... made no progress for 1 s...
    """


class CheckpointError(SparkOptError):
    """A checkpoint or a saved stage cannot be written or read, or belongs to another run.

    Example:
        >>> from pathlib import Path
        >>> from sparkopt import Trainer
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> model = nn.Linear(1, 1)
        >>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> Path("a file").touch()
        >>> Trainer(model, F.mse_loss, sgd, num_workers=1, checkpoint_dir="a file").fit(df)
        Traceback (most recent call last):
        sparkopt.errors.CheckpointError: Cannot ... check `checkpoint_dir`...
    """


class WorkerError(SparkOptError):
    """The model, loss, transform or a metric raised an exception in a worker.

    Example:
        The model takes five features, and the rows have one.

        >>> from sparkopt import predict
        >>> df = spark.range(8).selectExpr("array(id / 8) AS features", "id / 4 AS label")
        >>> predict(nn.Linear(5, 1), df)
        Traceback (most recent call last):
        sparkopt.errors.WorkerError: ...shapes cannot be multiplied (1x1 and 5x1)...
    """


class NonFiniteError(SparkOptError):
    """The loss, a gradient or the weights became NaN or infinite.

    Example:
        >>> from sparkopt.optim import BMUF
        >>> weight = torch.ones(1)
        >>> weight.grad = torch.tensor([1e30])
        >>> BMUF(torch.optim.SGD([weight], lr=1e30), sync_iter=1).step()
        Traceback (most recent call last):
        sparkopt.errors.NonFiniteError: A worker's weights became NaN or infinite by step 1...
    """


class NeedsBarrier(ClusterError):
    """A pass needs the other workers' rows. A fit with no engine named goes on with `barrier`."""

    @classmethod
    def of(cls, what: str) -> "NeedsBarrier":
        return cls(
            f'{what} needs the workers to talk within a step; use engine="barrier" on classic '
            "Spark, or num_workers=1, or BMUF, under which each worker keeps to its own rows."
        )

    @property
    def reason(self) -> str:
        return str(self).partition(";")[0]


def missing_module(name: str) -> ClusterError:
    return ClusterError(
        f"The executors cannot import the module {name!r}; install it on every node, or ship it "
        "with --py-files, SparkContext.addPyFile or, over Spark Connect, spark.addArtifact."
    )


def not_loaded(cause: str) -> WorkerError:
    return WorkerError(
        f"{cause}\nThe executors could not load the model; give them the same packages as the "
        "driver."
    )


def died_building(host: str, cause: Exception) -> WorkerLostError:
    return WorkerLostError(
        f"A worker on {host} died while it built the model; give its executor memory for all the "
        f"weights, once for each of its workers.\n{cause}"
    )


def caching_refused(refusal: Exception) -> ClusterError:
    return ClusterError(
        "This session does not allow caching or local checkpoints; give a `work_dir`, which is a "
        f"volume or any other folder that Spark can write.\n{str(refusal).strip()[:300]}"
    )


def not_shared() -> ClusterError:
    return ClusterError(
        "Files that the executors wrote to `work_dir` are missing; name storage that all machines "
        "share, such as a volume, and leave the run's folder in it alone."
    )
