"""Small problems, and plain one-process loops to hold `Trainer` to."""

import copy
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from sparkopt import Callback
from sparkopt.data.order import Order

ENGINES = ["rdd", "barrier"]
SCHEMA = "features array<double>, label int"


def make_rows(count=22, seed=0):
    random = np.random.default_rng(seed)
    features = random.normal(size=(count, 4))
    labels = (features[:, 0] > 0).astype(int) + (features[:, 1] > 0.5)
    return list(zip(features.tolist(), labels.tolist(), strict=True))


def frame(spark, rows, schema=SCHEMA):
    """Materialised, so that reading it starts no Python worker."""
    return spark.createDataFrame(spark.sparkContext.parallelize(rows, 2), schema).localCheckpoint()


def mlp(*middle):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 7), *middle, nn.Tanh(), nn.Linear(7, 3)).double()


def wide_mlp():
    """Its gradient has three buckets."""
    torch.manual_seed(1)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    return nn.Sequential(nn.Linear(4, 1024), *hidden, nn.Linear(1024, 3)).double()


def _ranked(df, seed, columns):
    from pyspark.sql import functions as sql

    hashed = df.select(*columns, sql.xxhash64(sql.lit(seed).cast("long"), *columns).alias("h"))
    ranked = sorted(hashed.collect(), key=lambda row: row.h % 2**64)
    return [{name: row[name] for name in columns} for row in ranked]


def _tensors(rows):
    return [torch.from_numpy(np.array([row[name] for row in rows])) for name in rows[0]]


def ranked_rows(df, seed=0, columns=("features", "label")):
    """One tensor for each column, with the rows in the order of their hashes."""
    return _tensors(_ranked(df, seed, columns))


def global_rows(df, batch_size, epochs, seed=0, columns=("features", "label")):
    """For each epoch, its batches as lists of dicts, in the order of lanes."""
    rows = _ranked(df, seed, columns)
    lanes = np.array_split(np.arange(len(rows)), batch_size)
    stored = [rows[lane[k]] for k in range(len(lanes[0])) for lane in lanes if k < len(lane)]
    order = Order(len(stored), batch_size, seed, chunks=1)
    return [
        [[stored[index] for index in step] for step in order.shuffle(epoch, 0, 0, 1)]
        for epoch in range(epochs)
    ]


def global_batches(df, batch_size, epochs, seed=0, columns=("features", "label")):
    """The same, with each batch as one tensor per column."""
    return [
        list(map(_tensors, epoch)) for epoch in global_rows(df, batch_size, epochs, seed, columns)
    ]


def plain_loop(model, optimizer, epochs, loss=F.cross_entropy, before_step=None, after_step=None):
    """Gives each epoch's mean loss."""
    losses = []
    for batches in epochs:
        total = 0.0
        for inputs, *targets in batches:
            optimizer.zero_grad()
            value = loss(model(inputs), *targets)
            value.backward()
            if before_step:
                before_step()
            optimizer.step()
            if after_step:
                after_step()
            total += value.item() * len(inputs)
        losses.append(total / sum(len(batch[0]) for batch in batches))
    return losses


def plain_bmuf(
    model, make_inner, epochs, workers, sync_iter, variant="nesterov", warmup=0, average=False
):
    """BMUF with simulated workers, written from the formulas. Gives the inner optimizers."""
    vector = torch.nn.utils.parameters_to_vector
    replicas = [copy.deepcopy(model) for _ in range(workers)]
    inner = [make_inner(replica) for replica in replicas]
    start, group = vector(model.parameters()).detach(), inner[0].param_groups[0]
    beta = group["betas"][0] if "betas" in group else group.get("momentum", 0)
    velocity, rows, steps, blocks = torch.zeros_like(start), [0] * workers, 0, 0
    for batches in epochs:
        for number, (inputs, labels) in enumerate(batches, 1):
            steps += 1
            for w in range(min(workers, len(inputs))):
                plain_loop(replicas[w], inner[w], [[(inputs[w::workers], labels[w::workers])]])
                rows[w] += len(inputs[w::workers])
            on_time = steps == warmup or (steps > warmup and number % sync_iter == 0)
            if not (on_time or number == len(batches)):
                continue
            shares = [count / sum(rows) for count in rows]
            weights = [vector(replica.parameters()).detach() for replica in replicas]
            if steps <= warmup:
                start = weights[0]
                inner = [make_inner(replica) for replica in replicas] if steps == warmup else inner
            else:
                move = start - sum(s * w for s, w in zip(shares, weights, strict=True))
                blocks += 1
                length = (steps - warmup) / blocks
                stable = 1 + length * (1 - beta) / (2 * beta) if beta else workers
                momentum = 1 - 1 / max(1, min(workers, blocks / 2, stable))
                velocity = momentum * velocity + move
                step = {
                    "classic": velocity,
                    "nesterov": move + momentum * velocity,
                    "fairseq": (1 + momentum) * velocity,
                }
                start = start - step[variant]
            if average:
                for states in zip(*(o.state.values() for o in inner), strict=True):
                    for key in states[0].keys() - {"step"}:
                        mean = sum(s * state[key] for s, state in zip(shares, states, strict=True))
                        for state in states:
                            state[key] = mean.clone()
            for replica in (*replicas, model):
                torch.nn.utils.vector_to_parameters(start.clone(), replica.parameters())
            rows = [0] * workers
    return inner


def assert_same_model(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(
        actual.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance
    )


class Interrupt(Callback):
    """Ends a run as Ctrl-C would, at the first report past `step`."""

    def __init__(self, step):
        self.step = step

    def on_progress(self, progress):
        if progress.step > self.step:
            raise KeyboardInterrupt


class Sabotage(Callback):
    """Once `step` is done, makes one worker act out a fault inside `transform`."""

    def __init__(self, folder, step, fault):
        self.armed, self.fired = Path(folder, "armed"), Path(folder, "fired")
        self.step, self.fault = step, fault

    def on_progress(self, progress):
        if progress.step >= self.step and not self.fired.exists():
            self.armed.touch()

    def transform(self, inputs, training):
        if not training:
            return inputs
        try:
            self.armed.rename(self.fired)
        except FileNotFoundError:
            return inputs
        return self.fault(inputs)


def shares_memory():
    """Whether this process maps a nameless file of the barrier engine's."""
    maps = Path("/proc/self/maps").read_text()
    return "memfd:sparkopt" in maps or "/dev/shm/#" in maps


def kill_worker(_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_executor(inputs):
    """This worker is a child of the pyspark daemon, which is a child of the executor."""
    executor = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
    assert "CoarseGrainedExecutorBackend" in Path(f"/proc/{executor}/cmdline").read_text()
    os.kill(executor, signal.SIGKILL)
    kill_worker(inputs)
