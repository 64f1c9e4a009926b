"""What the tests run over: the table of names, and recorded outputs of upstream implementations.

Each file in vectors/ names its source.
"""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from sparkopt.optim.names import OPTIMIZERS

OURS = {name: kind for name, kind in OPTIMIZERS.items() if kind.__module__.startswith("sparkopt")}


def load(*files):
    cases = []
    for file in files:
        content = json.loads((Path(__file__).parent / "vectors" / f"{file}.json").read_text())
        cases += [{**case, "tolerance": content["tolerance"]} for case in content["cases"]]
    return cases


def each_case(*files):
    return pytest.mark.parametrize("case", load(*files), ids=lambda case: case["name"])


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_matches(actual, expected, case):
    assert_close(actual.detach(), double(expected), **case["tolerance"])


def set_grads(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = double(grad)
