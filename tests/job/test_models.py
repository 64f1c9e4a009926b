import pickle
import sys

import cloudpickle
import pytest
import torch

from sparkopt.job.models import Architecture


def test_the_default_mlp_is_256_128_100():
    model = Architecture("mlp", {}, (28, 28), 10).build()
    shapes = [tuple(p.shape) for p in model.parameters() if p.ndim == 2]
    assert shapes == [(256, 784), (128, 256), (100, 128), (10, 100)]
    assert model(torch.ones(3, 28, 28, dtype=torch.int64)).shape == (3, 10)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((784,), {}), ((5, 7), {}), ((3, 9, 9), {}), ((24,), {"image_shape": [2, 3, 4]})],
)
def test_the_cnn_takes_flat_and_nested_images(shape, options):
    assert Architecture("cnn", options, shape, 4).build()(torch.ones(2, *shape)).shape == (2, 4)


def test_the_cnn_asks_for_a_shape_that_it_cannot_guess():
    with pytest.raises(ValueError, match=r"model\.image_shape"):
        Architecture("cnn", {}, (24,), 4).build()


def test_the_lstm_is_tied_and_cannot_see_ahead():
    model = Architecture("lstm", {"width": 8}, (3,), 11).build().eval()
    scores = model(torch.tensor([[1, 2, 3], [1, 2, 4]]))
    assert model.head.weight is model.embedding.weight
    assert scores.shape == (2, 11, 3)
    torch.testing.assert_close(scores[0, :, :2], scores[1, :, :2])
    assert not torch.allclose(scores[0, :, 2], scores[1, :, 2])


def test_the_seed_alone_sets_the_initial_weights():
    architecture, before = Architecture("mlp", {}, (2,), 2), torch.get_rng_state()
    first, again, other = (architecture.build(seed).head.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_a_model_from_the_current_folder_reaches_executors_that_lack_it(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear): pass\n"
        "def build(input_shape, outputs, bias): return Net(input_shape[0], outputs, bias)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(ValueError, match=r"set model\.bias"):
        Architecture("my_net:build", {}, (3,), 2).build()
    pickled = cloudpickle.dumps(Architecture("my_net:build", {"bias": False}, (3,), 2).build())

    del sys.modules["my_net"]
    (tmp_path / "my_net.py").unlink()
    assert [tuple(p.shape) for p in pickle.loads(pickled).parameters()] == [(2, 3)]


def needs_outputs(outputs):
    return torch.nn.Linear(1, outputs)


def test_a_custom_task_has_no_outputs_to_give(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # or `tests` would count as the user's code, and travel by value
    with pytest.raises(ValueError, match="a custom task has no `outputs`"):
        Architecture(f"{__name__}:needs_outputs", {}, None, None).build()
