"""What a step and a checkpoint must not hold twice, or for longer than they need it."""

import gc
import tracemalloc
import weakref

import pytest
import torch
from torch import nn

from sparkopt.checkpoint import tensor_tree
from sparkopt.model.pickling import pack_program, unpack_copy
from sparkopt.spark.broadcasts import as_file
from tests.exactness.problem import sgd, table, twice
from tests.real_models.support import plain_steps, trainer
from tests.support import assert_same_model
from tests.without_spark import fit


def wide():
    middle = nn.Linear(256, 256)
    return nn.Sequential(nn.Linear(8, 256), nn.Tanh(), middle, middle, nn.Linear(256, 3)).double()


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_large_gradients_that_move_into_the_message_equal_a_plain_loop(micro_batch_size):
    model, plain = twice(wide)
    fit(trainer(model, sgd(model), micro_batch_size=micro_batch_size), table(), epochs=2)
    list(plain_steps(plain, [sgd(plain)], 8))
    assert_same_model(model, plain)


def test_a_large_gradient_has_moved_before_the_backward_pass_ends():
    def report(_):
        raise RuntimeError(f"a view: {later.grad.storage_offset() > 0}")

    model = wide()
    later = model[2].weight
    model[0].weight.register_hook(report)
    with pytest.raises(RuntimeError, match="a view: True"):
        fit(trainer(model, sgd(model)), table())


def test_tensors_that_were_stored_or_read_are_freed_without_a_collection():
    gc.disable()
    try:
        tensor = torch.ones(4)
        storage = weakref.ref(tensor.untyped_storage())
        files = tensor_tree.encode({"w": [tensor]})
        del tensor
        read = weakref.ref(tensor_tree.decode(*files)["w"][0])
        assert (storage(), read()) == (None, None)
    finally:
        gc.enable()


def test_a_program_is_loaded_from_pieces_without_a_second_copy_of_its_weights():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))
    model[1].weight, model[2] = model[0].weight, model[2].bfloat16()
    data = pack_program(model)
    pieces = (data[at : at + 99_999] for at in range(0, len(data), 99_999))
    tracemalloc.start()  # which sees Python's memory, and not torch's
    try:
        loaded, (_, peak) = unpack_copy(as_file(pieces)), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(data) / 4
    assert loaded[1].weight is loaded[0].weight
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
