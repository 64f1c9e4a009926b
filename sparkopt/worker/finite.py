"""Finding a loss or a gradient that is NaN or infinite, and saying where."""

import math
from collections.abc import Mapping

from torch import Tensor

from sparkopt.errors import NonFiniteError
from sparkopt.worker.tables import values_of


def peaks(gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: own.abs().max() for name, own in values_of(gradients).items() if own.numel()}


def check_finite(step: int, loss: float, probes: Mapping[str, Tensor | float]) -> None:
    """Raise if the loss, or any parameter's probe of its gradient, is not finite."""
    faults = [] if math.isfinite(loss) else [f"the loss is {loss}"]
    if layer := next((name for name, probe in probes.items() if not math.isfinite(probe)), None):
        faults.append(f"the gradient of {layer!r} is not finite")
    if faults:
        raise NonFiniteError(
            f"At step {step} {' and '.join(faults)}; lower the learning rate, set "
            "`clip_grad_norm`, or scale the features."
        )
