import os
import socket
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.optim import under_torchrun
from tests.optim.conftest import LOOPBACK


@pytest.mark.slow
def test_two_ranks_equal_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *address, under_torchrun.__file__, str(tmp_path)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK},
        check=True,
        timeout=180,
    )
    expected = under_torchrun.train_both()
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        assert_close(found, expected, rtol=1e-9, atol=1e-12)
