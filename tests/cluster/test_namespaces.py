"""The barrier engine across two network namespaces whose host names resolve to loopback."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pyspark
import pytest

HOSTS = {"a": "10.213.0.1", "b": "10.213.0.2"}  # exist only on the veth pair between the two
MASTER = f"spark://{HOSTS['a']}:7077"

DRIVER = f"""
import socket, sys
from pathlib import Path
import torch.nn.functional as F
from pyspark.sql import SparkSession
from sparkopt import Trainer
from sparkopt.cluster.resources import await_slots
from sparkopt.optim import LARS
from tests.support import *

folder = Path(sys.argv[1])
spark = SparkSession.builder.master("{MASTER}").config("spark.ui.enabled", "false").getOrCreate()
await_slots(spark.sparkContext, 2, 120)
df, model, expected = frame(spark, make_rows()), mlp(), mlp()

def note_host(inputs):
    name = socket.gethostname()
    (folder / f"saw {{name}} {{socket.gethostbyname(name)}}").touch()
    return inputs

options = dict(batch_size=7, engine="barrier", shard_optimizer=True, transform=note_host)
Trainer(model, F.cross_entropy, LARS.for_module(model), **options).fit(df, epochs=2)
plain_loop(expected, LARS.for_module(expected), global_batches(df, 7, 2))
assert_same_model(model, expected)
spark.stop()
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ip") or os.geteuid(), reason="needs iproute2 and root")
def test_barrier_trains_across_two_hosts(sessions, tmp_path):
    sessions.stop()
    spaces = {host: f"sparkopt-{os.getpid()}-{host}" for host in HOSTS}
    hosts_file = tmp_path / "hosts"
    hosts_file.write_text("127.0.0.1 localhost\n127.0.1.1 node-a node-b\n")
    spark_class = Path(pyspark.__file__).parent / "bin" / "spark-class"

    def on(host, *command):
        setup = f"hostname node-{host} && mount --bind {hosts_file} /etc/hosts"
        shell = f"{setup} && exec {shlex.join(map(str, command))}"
        environment = os.environ | {
            "SPARK_LOCAL_IP": HOSTS[host],
            "SPARK_HOME": str(spark_class.parents[1]),
        }
        return subprocess.Popen(
            ["ip", "netns", "exec", spaces[host], "unshare", "--uts", "--mount", "sh", "-c", shell],
            env=environment | {"SPARK_LOCAL_HOSTNAME": HOSTS[host]},
            start_new_session=True,
        )

    def end(process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    with ExitStack() as stack:
        for space in spaces.values():
            ip("netns", "add", space)
            stack.callback(ip, "netns", "delete", space)
        ip(
            "-n",
            spaces["a"],
            "link",
            "add",
            "wire",
            "type",
            "veth",
            "peer",
            "wire",
            "netns",
            spaces["b"],
        )
        for host, space in spaces.items():
            ip("-n", space, "address", "add", f"{HOSTS[host]}/24", "dev", "wire")
            ip("-n", space, "link", "set", "wire", "up")
            ip("-n", space, "link", "set", "lo", "up")
        stack.callback(
            end, on("a", spark_class, "org.apache.spark.deploy.master.Master", "--host", HOSTS["a"])
        )
        for host in HOSTS:
            worker = (
                "org.apache.spark.deploy.worker.Worker",
                "--cores",
                1,
                "--work-dir",
                tmp_path / host,
            )
            stack.callback(end, on(host, spark_class, *worker, MASTER))
        driver = on("a", sys.executable, "-c", DRIVER, tmp_path)
        stack.callback(end, driver)
        assert driver.wait(300) == 0
    seen = sorted(path.name for path in tmp_path.glob("saw *"))
    assert seen == ["saw node-a 127.0.1.1", "saw node-b 127.0.1.1"]
