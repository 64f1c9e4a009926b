"""One worker calls `build` and makes the user's objects, and the driver gets all but the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyspark import TaskContext
from torch import Tensor, nn
from torch.optim import Optimizer

from sparkopt.algorithms.choice import user_objects
from sparkopt.algorithms.ema import Ema
from sparkopt.algorithms.objects import Built, UserObjects
from sparkopt.devices.allocator import free_garbage
from sparkopt.devices.flags import Flags, flags_set
from sparkopt.devices.gpus import release_gpu, task_device
from sparkopt.devices.transfers import to_host
from sparkopt.model.building import built, checksums_of
from sparkopt.model.changes.fingerprints import LARGE
from sparkopt.model.pickling import pack_without_model, unpack_copy
from sparkopt.model.program import Program
from sparkopt.model.state_dicts import describe_state_dict
from sparkopt.optim import KFAC
from sparkopt.optim.several import as_one
from sparkopt.training.notices import notices
from sparkopt.training.options import TrainerOptions
from sparkopt.training.refusals import check_program


@dataclass(frozen=True)
class Builder:
    """All that a worker needs to make the user's objects."""

    program: Program
    make_optimizer: Callable[[nn.Module], Any]
    make_preconditioner: Callable[[nn.Module], KFAC] | None
    options: TrainerOptions
    flags: Flags


class Description(NamedTuple):
    """A worker's answer."""

    pickled: bytes
    built: Built

    def objects(self, program: Program) -> tuple[UserObjects, Optimizer, KFAC | None]:
        """With the optimizer and the preconditioner, for schedulers to work on."""
        objects, optimizer, preconditioner = unpack_copy(self.pickled)
        objects.program, objects.built = program, self.built
        return objects, optimizer, preconditioner


def describe(pickled_builder: bytes) -> Description | ValueError:
    """On a worker, which keeps nothing. A refusal is given back, so that it keeps its class."""
    builder: Builder = unpack_copy(pickled_builder)
    task_device(TaskContext.get(), builder.options.device)
    try:
        with flags_set(builder.flags):
            return _describe(builder)
    except ValueError as refusal:
        return ValueError(str(refusal))
    finally:
        free_garbage()
        release_gpu()


def _describe(builder: Builder) -> Description:
    options = builder.options
    model = (program := built(builder.program, options.seed % 2**64)).model
    checksums, said = checksums_of(model), list(notices(model))
    optimizer = as_one(builder.make_optimizer(model))
    preconditioner = builder.make_preconditioner and builder.make_preconditioner(model)
    ema = None if options.ema_decay is None else Ema(options.ema_decay)
    objects = user_objects(program, optimizer, preconditioner, ema)
    options.check_for(objects)
    check_program(objects, options.shard_model)

    def is_sent(name: str, value: Any) -> bool:
        """A large buffer may be a frozen weight. It joins the global model if it moves."""
        if name in objects.layout.shapes:
            return not options.shard_model
        return not isinstance(value, Tensor) or value.numel() < LARGE

    with objects.in_training_modes():
        tensors = to_host({n: value for n, value in objects.tensors().items() if is_sent(n, value)})
        tensors = {n: t.detach() if isinstance(t, Tensor) else t for n, t in tensors.items()}
        found = objects.shapes(), checksums, tensors, objects.dtypes(), objects.frozen_bytes()
        facts = Built(*found, said, describe_state_dict(model))
    if preconditioner is not None:
        preconditioner.recorder.remove()
    objects.program = Program(model)
    return Description(pack_without_model((objects, optimizer, preconditioner)), facts)
