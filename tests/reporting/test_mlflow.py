import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import mlflow
import numpy as np
import pytest
import torch
from torch import nn

from sparkopt import FitResult, Trainer
from sparkopt.optim import KFAC
from sparkopt.reporting import MLflowCallback
from tests.reporting.conftest import record, run_info, store_in


def play(callback, info, **figures):
    callback.on_fit_start(info)
    callback.on_epoch_end(record(len(info.history) + 1, **figures))
    callback.on_fit_end(FitResult([record(1)]))


def curve(tracking, run_id, name):
    return {metric.step: metric.value for metric in tracking.get_metric_history(run_id, name)}


def test_a_fit_logs_parameters_metrics_and_a_model_that_loads(points, tracking):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    callback = MLflowCallback("fits", "first", pip_requirements=["einops"])
    result = Trainer(
        model,
        nn.CrossEntropyLoss(),
        torch.optim.SGD(model.parameters(), lr=0.25),
        preconditioner=KFAC(model),
        batch_size=8,
        num_workers=1,
        engine="barrier",
        callbacks=[callback],
    ).fit(points, points, epochs=2)

    run = tracking.get_run(callback.run_id)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    assert tracking.get_experiment(run.info.experiment_id).name == "fits"
    assert {"lr": "0.25", "batch_size": "8", "rows": "24"}.items() <= run.data.params.items()
    for name in ("loss", "val_loss", "val_accuracy"):
        assert curve(tracking, callback.run_id, name) == {
            r["epoch"]: r[name] for r in result.history
        }
    assert run.data.metrics["seconds_compute"] == result.timings["compute"]
    assert mlflow.active_run() is None and model.training

    served, inputs = mlflow.pyfunc.load_model(callback.model_uri), torch.randn(5, 3)
    signature = served.metadata.signature
    assert (signature.inputs.inputs[0].shape, signature.outputs.inputs[0].shape) == (
        (-1, 3),
        (-1, 2),
    )
    np.testing.assert_array_equal(served.predict(inputs.numpy()), model.eval()(inputs).detach())
    assert b"sparkopt" not in pickle.dumps(mlflow.pytorch.load_model(callback.model_uri))
    assert "einops" in mlflow.artifacts.load_text(f"{callback.model_uri}/requirements.txt")
    with pytest.raises(mlflow.MlflowException, match=r"[Ss]hape"):
        served.predict(np.zeros((5, 4), np.float32))


def test_an_open_run_stays_open_and_keeps_each_fit_apart(tracking):
    callback, models = MLflowCallback(), [nn.Linear(3, 2), nn.Linear(3, 2)]
    with mlflow.start_run() as opened:
        mlflow.log_param("seed", "the user's")
        play(callback, run_info(models[0], lr=0.1, seed=0), loss=3.0)
        play(callback, run_info(models[1], lr=0.2), loss=4.0)
        callback.on_fit_error(RuntimeError())
        assert mlflow.active_run().info.run_id == opened.info.run_id == callback.run_id
        run = tracking.get_run(callback.run_id)

    assert run.info.status == "RUNNING"
    assert {"seed": "the user's", "lr": "0.1", "fit2.lr": "0.2"}.items() <= run.data.params.items()
    assert {"loss": 3.0, "fit2.loss": 4.0}.items() <= run.data.metrics.items()
    for name, model in zip(["model", "fit2.model"], models, strict=True):
        loaded = mlflow.pytorch.load_model(f"runs:/{callback.run_id}/{name}")
        assert torch.equal(loaded.weight, model.weight)


def test_nested_fits_are_children_of_the_open_run(tracking):
    callback = MLflowCallback(nested=True, log_model=False)
    with mlflow.start_run(experiment_id=tracking.create_experiment("parents")) as parent:
        play(callback, run_info())
        assert mlflow.active_run().info.run_id == parent.info.run_id
    child = tracking.get_run(callback.run_id)
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert (child.info.status, child.info.experiment_id) == ("FINISHED", parent.info.experiment_id)
    assert callback.model_uri is None and not tracking.list_artifacts(callback.run_id)


def test_parallel_fits_get_a_run_each(tracking):
    callback, together = MLflowCallback("parallel", log_model=False), Barrier(2, timeout=30)

    def fit(lr):
        callback.on_fit_start(run_info(lr=lr))
        together.wait()
        callback.on_epoch_end(record(1, loss=10 * lr))
        callback.on_fit_end(FitResult([]))

    with ThreadPoolExecutor() as pool:
        list(pool.map(fit, [1, 2]))
    runs = tracking.search_runs([tracking.get_experiment_by_name("parallel").experiment_id])
    assert {run.data.params["lr"]: run.data.metrics["loss"] for run in runs} == {"1": 10, "2": 20}


@pytest.mark.parametrize(
    ("error", "status"), [(RuntimeError(), "FAILED"), (KeyboardInterrupt(), "KILLED")]
)
def test_an_error_ends_its_own_run(tracking, error, status):
    callback = MLflowCallback()
    callback.on_fit_start(run_info())
    callback.on_fit_error(error)
    assert tracking.get_run(callback.run_id).info.status == status


def test_a_resumed_run_has_its_earlier_epochs_in_the_current_experiment(tracking, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "current")
    callback = MLflowCallback(log_model=False)
    play(callback, run_info(history=[record(1, **{"val_top@5": 0.5})]), **{"val_top@5": 0.75})
    assert curve(tracking, callback.run_id, "val_top_5") == {1: 0.5, 2: 0.75}
    experiment = tracking.get_run(callback.run_id).info.experiment_id
    assert tracking.get_experiment(experiment).name == "current"


def test_another_store_is_used_without_becoming_the_current_one(tracking, tmp_path):
    uri, current = store_in(tmp_path), mlflow.get_tracking_uri()
    callback = MLflowCallback(tracking_uri=uri, log_model=False)
    with mlflow.start_run() as opened:
        play(callback, run_info(lr=0.5))
    assert mlflow.MlflowClient(uri).get_run(callback.run_id).data.params["lr"] == "0.5"
    assert not tracking.get_run(opened.info.run_id).data.params
    assert mlflow.get_tracking_uri() == current


def test_keyword_inputs_are_named_in_the_signature(tracking):
    callback = MLflowCallback()
    shapes = {"input1": ((3,), "float32"), "input2": ((4,), "float32")}
    play(callback, run_info(nn.Bilinear(3, 4, 2), inputs=shapes))
    specs = mlflow.models.get_model_info(callback.model_uri).signature.inputs.inputs
    assert {spec.name: spec.shape for spec in specs} == {"input1": (-1, 3), "input2": (-1, 4)}


def test_a_model_behind_a_transform_needs_an_example_for_its_signature(tracking, caplog):
    info = run_info(inputs={None: ((), "object")})
    without, given = MLflowCallback(), MLflowCallback(input_example=torch.zeros(1, 3))
    play(without, info)
    play(given, info)
    assert "input_example" in caplog.text
    assert mlflow.models.get_model_info(without.model_uri).signature is None
    assert mlflow.models.get_model_info(given.model_uri).signature.inputs.inputs[0].shape == (-1, 3)
