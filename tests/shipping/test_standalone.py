"""A real master and two workers on loopback, whose Python lacks the package."""

import json
import re
import shutil
import time
from contextlib import ExitStack

import pytest

from tests.conftest import ROOT
from tests.shipping.conftest import Environment, started

pytestmark = pytest.mark.slow

LOOPBACK = "127.0.0.1"


def await_line(log, pattern):
    deadline = time.monotonic() + 90
    while not (match := re.search(pattern, log.read_text())):
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.2)
    return match[0]


@pytest.fixture
def cluster(tmp_path):
    environment = Environment(tmp_path)
    environment.variables |= {
        "PYSPARK_PYTHON": str(environment.python),
        "SPARK_LOCAL_HOSTNAME": LOOPBACK,
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    }
    with ExitStack() as stack:

        def daemon(name, kind, *arguments):
            log = tmp_path / f"{name}.log"
            command = [environment.borrowed / "pyspark/bin/spark-class", kind]
            command += ["--host", LOOPBACK, "--port", 0, "--webui-port", 0, *arguments]
            output = stack.enter_context(log.open("w"))
            stack.enter_context(started(command, tmp_path, environment.variables, output))
            return log

        master = daemon("master", "org.apache.spark.deploy.master.Master")
        url = await_line(master, r"spark://127\.0\.0\.1:[1-9]\d*")
        logs = [
            daemon(name, "org.apache.spark.deploy.worker.Worker", "-c", 1, "-d", name, url)
            for name in ("first", "second")
        ]
        for log in logs:
            await_line(log, "Successfully registered")
        yield environment, url


def test_the_job_runs_with_the_package_shipped_by_py_files(cluster, wheel, tmp_path):
    environment, url = cluster
    finding = "import importlib.util; print(importlib.util.find_spec('sparkopt'))"
    assert environment.run(environment.python, "-c", finding).strip() == "None"

    environment.run(
        environment.borrowed / "pyspark/bin/spark-submit",
        *("--master", url, "--properties-file", ROOT / "conf/spark/standalone.conf"),
        *("--conf", "spark.cores.max=2", "--conf", "spark.ui.enabled=false"),
        *("--py-files", shutil.copy(wheel, tmp_path / "sparkopt.zip")),
        shutil.copy(ROOT / "jobs/train.py", tmp_path),
        *("--output", "run", "--set", "trainer.num_workers=2"),
    )

    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["rows"] == 4000 and summary["val_accuracy"] > 0.7
    for worker in ("first", "second"):
        assert list((tmp_path / worker).glob("app-*/*/sparkopt.zip")), f"{worker} ran no task"
