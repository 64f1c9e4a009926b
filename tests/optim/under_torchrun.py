"""Trains with BMUF, then with K-FAC under DDP, and saves each rank's weights in a folder."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

from sparkopt.optim import BMUF, KFAC


def train(method, rank, size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    replica, steppers = model, [SGD(model.parameters(), 0.1)]
    if method == "bmuf":  # blocks of one step, so that the number of ranks does not matter
        steppers = [BMUF(steppers[0], 0.5, sync_iter=1)]
    else:
        if size > 1:
            replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
        steppers.insert(0, KFAC(replica, fac_update_freq=1, kfac_update_freq=2))
    for _ in range(6):
        model.zero_grad()
        replica(torch.randn(8, 3).double()[rank::size]).square().mean().backward()
        for stepper in steppers:
            stepper.step()
    return model.state_dict()


def train_both(rank=0, size=1):
    return {method: train(method, rank, size) for method in ("bmuf", "kfac")}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    weights = train_both(dist.get_rank(), dist.get_world_size())
    torch.save(weights, Path(sys.argv[1]) / f"{dist.get_rank()}.pt")
    dist.barrier()
    time.sleep(0.5)  # torch 2.3 can deadlock if the group is freed while its threads are busy
    dist.destroy_process_group()
