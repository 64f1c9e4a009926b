"""Optimizers that are not torch's own, and what a callback or a resumed run sees of them."""

import copy

import pytest
import torch
import torch.nn.functional as F

from sparkopt import Callback
from sparkopt.optim import BMUF, LARS
from tests.exactness.conftest import everywhere
from tests.exactness.problem import X, Y, assert_told, mlp, plain, sgd, table, twice
from tests.support import assert_same_model


class LoggedLARS(LARS):
    def step(self, closure=None):
        return super().step(closure)


def test_a_step_that_sharding_replaces_is_said(fit, heard):
    model = mlp()
    fit(model, F.cross_entropy, LoggedLARS(model.parameters(), lr=0.1), table())
    assert_told(heard, "LoggedLARS.step is never called", "`measure` and `apply`")


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_step_hooks_are_said(fit, heard, register):
    model = mlp()
    getattr(optimizer := sgd(model), register)(lambda *_: None)
    fit(model, F.cross_entropy, optimizer, table())
    assert_told(heard, "step hooks of SGD are never called")


class Projected(torch.optim.SGD):
    """Looks at whole parameters, so that no shard may end inside one."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data /= parameter.data.norm()


class Counting(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data -= 0.1 * parameter.grad / self.steps


class Normalised(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


def test_a_subclass_of_a_torch_optimizer_has_its_step_called(fit, heard):
    model, expected = twice(mlp)
    plain(expected, optimizer=Projected(expected.parameters(), 0.1))
    fit(model, F.cross_entropy, Projected(model.parameters(), 0.1), table(), num_workers=3)
    assert_same_model(model, expected)
    assert heard() == []


@pytest.mark.parametrize(
    ("kind", "phrase"), [(Counting, "attributes of its own"), (Normalised, "several modules")]
)
def test_an_optimizer_that_cannot_be_sharded_is_said(fit, heard, kind, phrase):
    model = mlp()
    fit(model, F.cross_entropy, kind(model.parameters(), 0.1), table())
    assert_told(heard, kind.__name__, phrase)


@everywhere
def test_a_schedule_free_optimizer_is_validated_on_its_evaluation_weights(fit, heard):
    from schedulefree import AdamWScheduleFree

    model, expected = twice(mlp)
    reference, losses = AdamWScheduleFree(expected.parameters(), 0.1), []
    for _ in range(4):
        reference.train()
        plain(expected, optimizer=reference, steps=1)
        reference.eval()
        losses.append(F.cross_entropy(expected(X), Y).item())
    optimizer = AdamWScheduleFree(model.parameters(), 0.1)
    first = fit(model, F.cross_entropy, optimizer, table(), table(), epochs=3)
    second = fit(model, F.cross_entropy, optimizer, table(), table(), epochs=1)
    assert [r["val_loss"] for r in first.history + second.history] == pytest.approx(losses)
    assert_same_model(model, expected, 1e-8)
    assert heard() == []


@everywhere
def test_bmuf_keeps_the_momentum_of_a_half_model_in_float32(fit):
    models = twice(lambda: mlp().bfloat16())
    ours, alone = (BMUF(sgd(model), sync_iter=1, block_momentum=0.5) for model in models)
    fit(models[0], F.cross_entropy, ours, table(), num_workers=1)
    plain(models[1], optimizer=alone, x=X.bfloat16())
    for velocities in zip(ours.velocity.values(), alone.velocity.values(), strict=True):
        assert {velocity.dtype for velocity in velocities} == {torch.float32}
        torch.testing.assert_close(*velocities, rtol=0, atol=2e-3)
    assert any(not v.equal(v.bfloat16().float()) for v in ours.velocity.values())


@everywhere
def test_the_model_is_current_in_on_epoch_end(fit):
    model, expected = twice(mlp)
    saved, wanted = [], []

    class Save(Callback):
        def on_epoch_end(self, record):
            saved.append(copy.deepcopy(model.state_dict()))

    plain(expected, after_step=lambda: wanted.append(copy.deepcopy(expected.state_dict())))
    fit(model, F.cross_entropy, sgd(model), table(), callbacks=[Save()])
    torch.testing.assert_close(saved, wanted)


def test_a_resumed_run_keeps_its_own_block_options_and_clipping(fit, heard, tmp_path):
    def run(epochs, momentum, block, clip, **options):
        model = twice(mlp)[0]
        bmuf = BMUF(sgd(model), sync_iter=block, block_momentum=momentum)
        options |= {"batch_size": 12, "clip_grad_norm": clip}
        fit(model, F.cross_entropy, bmuf, table(), epochs=epochs, **options)
        return model

    run(1, 0.5, 2, 0.1, checkpoint_dir=tmp_path)
    resumed = run(3, 0.1, 4, 5.0, checkpoint_dir=tmp_path)
    assert_same_model(resumed, run(3, 0.5, 2, 0.1), 0)
    assert "block_momentum=0.5, sync_iter=2, clip_grad_norm=0.1" in heard()[0]
