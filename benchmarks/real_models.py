"""Steady steps of a text model and a recommender, against DDP under TorchDistributor."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import torch
import torch.distributed as dist
from pyspark.sql import SparkSession
from torch.nn.parallel import DistributedDataParallel

from benchmarks import ours, peer
from benchmarks.real_jobs import Recommender, Text
from benchmarks.workloads import WORKERS, alternate
from sparkopt import Trainer
from sparkopt.job.session import spark_session

Job = Text | Recommender


def _ours(job: Job, engine: str = "barrier") -> float:
    model, rows = job.model(), pa.Table.from_pylist(job.rows())
    features = [name for name in rows.column_names if name != "label"]
    reading: dict[str, Any] = {"features": features, "collate_fn": job.collator()}
    if job.padded:
        reading = {"features": {name: name for name in features}, "pad": {"history": 0}}
    if "label" not in rows.column_names:
        reading["label"] = None
    trainer = Trainer(
        *(model, job.loss, job.optimizers(model)),
        batch_size=job.batch_size,
        num_workers=WORKERS,
        engine=engine,
        checkpoint_interval=sys.maxsize,
        progress=False,
        **reading,
    )
    df = SparkSession.active().createDataFrame(rows, job.schema)
    return ours.step_ms(trainer.fit(df, epochs=job.epochs))


def _ddp(job: Job) -> float:
    """Each rank holds its rows in memory, as the collator takes them or as padded tensors."""
    module, collate, rows = job.model(), job.collator(), job.rows()[dist.get_rank() :: WORKERS]
    model = DistributedDataParallel(module, gradient_as_bucket_view=True, static_graph=True)
    optimizers, columns = job.optimizers(module), collate(rows) if job.padded else ()

    def loss_of(chosen: torch.Tensor) -> torch.Tensor:
        if job.loss is None:
            return model(**collate([rows[index] for index in chosen.tolist()])).loss
        if job.padded:
            inputs, target = {k: v[chosen] for k, v in columns[0].items()}, columns[1][chosen]
        else:
            inputs, target = collate([rows[index] for index in chosen.tolist()])
        return job.loss(model(**inputs), target)

    def epoch() -> None:
        order = torch.arange if job.grouped else torch.randperm
        for chosen in order(len(rows)).split(job.batch_size // WORKERS):
            module.zero_grad()
            loss_of(chosen).backward()
            for optimizer in optimizers:
                optimizer.step()

    return peer.step_ms(epoch, job.epochs, job.steps)


def _beside_ddp(rounds: int, jobs: dict[str, Job]) -> Iterator[str]:
    def run_peer() -> dict[str, float]:
        return dict(zip(jobs, peer.on_ranks(_ddp, [(job,) for job in jobs.values()]), strict=True))

    with spark_session():
        found = alternate(
            rounds, peer=run_peer, ours=lambda: {n: _ours(j) for n, j in jobs.items()}
        )
    for name in jobs:
        ms, theirs = found["ours"][name], found["peer"][name]
        yield f"Step, {name}: {ms:.1f} ms, {ms / theirs:.2f}x DDP's {theirs:.1f} ms"


def text_steps(rounds: int) -> Iterator[str]:
    """The grouped batches have other rows, so their time is scaled to as many tokens."""

    def tokens(job: Text) -> int:
        return sum(len(row["input_ids"]) for row in job.rows())

    def run_peer(job: Text) -> dict[str, float]:
        grouped = replace(job, grouped=True)
        padded_ms, grouped_ms = peer.on_ranks(_ddp, [(job,), (grouped,)])
        return {"padded": padded_ms, "grouped": grouped_ms * tokens(job) / tokens(grouped)}

    def run_ours(job: Text) -> dict[str, float]:
        return {"ms": _ours(job)}

    for name, job in {"MiniLM": Text(), "small GPT-2": Text(causal=True)}.items():
        with spark_session():
            found = alternate(rounds, peer=partial(run_peer, job), ours=partial(run_ours, job))
        ms, (padded, grouped) = found["ours"]["ms"], found["peer"].values()
        yield (
            f"Step, {name}: {ms:.0f} ms, {ms / padded:.2f}x DDP's {padded:.0f} ms, and "
            f"{ms / grouped:.2f}x its {grouped:.0f} ms with batches grouped by length"
        )


def recommender_steps(rounds: int) -> Iterator[str]:
    jobs: dict[str, Job] = {"recommender": Recommender(), "with `pad`": Recommender(padded=True)}
    return _beside_ddp(rounds, jobs)


def table_tenfold(rounds: int) -> Iterator[str]:
    """The rdd engine gets smaller tables, since its step moves all of one."""

    def step(engine: str, job: Job) -> dict[str, float]:
        return {"step_ms": _ours(job, engine)}

    for engine, items, length in (
        ("barrier", 10**6, {}),
        ("rdd", 10**5, {"steps": 2, "epochs": 2}),
    ):
        jobs = {f"{n:,}": Recommender(n, padded=True, **length) for n in (items, 10 * items)}
        with spark_session():
            found = alternate(rounds, **{n: partial(step, engine, job) for n, job in jobs.items()})
        (few, small), (many, large) = ((n, figures["step_ms"]) for n, figures in found.items())
        yield f"{engine}, {few} rows: {small:.1f} ms; {many}: {large:.1f} ms, {large / small:.2f}x"
