"""Seeing a run: callbacks on the driver, and the result."""

from sparkopt.reporting.callback import Callback, Progress, RunInfo
from sparkopt.reporting.result import FitResult

__all__ = ["Callback", "FitResult", "Progress", "RunInfo"]
