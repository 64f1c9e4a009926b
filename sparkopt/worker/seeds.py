"""Random draws that depend only on the run's seed, the step and the worker."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seed torch, numpy and Python, since the user's code may draw from any of them."""
    digest = hashlib.blake2s(f"{seed} {step} {rank}".encode(), digest_size=4)
    mixed = int.from_bytes(digest.digest())
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)
    np.random.seed(mixed)
    random.seed(mixed)


@contextmanager
def draws_kept(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, whatever is drawn in a `with` block."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
