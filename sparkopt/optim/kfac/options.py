"""K-FAC's hyper-parameters at one step."""

import re
import warnings
from dataclasses import dataclass

from sparkopt.optim.checks import require_choice, require_integer, require_number

PARTS = ("ComputeFactor", "CommunicateFactor", "ComputeInverse", "CommunicateInverse")


@dataclass(frozen=True)
class Options:
    """`KFAC` describes the fields. Steps and epochs count from 0."""

    lr: float
    method: str
    factor_decay: float
    damping: float
    kl_clip: float
    fac_update_freq: int
    kfac_update_freq: int
    batch_averaged: bool
    diag_blocks: int
    diag_warmup: int
    distribute_layer_factors: bool | None
    hook_enabled: bool
    sparse: bool
    sparse_ratio: float
    exclude_parts: str
    gradient_clip: str | None
    factor_init: str
    step: int = 0
    epoch: int | None = None

    @property
    def updates_factors(self) -> bool:
        """Whether this step's passes are recorded and folded into the factors."""
        due = self.step % self.fac_update_freq == 0
        return due and self.hook_enabled and not self.skips("ComputeFactor")

    @property
    def decomposes(self) -> bool:
        return self.step % self.kfac_update_freq == 0 and not self.skips("ComputeInverse")

    @property
    def conv_blocks(self) -> int:
        """How many diagonal blocks of a convolution's factors are kept at this epoch."""
        warming_up = self.epoch is not None and self.epoch < self.diag_warmup
        return 1 if warming_up else self.diag_blocks

    def skips(self, part: str) -> bool:
        return part in self.exclude_parts

    def check(self) -> None:
        """Raise ValueError for a bad value, and warn of a doubtful one."""
        require_number("lr", self.lr)
        require_choice("method", self.method, ("eigen", "inverse"))
        require_number("factor_decay", self.factor_decay, 0, 1, "(]")
        require_number("damping", self.damping, ends="()")
        require_number("kl_clip", self.kl_clip, ends="(]")
        require_integer("fac_update_freq", self.fac_update_freq, 1)
        require_integer("kfac_update_freq", self.kfac_update_freq, 1)
        require_integer("diag_blocks", self.diag_blocks, 1)
        require_integer("diag_warmup", self.diag_warmup, 0)
        require_choice(
            "distribute_layer_factors", self.distribute_layer_factors, (None, True, False)
        )
        require_number("sparse_ratio", self.sparse_ratio, 0, 1, "(]")
        require_choice("gradient_clip", self.gradient_clip, (None, "agc"))
        require_choice("factor_init", self.factor_init, ("damped", "identity", "first_batch"))
        parts = self.exclude_parts
        if not isinstance(parts, str) or re.sub("|".join([*PARTS, r"[\W_]"]), "", parts):
            raise ValueError(f"exclude_parts must be a string of names in {PARTS}, not {parts!r}")

        if self.kfac_update_freq % self.fac_update_freq:
            _warn("kfac_update_freq is no multiple of fac_update_freq, so it finds stale factors")
        if self.diag_blocks > 1:
            _warn("diag_blocks above 1 is a coarser approximation, and may slow convergence")
        if any(map(self.skips, PARTS)):
            _warn("exclude_parts is for profiling only: the gradients will be wrong")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)  # the line that constructs KFAC
