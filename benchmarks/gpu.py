"""Check every optimizer and a worker's local steps on CUDA against the CPU. Needs no Spark.

Run `python -m benchmarks.gpu`. It counts host synchronisations, and times a step on both devices.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload
from sparkopt.data.columns import pack
from sparkopt.data.order import BatchAddress
from sparkopt.data.selection import Selection
from sparkopt.optim import BMUF, KFAC, LARS, NTASGD, NovoGrad
from sparkopt.strategies.exchanges import advance, alone
from sparkopt.strategies.local_steps import Block
from sparkopt.strategies.strategy import Worker
from sparkopt.training.wrappers import BMUFObjects
from sparkopt.worker.optimizer_spec import group_options
from sparkopt.worker.pickling import pack_for_workers
from sparkopt.worker.plan import Plan, Step
from sparkopt.worker.program import Program
from sparkopt.worker.replica import Replica

STEPS, ROWS, TOLERANCE = 20, 128, 1e-7
Case = Callable[[nn.Module, torch.device], Callable[[], object]]  # gives a run of STEPS steps


def _batch() -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(ROWS, 784, generator=generator, dtype=torch.float64)
    return images, torch.randint(10, (ROWS,), generator=generator)


def _plain_loop(make: Callable[[nn.Module], list]) -> Case:
    def prepare(model: nn.Module, device: torch.device) -> Callable[[], None]:
        images, labels = (tensor.to(device) for tensor in _batch())
        optimizers = make(model.to(device))

        def run() -> None:
            for _ in range(STEPS):
                model.zero_grad()
                F.cross_entropy(model(images), labels).backward()
                for optimizer in optimizers:
                    optimizer.step()

        return run

    return prepare


def _triggered(model: nn.Module) -> list:
    optimizer = NTASGD(model.parameters(), lr=0.01, non_monotone_interval=0)
    for metric in (1, 2):
        optimizer.observe(metric)
    return [optimizer]


def _local_steps(model: nn.Module, device: torch.device) -> Callable[[], object]:
    """A BMUF block as a Spark task runs it, from packed Arrow rows."""
    images, labels = _batch()
    columns = {"x": pa.array(list(images.numpy())), "y": pa.array(labels.numpy())}
    packed = pack(columns, np.arange(ROWS), ((784,), ()), Selection.of("x", "y"), "float64")
    bmuf = BMUF(LARS.for_module(model, lr=0.01))
    program = Program(model, F.cross_entropy)
    objects = BMUFObjects(program, bmuf, None)
    plan = Plan(
        0, objects.layout, objects.spec, objects.layout.uncut(1), clip_norm=5.0, synchronous=False
    )
    strategy, state = objects.strategy(plan), objects.state()
    replica = Replica(pack_for_workers(program), plan, device)
    nn.utils.vector_to_parameters(replica.weights, model.parameters())  # as views, to be read
    start = strategy.place(state).model.beside(replica.weights)
    replica.load(start)
    worker = Worker(
        0, replica, start, strategy.open_local(0, replica, state.local(0)), lambda _: packed
    )
    batch, options = BatchAddress(0, 0, 0, ROWS), group_options(bmuf)
    block = Block([Step(n + 1, batch, options) for n in range(STEPS)], bmuf.block_filter(1))
    return lambda: advance(block.train(worker), alone)


CASES: dict[str, Case] = {
    "LARS": _plain_loop(lambda m: [LARS.for_module(m, lr=0.01)]),
    "NovoGrad": _plain_loop(lambda m: [NovoGrad(m.parameters(), lr=0.01)]),
    "NT-ASGD": _plain_loop(_triggered),
    "BMUF": _plain_loop(lambda m: [BMUF(torch.optim.SGD(m.parameters(), 0.01), 0.5, STEPS)]),
    "K-FAC": _plain_loop(
        lambda m: [KFAC(m, 0.01, damping=0.1), torch.optim.SGD(m.parameters(), 0.01)]
    ),
    "local steps": _local_steps,
}


def measure(case: Case, device: torch.device) -> tuple[Tensor, int, float]:
    """The weights after three runs, the second's synchronisations, and the third's ms a step."""
    model, cuda = Workload().model().double(), device.type == "cuda"
    run = case(model, device)
    run()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if cuda:
            torch.cuda.set_sync_debug_mode("warn")
        run()
        if cuda:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize(device)
    start = time.perf_counter()
    run()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()  # waits for the GPU
    milliseconds = 1000 * (time.perf_counter() - start) / STEPS
    return weights, sum("called a synchronizing" in str(w.message) for w in caught), milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", type=torch.device)
    device = parser.parse_args().device
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device here.")
    agreed = True
    for name, case in CASES.items():
        expected, _, cpu_ms = measure(case, torch.device("cpu"))
        weights, waits, ms = measure(case, device)
        error = (weights - expected).abs().max().item()
        agreed &= error < TOLERANCE
        print(f"{name:12} error {error:.1e}  {waits / STEPS} syncs, {ms:.2f} ms (CPU {cpu_ms:.2f})")
    sys.exit(0 if agreed else f"Some weights differ from the CPU's by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
