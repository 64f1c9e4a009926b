"""From a trainer's arguments and some DataFrames to a cluster that is ready for an engine."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from pyspark.sql import DataFrame

from sparkopt.data.selection import Selection
from sparkopt.errors import ClusterError
from sparkopt.model.program import Program
from sparkopt.spark.sessions import is_connect, session_of
from sparkopt.training.options import TrainerOptions
from sparkopt.training.startup.base import Startup
from sparkopt.training.startup.dataframe import DataFrameStartup
from sparkopt.training.startup.local import LocalStartup

logger = logging.getLogger("sparkopt")


def startup_for(
    options: TrainerOptions,
    program: Program,
    selection: Selection,
    frames: Mapping[str, DataFrame],
) -> Startup:
    """The keys of `frames` are "training", "validation" or both."""
    spark, *_ = map(session_of, frames.values())
    engine = options.engine or ("rdd" if options.work_dir is None else "dataframe")
    if engine == "local":
        return LocalStartup(spark, options, program, selection, frames)
    if is_connect(spark):
        engine = engine_over_connect(options.engine, options.shard_model)
        if options.engine == "auto":
            logger.info('Using engine="dataframe", since the session is Spark Connect.')
            options = replace(options, shard_optimizer=None, backend=None)
    if engine == "dataframe":
        return DataFrameStartup(spark, replace(options, engine=engine), program, selection, frames)
    from sparkopt.training.startup.classic import ClassicStartup  # which needs pyspark's core

    return ClassicStartup(spark, replace(options, work_dir=None), program, selection, frames)


def engine_over_connect(asked: str | None, shards_model: bool) -> str:
    if shards_model:
        raise ClusterError(
            'shard_model=True needs engine="barrier", which a Spark Connect session lacks; use '
            "classic Spark (on Databricks, dedicated access mode)."
        )
    if asked in ("rdd", "barrier"):
        raise ClusterError(
            f'engine="{asked}" needs RDDs, which a Spark Connect session lacks; name no engine, or '
            '"dataframe", or use classic Spark (on Databricks, dedicated access mode).'
        )
    return "dataframe"
