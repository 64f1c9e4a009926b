"""How long steps have been taking."""

import math


class Pace:
    """A smoothed time per step, from which the loop sizes its spans and estimates the time left."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.step_seconds = math.inf
        self._longest_span = 0

    def record(self, steps: int, seconds: float) -> None:
        self.seconds += seconds
        self._longest_span = max(self._longest_span, steps)
        recent = seconds / steps
        # Smoothed, yet quick to forget the slow first step.
        self.step_seconds = (min(self.step_seconds, 2 * recent) + recent) / 2

    def steps_in(self, seconds: float) -> int:
        """At least one, and at most twice as many as have been seen to fit."""
        return max(min(int(seconds / self.step_seconds), 2 * self._longest_span), 1)
