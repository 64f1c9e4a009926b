"""The plain trees that a checkpoint's files hold, and how those of older formats are upgraded."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkopt.params.plan import WHOLE
from sparkopt.params.state import LocalState, LossScale, RecorderState, State, UpdateState


class Checkpoint(NamedTuple):
    run: dict[str, Any]  # the driver's state: position, schedulers and counters
    state: State  # the weights and the optimizer's state
    frozen: Mapping[str, Tensor] | None = None  # the parameters that training leaves alone


def to_tree(state: LocalState) -> dict[str, Any]:
    if isinstance(state, UpdateState):
        return vars(state) | {"loss_scale": vars(state.loss_scale)}
    return {} if state is None else vars(state)


def update_from_tree(tree: dict[str, Any]) -> UpdateState | None:
    if not tree:
        return None
    return replace(UpdateState(**tree), loss_scale=LossScale(**tree.get("loss_scale", {})))


def local_from_tree(tree: dict[str, Any]) -> LocalState:
    return RecorderState(**tree) if "residuals" in tree else update_from_tree(tree)


def upgrade(trees: dict[str, Any], version: int, frozen: Iterable[str]) -> None:
    """Bring a checkpoint's trees, by the names of their files, up to the current format.

    Format 1 stored all parameters alike, so those named in `frozen` move to a tree of that name.
    """
    if version < 2:  # which logged no steps, and had validations only in the history
        position, tensors = trees["run"]["position"], trees["model"]
        position["step_log"] = torch.empty(0)
        position["validations"] = [
            {key: value for key, value in record.items() if key.startswith(("step", "val_"))}
            for record in position["history"]
            if "val_loss" in record
        ]
        trees["frozen"] = {name: tensors.pop(name) for name in frozen if name in tensors}
    if version < 3:  # which had no plain attributes, and may lack the other two
        trees["update"] = {"attributes": {}, "ema": {}, "residual": {}} | trees["update"]
        trees["run"]["position"]["trimming"] = WHOLE._asdict()  # so that dropout draws as it did
