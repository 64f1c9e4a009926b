"""Spark Connect, against a real local server in a process of its own."""

import subprocess
import sys

import pyspark
import pytest

SCRIPT = """
import sys
import pytest, torch
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from sparkopt import ClusterError, Trainer, predict

spark = (
    SparkSession.builder.remote("local[2]")
    .config("spark.connect.grpc.binding.address", "127.0.0.1")
    .config("spark.ui.enabled", "false")
    .getOrCreate()
)
df = spark.createDataFrame([(i, Vectors.dense(i, 1.0)) for i in range(5)], ["row.id", "features"])
model = torch.nn.Linear(2, 3)
scored = predict(model, df).collect()
inputs = torch.tensor([[row["row.id"], 1.0] for row in scored])
assert len(scored) == 5
torch.testing.assert_close(torch.tensor([row.prediction for row in scored]), model(inputs))

trainer = Trainer(model, torch.nn.MSELoss(), torch.optim.SGD(model.parameters(), lr=1))
with pytest.raises(ClusterError, match="Spark Connect.*dedicated access mode"):
    trainer.fit(df)
spark.stop()
"""


@pytest.mark.slow
@pytest.mark.skipif(pyspark.__version__ < "4", reason="the server ships with pyspark from 4.0")
def test_predict_works_and_fit_says_what_to_change(sessions):
    sessions.stop()
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr[-3000:]
