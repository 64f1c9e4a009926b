"""What the barrier engine needs of a cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparkopt.engines.barrier.control import listen
from sparkopt.errors import ClusterError
from sparkopt.spark import resources, settings, status
from sparkopt.spark.profiles import AS_THE_SESSION, TaskResources

if TYPE_CHECKING:
    from pyspark import SparkContext

_ENCRYPTION = (
    "spark.ssl.enabled",
    "spark.ssl.rpc.enabled",
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
    "spark.io.encryption.enabled",
)


def driver_hosts(context: SparkContext) -> tuple[str, str]:
    """The host that the driver binds, never a wildcard, and the one that workers connect to."""
    conf = context.getConf()
    host = str(conf.get("spark.driver.host")).strip("[]")
    bound = str(conf.get("spark.driver.bindAddress", host)).strip("[]")
    return host if bound in ("0.0.0.0", "::") else bound, host


def check_cluster(
    context: SparkContext,
    workers: int,
    allow_unencrypted: bool,
    slot_timeout: float = 0,
    wanted: TaskResources = AS_THE_SESSION,
) -> None:
    """Refuse at once what Spark would refuse after ten minutes, or must not be done unsaid."""
    if settings.scales(context):
        raise ClusterError(
            'engine="barrier" cannot run under autoscaling or dynamic allocation; use '
            'engine="rdd", or a cluster of a fixed size (spark.dynamicAllocation.enabled=false).'
        )
    for key in _ENCRYPTION:
        if settings.is_enabled(context, key) and not allow_unencrypted:
            raise ClusterError(
                f'{key} is on, but engine="barrier" sends weights and spools rows unencrypted; '
                'use engine="rdd", or pass allow_unencrypted=True.'
            )
    try:
        listen(driver_hosts(context)[0]).close()
    except OSError as error:
        raise ClusterError(
            f"The driver cannot listen on {driver_hosts(context)[0]} ({error}); set "
            'spark.driver.bindAddress to one of its own addresses, or use engine="rdd".'
        ) from None
    slots = resources.await_slots(context, workers, None, wanted)
    if slots < workers <= status.most_slots(context, wanted):  # a lost executor may come back
        slots = resources.await_slots(context, workers, slot_timeout, wanted)
    if slots < workers:
        raise ClusterError(
            f'engine="barrier" needs {workers} task slots at once, and the cluster has '
            f'{slots}; lower num_workers, add executors, or use engine="rdd".'
        )
