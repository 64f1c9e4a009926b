"""The code blocks of the README and the docs, for the tests that run them."""

import re

from tests.conftest import ROOT


def code_blocks(page, language):
    pattern = rf"^```{language}\n(.*?)^```$"
    return re.findall(pattern, (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
