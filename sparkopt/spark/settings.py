"""What the settings of a classic session say about its cluster."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pyspark import SparkConf, SparkContext

_DATABRICKS_SCALING = "spark.databricks.clusterUsageTags.clusterScalingType"


def is_enabled(context: SparkContext, key: str, default: bool = False) -> bool:
    return str(context.getConf().get(key, str(default))).strip().lower() == "true"


def allows_private_api(context: SparkContext) -> bool:
    return is_enabled(context, "spark.sparkopt.privateApi", default=True)


def is_local(context: SparkContext) -> bool:
    return is_local_master(str(context.master))


def is_local_master(master: str) -> bool:
    return master.partition("[")[0] == "local"


def scales(context: SparkContext) -> bool:
    """Whether executors come and go with the load. Databricks has a separate setting."""
    autoscales = str(context.getConf().get(_DATABRICKS_SCALING, "")).lower() == "autoscaling"
    return autoscales or is_enabled(context, "spark.dynamicAllocation.enabled")


def tasks_on(cores: int, conf: SparkConf, cpus: int | None = None) -> int:
    return int(round(cores / (cpus or cpus_a_task(conf)), 6))  # ten tasks of 0.1 fit on a core


def cpus_a_task(conf: SparkConf) -> float:
    return float(conf.get("spark.task.cpus", "1"))


def gpus_a_task(context: SparkContext) -> float:
    return float(context.getConf().get("spark.task.resource.gpu.amount", "0"))


def heap(conf: SparkConf, jvm: Literal["driver", "executor"]) -> int:
    return size(conf, f"spark.{jvm}.memory", 1 << 30)


def size(conf: SparkConf, key: str, default: int, unit: str = "m") -> int:
    """In bytes. `unit` is that of a bare number. Spark has checked the spelling at its start."""
    found = re.fullmatch(r"(\d+)([kmgtp]?)(?:i?(b))?", str(conf.get(key, "")).strip().lower())
    if found is None:
        return default
    return int(found[1]) << 10 * "bkmgtp".index(found[2] or found[3] or unit)
