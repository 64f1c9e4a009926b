import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from sparkopt import FitResult, Trainer
from sparkopt.reporting import Progress, TensorBoardCallback
from tests.reporting.conftest import record, run_info


def curve(folder, tag):
    return {
        event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)
    }


def test_curves_match_the_history_and_continue_over_fits(points, tmp_path):
    model = nn.Linear(3, 2)
    trainer = Trainer(
        model,
        nn.CrossEntropyLoss(),
        torch.optim.SGD(model.parameters(), lr=0.5),
        batch_size=8,
        num_workers=1,
        engine="barrier",
        callbacks=[TensorBoardCallback(tmp_path)],
    )
    history = trainer.fit(points, points, epochs=2).history + trainer.fit(points, points).history

    for name in ("loss", "val_loss", "val_accuracy", "lr"):
        expected = dict(zip([3, 6, 9], [epoch[name] for epoch in history], strict=True))
        assert curve(tmp_path, f"epoch/{name}") == pytest.approx(expected)
    assert curve(tmp_path, "step/loss")[9] == pytest.approx(history[-1]["loss"])


def test_a_resumed_run_hides_the_steps_that_were_lost(tmp_path):
    killed = TensorBoardCallback(tmp_path)
    killed.on_fit_start(run_info())
    for step in (5, 7):
        killed.on_progress(Progress(1, step, 10, 9.0, 0.1, 1.0, 1.0))
    killed.on_fit_error(KeyboardInterrupt())

    resumed = TensorBoardCallback(tmp_path)
    resumed.on_fit_start(run_info(history=[record(1)]))
    resumed.on_progress(Progress(2, 10, 10, 2.0, 0.1, 1.0, 1.0))
    resumed.on_fit_end(FitResult([]))

    assert curve(tmp_path, "step/loss") == {5: 9.0, 10: 2.0}


def test_an_empty_folder_name_is_refused():
    with pytest.raises(ValueError, match="log_dir"):
        TensorBoardCallback("")


def test_the_callbacks_import_without_their_packages_and_name_the_extra():
    script = """
import sys
sys.modules.update(mlflow=None, tensorboard=None)
from sparkopt.reporting import MLflowCallback, TensorBoardCallback
for callback in (MLflowCallback, TensorBoardCallback):
    try:
        callback("name")
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert '"sparkopt[mlflow]"' in output and '"sparkopt[tensorboard]"' in output
