"""The rules of docs/architecture.md that can be read off the source."""

import re

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "sparkopt"
ALGORITHMS_AND_THEIR_STATE = re.compile(
    r"\b(lars|lamb|bmuf|k-?fac|novograd|nt-?asgd|sgd|adamw?|optimizer|block|velocity|momentum"
    r"|factor|curvature|decomposition|residual|average|loss scale)s?\b",
    re.IGNORECASE,
)
# Each package may import only those after it.
LAYERS = [
    "job",
    "ml",
    "tables",
    "training",
    "engines",
    "checkpoint",
    "strategies",
    "worker",
    "optim",
]


def test_only_the_entry_points_are_loose():
    loose = {path.stem for path in PACKAGE.glob("*.py")}
    assert loose == {"__init__", "__main__", "trainer", "inference", "errors"}


def test_no_engine_names_an_algorithm_or_its_state():
    files = list((PACKAGE / "engines").rglob("*.py"))
    assert len(files) > 5
    for path in files:
        words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", path.read_text(encoding="utf-8"))
        assert not ALGORITHMS_AND_THEIR_STATE.findall(words), path


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_one_way(layer):
    above = "|".join(LAYERS[: LAYERS.index(layer)])
    for path in (PACKAGE / layer).rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        assert not re.findall(rf"(?:from|import) sparkopt\.(?:{above})\b", source), path
