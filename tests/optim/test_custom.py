"""Subclasses of LayerwiseOptimizer as a user writes them."""

import pytest
import torch

from sparkopt.optim import LayerwiseOptimizer
from tests.manual import code_blocks

PAGE = "docs/custom-optimizers.md"


def test_the_manuals_example_prints_what_the_manual_shows(capsys):
    exec("\n".join(code_blocks(PAGE, "python")), {})
    assert capsys.readouterr().out == "".join(code_blocks(PAGE, "text"))


def test_a_missing_half_is_named():
    class Unfinished(LayerwiseOptimizer):
        def measure(self):
            return self.new_statistics()

    with pytest.raises(NotImplementedError, match="Unfinished must define apply"):
        Unfinished([torch.ones(1)], {}).step()
