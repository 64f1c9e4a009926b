"""Time one step of LARS and NovoGrad against timm's Lars and NvNovoGrad.

    pip install --no-deps timm
    python benchmarks/optimizer_steps.py [--rounds 40] [--device cpu]

Both optimizers of a pair step their own copy of the same tensors, in turn, so that a busy machine
slows both alike. Only the step is timed.
"""

import argparse
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparkopt.optim import LARS, NovoGrad

Shape = tuple[int, ...]
Factory = Callable[[list[Tensor]], Optimizer]


def resnet50_shapes() -> list[Shape]:
    convolutions = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3)]
            convolutions.append((4 * width, width, 1, 1))
            if block == 0:
                convolutions.append((4 * width, channels, 1, 1))
            channels = 4 * width
    with_norms = [shape for conv in convolutions for shape in (conv, conv[:1], conv[:1])]
    return [*with_norms, (1000, 2048), (1000,)]


def transformer_shapes() -> list[Shape]:
    """Six encoder layers of width 256 over a vocabulary of 8,000."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, device="meta")
    return [(8000, 256), *[tuple(param.shape) for param in layer.parameters()] * 6]


def load_timm(module: str) -> ModuleType:
    """Import one of timm's optimizer files without timm itself, which needs torchvision."""
    spec = importlib.util.find_spec("timm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the comparison needs timm: pip install --no-deps timm")
    package = sys.modules.setdefault("timm_optim", ModuleType("timm_optim"))
    package.__path__ = [str(Path(spec.origin).parent / "optim")]
    return importlib.import_module(f"timm_optim.{module}")


def pairs() -> dict[str, tuple[Factory, Factory]]:
    """Ours and timm's, set to the same rule as far as their options go."""
    lars: dict[str, Any] = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 5e-4}
    novograd: dict[str, Any] = {"lr": 1e-3, "betas": (0.95, 0.98), "weight_decay": 1e-3}
    paper: dict[str, Any] = {
        "reg_inside_moment": True,
        "bias_correction": False,
        "grad_averaging": False,
    }
    return {
        "LARS": (partial(LARS, **lars), partial(load_timm("lars").Lars, trust_coeff=1.0, **lars)),
        "NovoGrad": (
            partial(NovoGrad, **novograd | paper),
            partial(load_timm("nvnovograd").NvNovoGrad, **novograd),
        ),
    }


def build(factory: Factory, shapes: list[Shape], device: str) -> Optimizer:
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(device) for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(device)
    return factory(params)


def step_ms(optimizer: Optimizer, device: str) -> float:
    started = time.perf_counter()
    optimizer.step()
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return 1000 * (time.perf_counter() - started)


def run(rounds: int = 40, device: str = "cpu") -> list[dict[str, Any]]:
    """One record for each model and optimizer, with median times and their ratio."""
    records = []
    for model, shapes in {
        "ResNet-50": resnet50_shapes(),
        "transformer": transformer_shapes(),
    }.items():
        for name, factories in pairs().items():
            pair = [build(factory, shapes, device) for factory in factories]
            times = [[step_ms(optimizer, device) for optimizer in pair] for _ in range(3 + rounds)]
            ours, theirs = map(statistics.median, zip(*times[3:], strict=True))  # after a warm-up
            records.append(
                {
                    "model": model,
                    "optimizer": name,
                    "tensors": len(shapes),
                    "parameters": sum(torch.Size(shape).numel() for shape in shapes),
                    "threads": torch.get_num_threads(),
                    "sparkopt_ms": ours,
                    "timm_ms": theirs,
                    "speedup": theirs / ours,
                }
            )
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for record in run(arguments.rounds, arguments.device):
        print(
            "{optimizer:9}{model:12}{parameters:>11,} parameters, {threads} thread(s): "
            "{sparkopt_ms:6.1f} ms, timm {timm_ms:6.1f} ms, {speedup:.2f}x".format(**record)
        )


if __name__ == "__main__":
    main()
