"""Stepwise changes to K-FAC's damping and update intervals."""

from collections.abc import Iterable
from typing import Any

from sparkopt.optim.checks import require_integer, require_number
from sparkopt.optim.kfac.preconditioner import KFAC

_INTERVALS = ("fac_update_freq", "kfac_update_freq")


class KFACScheduler:
    """Changes K-FAC's damping and update intervals at chosen epochs.

    The damping is multiplied by `damping_alpha` at each epoch in `damping_schedule`, and both
    intervals by `update_freq_alpha` at each epoch in `update_freq_schedule`. Epochs count from 0.
    Intervals are rounded down, but never below 1.

    Example:
        >>> from sparkopt.optim import KFAC
        >>> kfac = KFAC(nn.Linear(2, 1), damping=0.04)
        >>> scheduler = KFACScheduler(kfac, damping_alpha=0.5, damping_schedule=[1, 3])
        >>> for epoch in range(4):
        ...     print(epoch, kfac.param_groups[0]["damping"])
        ...     scheduler.step()
        0 0.04
        1 0.02
        2 0.02
        3 0.01
    """

    def __init__(
        self,
        kfac: KFAC,
        damping_alpha: float = 1.0,
        damping_schedule: Iterable[int] | None = None,
        update_freq_alpha: float = 1.0,
        update_freq_schedule: Iterable[int] | None = None,
        start_epoch: int = 0,
    ) -> None:
        if not isinstance(kfac, KFAC):
            raise ValueError(f"KFACScheduler schedules a KFAC, not a {type(kfac).__name__}")
        require_number("damping_alpha", damping_alpha, ends="()")
        require_number("update_freq_alpha", update_freq_alpha, ends="()")
        require_integer("start_epoch", start_epoch, 0)
        self.kfac = kfac
        self.damping_alpha = damping_alpha
        self.damping_schedule = _epochs("damping_schedule", damping_schedule)
        self.update_freq_alpha = update_freq_alpha
        self.update_freq_schedule = _epochs("update_freq_schedule", update_freq_schedule)
        # Kept in the group like torch's initial_lr, so that a resumed run does not decay twice.
        group = kfac.param_groups[0]
        self.base = {
            name: group.setdefault(f"initial_{name}", group[name])
            for name in ("damping", *_INTERVALS)
        }
        self.epoch = start_epoch
        self.step(start_epoch)

    def step(self, epoch: int | None = None) -> None:
        """Set the values of `epoch`, or else of the next one."""
        if epoch is not None:
            require_integer("epoch", epoch, 0)
        self.epoch = self.epoch + 1 if epoch is None else epoch
        group = self.kfac.param_groups[0]
        decay = self.damping_alpha ** self._passed(self.damping_schedule)
        group["damping"] = self.base["damping"] * decay
        stretch = self.update_freq_alpha ** self._passed(self.update_freq_schedule)
        for name in _INTERVALS:
            group[name] = max(1, int(self.base[name] * stretch))

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "kfac"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)
        self.step(self.epoch)

    def _passed(self, schedule: list[int]) -> int:
        return sum(epoch <= self.epoch for epoch in schedule)


def _epochs(name: str, schedule: Iterable[int] | None) -> list[int]:
    if schedule is not None and not isinstance(schedule, Iterable):
        raise ValueError(f"{name} must be a list of epochs, not {schedule!r}")
    epochs = [] if schedule is None else list(schedule)
    for epoch in epochs:
        require_integer(f"an epoch of {name}", epoch, 0)
    return epochs
