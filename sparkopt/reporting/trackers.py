"""What the TensorBoard and MLflow callbacks have in common."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any


def require_extra(package: str, user: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f'{user} needs {package}: pip install "sparkopt[{package}]"')


def figures(record: Mapping[str, Any]) -> dict[str, float]:
    """The entries of a record of an epoch, a validation or a step that are worth a curve."""
    counters = ("epoch", "step", "rows", "val_rows")
    return {name: float(value) for name, value in record.items() if name not in counters}


def epoch_figures(record: Mapping[str, Any]) -> dict[str, float]:
    return figures(record) | {"rows_per_second": record["rows"] / record["seconds"]}


def late_figures(history: Sequence[Mapping[str, Any]], told: Mapping[str, Any]) -> dict[str, float]:
    """What the last epoch gained after it was `told`: the validation that ended the fit."""
    last = history[-1] if history and history[-1]["epoch"] == told.get("epoch") else {}
    return {name: value for name, value in figures(last).items() if name not in told}
