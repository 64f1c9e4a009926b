"""What the TensorBoard and MLflow callbacks have in common."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any


def require_extra(package: str, user: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f'{user} needs {package}: pip install "sparkopt[{package}]"')


def epoch_figures(record: Mapping[str, Any]) -> dict[str, float]:
    """The entries of a history record that are worth a curve."""
    counters = ("epoch", "step", "rows", "val_rows")
    figures = {name: float(value) for name, value in record.items() if name not in counters}
    return figures | {"rows_per_second": record["rows"] / record["seconds"]}
