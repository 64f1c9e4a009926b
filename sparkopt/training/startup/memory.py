"""Whether the Python processes of a fit have room, asked before it starts.

Only what cannot fit is refused, so the needs here are lower bounds, without activations.
"""

import logging
import os
from typing import NamedTuple

from pyspark import SparkConf

from sparkopt.errors import ClusterError
from sparkopt.spark import settings
from sparkopt.spark.settings import is_local_master, size, tasks_on

logger = logging.getLogger("sparkopt")

_PYSPARK, _OVERHEAD = "spark.executor.pyspark.memory", "spark.executor.memoryOverhead"
_LEAST_OVERHEAD = 384 << 20
_INTERPRETER = 512 << 20  # Python with torch, for the advice


class Needs(NamedTuple):
    """The bytes that one worker needs, and the driver."""

    worker: int
    driver: int


def check(conf: SparkConf, needs: Needs, workers: int, cpus: int | None = None) -> None:
    """Refuse a fit that cannot have the memory that it needs. `workers` run at once."""
    master = str(conf.get("spark.master"))
    is_local = is_local_master(master)
    on_driver = needs.driver + is_local * workers * needs.worker
    if os.name == "posix" and on_driver > (machine := machine_bytes()):
        raise ClusterError(
            f"This model needs at least {_mib(on_driver)} MiB on the driver's machine, which has "
            f"{_mib(machine)}; use a larger one{', or lower num_workers' * is_local}."
        )
    cores = int(conf.get("spark.executor.cores", "1"))
    per_executor = min(max(tasks_on(cores, conf, cpus), 1), workers)
    advice = needs.worker * 5 // 4 + _INTERPRETER
    need = f"A worker needs at least {_mib(needs.worker)} MiB for this model"
    python = size(conf, _PYSPARK, 0)
    if 0 < python // cores < needs.worker:
        raise ClusterError(
            f"{need}, and {_PYSPARK} gives it {_mib(python // cores)}; raise that to "
            f"{_mib(cores * advice)}m or more."
        )
    if not master.startswith(("yarn", "k8s")):
        return
    heap = settings.heap(conf, "executor")
    factor = conf.get("spark.kubernetes.memoryOverheadFactor", "0.1")
    factor = conf.get("spark.executor.memoryOverheadFactor", str(factor))
    overhead = python + size(conf, _OVERHEAD, max(int(heap * float(factor)), _LEAST_OVERHEAD))
    cure = f"raise {_OVERHEAD} to {_mib(per_executor * advice)}m or more"
    if needs.worker > (container := heap + overhead + size(conf, "spark.memory.offHeap.size", 0)):
        raise ClusterError(f"{need}, and an executor's container has {_mib(container)}; {cure}.")
    if per_executor * needs.worker > overhead:
        logger.warning(
            "%s, and an executor runs %d of them in the %d MiB beside its JVM's heap; %s, or the "
            "cluster may kill it.",
            *(need, per_executor, _mib(overhead), cure),
        )


def machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _mib(length: int) -> int:
    return -(-length >> 20)
