"""What cannot fit is refused with the setting to raise. No test here has a YARN or Kubernetes."""

import pytest
from pyspark import SparkConf

from sparkopt import ClusterError
from sparkopt.spark import settings
from sparkopt.spark.supervisor import Cleanup
from sparkopt.training.startup import memory

GIB = 1 << 30
YARN = {"spark.master": "yarn", "spark.executor.memory": "8g", "spark.executor.cores": "4"}


@pytest.fixture
def check(spark):
    def check(given, worker):
        conf = SparkConf(loadDefaults=False).setAll(list(given.items()))
        memory.check(conf, memory.Needs(worker, driver=0), workers=8)

    return check


def test_a_worker_above_pysparks_limit_is_refused(check):
    settings = YARN | {"spark.executor.pyspark.memory": "4096"}
    with pytest.raises(ClusterError, match=r"pyspark.memory gives it 1024; raise that to 12288m"):
        check(settings, 2 * GIB)
    check(settings | {"spark.executor.pyspark.memory": "12288m"}, 2 * GIB)


def test_a_worker_above_its_container_is_refused(check):
    with pytest.raises(ClusterError, match=r"container has 9012; raise .*memoryOverhead to 53248m"):
        check(YARN, 10 * GIB)


def test_workers_that_fit_only_if_the_heap_stays_empty_get_a_warning(check, caplog):
    check(YARN | {"spark.executor.memoryOverhead": "7168m"}, GIB)
    assert not caplog.text
    check(YARN, GIB)
    assert "raise spark.executor.memoryOverhead to 7168m or more" in caplog.text


def test_tasks_may_share_a_core(check, caplog):
    check(YARN | {"spark.task.cpus": "0.5"}, GIB)
    assert "an executor runs 8 of them" in caplog.text


@pytest.mark.parametrize("given", ["3", "3b", "3k", "3KB", "3m", " 3g ", "3gb", "3t"])
def test_sizes_are_read_as_spark_reads_them(spark, given):
    conf = SparkConf(loadDefaults=False).set("size", given)
    assert settings.size(conf, "size", 0, "b") == conf._jconf.getSizeAsBytes("size")
    assert settings.size(conf, "size", 0) >> 20 == conf._jconf.getSizeAsMb("size")


def test_a_failure_in_cleaning_up_hides_no_error_and_skips_no_callback():
    def clean_up(work):
        with Cleanup() as stack:
            stack.callback(done.append, "the rest")
            stack.callback(open, "")
            work()

    done = []
    with pytest.raises(ZeroDivisionError):
        clean_up(lambda: 1 / 0)
    with pytest.raises(FileNotFoundError):
        clean_up(lambda: None)
    assert done == ["the rest"] * 2
