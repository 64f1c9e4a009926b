"""Cluster settings that cannot work are reported before training, with the one to change."""

import pytest
import torch.nn.functional as F
from torch import nn, optim

from sparkopt import ClusterError, Trainer

STRICT = {
    "spark.driver.maxResultSize": "8m",
    "spark.ssl.enabled": "true",
    "spark.ssl.ui.enabled": "false",
}


@pytest.fixture
def strict(sessions):
    return sessions.get("local[2]", STRICT)


def fit(spark, model, rows=4, validation=None, **options):
    df = spark.range(rows).selectExpr("array_repeat(float(id), 1000) features", "id % 2 label")
    optimizer = optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    return Trainer(model, F.cross_entropy, optimizer, progress=False, **options).fit(df, validation)


def test_a_model_above_the_result_limit_is_refused_on_rdd_and_trains_on_barrier(strict, tmp_path):
    model = nn.Linear(1000, 5000)
    with pytest.raises(ClusterError, match=r"spark.driver.maxResultSize=8m; raise it to 20m"):
        fit(strict, model)
    fit(strict, model, engine="barrier", allow_unencrypted=True, checkpoint_dir=tmp_path)
    assert (tmp_path / "step-0000000001" / "model.safetensors").stat().st_size > 20e6


@pytest.mark.parametrize("options", [{}, {"engine": "barrier", "allow_unencrypted": True}])
def test_rows_above_the_result_limit_never_reach_the_driver(strict, options):
    noise = "transform(sequence(1, 1000), i -> float(hash(i, id) / 1e9)) features"
    large = strict.range(5000).selectExpr(noise, "id % 2 label")  # 20 MB, incompressible
    model = nn.Linear(1000, 2)
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    trainer = Trainer(model, F.cross_entropy, optimizer, batch_size=2500, **options)
    record = trainer.fit(large, large).history[0]
    assert record["rows"] == record["val_rows"] == 5000


def test_barrier_refuses_to_bypass_encryption(strict):
    with pytest.raises(ClusterError, match=r"spark.ssl.enabled is on.*allow_unencrypted=True"):
        fit(strict, nn.Linear(1000, 2), engine="barrier")


def test_state_above_sparks_record_limit_is_refused(strict):
    with pytest.raises(ClusterError, match="records end at 2 GiB"):
        fit(strict, nn.Linear(1000, 600_000, device="meta"))


@pytest.mark.slow
def test_dynamic_allocation_is_for_the_rdd_engine(sessions):
    settings = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
        "spark.io.encryption.enabled": "true",
    }
    spark = sessions.get("local-cluster[2,1,1024]", settings)
    with pytest.raises(ClusterError, match=r'dynamic allocation; use engine="rdd"'):
        fit(spark, nn.Linear(1000, 2), engine="barrier")
    assert fit(spark, nn.Linear(1000, 2), num_workers=2).history[0]["rows"] == 4


@pytest.mark.slow
def test_python_workers_that_are_not_reused_get_a_warning_on_rdd(sessions, caplog):
    spark = sessions.get("local[1]", {"spark.python.worker.reuse": "false"})
    fit(spark, nn.Linear(1000, 2))
    assert "spark.python.worker.reuse is false" in caplog.text
