"""`cpus_per_worker` and `gpus_per_worker`, where other tasks get one core and no GPU."""

import pytest
import torch
import torch.nn.functional as F
from pyspark import TaskContext

from sparkopt import ClusterError, Trainer, load_weights
from sparkopt.devices.gpus import assigned_gpus
from sparkopt.optim import LARS
from tests.cluster.test_executors import discovery_script  # noqa: F401
from tests.support import assert_same_model, frame, global_batches, make_rows, mlp, plain_loop


def lars(model):
    return LARS.for_module(model, lr=0.05)


def trainer(model=None, **options):
    return Trainer(model or mlp(), F.cross_entropy, lars, batch_size=7, progress=False, **options)


@pytest.mark.slow
def test_only_the_tasks_that_train_get_them(sessions, discovery_script, tmp_path):  # noqa: F811
    """One test, since the cluster is slow to start."""
    settings = {f"spark.{who}.resource.gpu.amount": "1" for who in ("worker", "executor")}
    settings["spark.worker.resource.gpu.discoveryScript"] = str(discovery_script)
    spark, log = sessions.get("local-cluster[2,2,1024]", settings), tmp_path / "log"
    plain_loop(
        expected := mlp(), lars(expected), global_batches(df := frame(spark, make_rows()), 7, 1)
    )

    def note_resources(inputs):
        task = TaskContext.get()
        with log.open("a") as file:
            print(task.cpus(), torch.get_num_threads(), len(assigned_gpus(task)), file=file)
        return inputs

    for number, (engine, model, wanted, got) in enumerate(
        [
            ("rdd", mlp(), {"cpus_per_worker": 2}, "2 2 0"),
            ("rdd", mlp, {"gpus_per_worker": 1}, "1 1 1"),
            ("barrier", mlp, {"cpus_per_worker": 2, "gpus_per_worker": 1}, "2 2 1"),
        ]
    ):
        log.write_text("")
        options = {"engine": engine, "device": "cpu", "checkpoint_dir": tmp_path / str(number)}
        result = trainer(model, transform=note_resources, **options, **wanted).fit(df, df)
        assert (result.workers, set(log.read_text().splitlines())) == (2, {got})
        (found := mlp()).load_state_dict(load_weights(options["checkpoint_dir"]))
        assert_same_model(found, expected)

    with pytest.raises(ClusterError, match="No executor has room for cpus_per_worker=3"):
        trainer(cpus_per_worker=3).fit(df)
    with pytest.raises(ClusterError, match="the cluster has 2"):
        trainer(cpus_per_worker=2, num_workers=3, engine="barrier", slot_timeout=0).fit(df)


@pytest.mark.parametrize("engine", ["rdd", "barrier", "dataframe", "local"])
def test_without_stage_level_scheduling_the_setting_to_use_is_named(spark, engine):
    with pytest.raises(ClusterError, match=r"leave out cpus_per_worker.* spark.task.cpus=2\."):
        trainer(cpus_per_worker=2, engine=engine).fit(frame(spark, make_rows()))


@pytest.mark.parametrize(
    "options", [{"cpus_per_worker": 0}, {"cpus_per_worker": 1.5}, {"gpus_per_worker": 2}]
)
def test_amounts_that_no_worker_can_use(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        trainer(**options)
