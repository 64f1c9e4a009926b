import pytest
import torch

from benchmarks.gpu import CASES, TOLERANCE, measure


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", CASES)
def test_cuda_equals_the_cpu(name):
    on_cpu, on_gpu = (measure(CASES[name], torch.device(device))[0] for device in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=TOLERANCE)
