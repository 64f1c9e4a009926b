"""Train a recipe of `conf/claims` as the job would, and score it on rows that it has not seen."""

import logging
import multiprocessing
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from pyspark.sql import SparkSession
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.algorithms import images
from benchmarks.workloads import WORKERS
from sparkopt import Callback
from sparkopt.job.config import Config
from sparkopt.job.models import Architecture, cross_entropy
from sparkopt.job.parsing import load_config
from sparkopt.job.session import spark_session
from sparkopt.job.stored import StoredModel
from sparkopt.job.trainer_setup import make_trainer
from sparkopt.reporting import RunInfo
from sparkopt.tables.preparation.split import Examples
from sparkopt.tables.preparation.text import END_OF_LINE, prepare_text

CLAIMS = Path(__file__).absolute().parents[2] / "conf" / "claims"
_TEST_WORDS = 20_000
Key = TypeVar("Key")


class Outcome(NamedTuple):
    score: float  # on the test rows: the accuracy, or a language model's perplexity
    seconds: float  # without start-up and validation
    model: nn.Module
    optimizer: Optimizer


def recipe(name: str, *settings: str) -> Config:
    """`settings` are as for `--set`."""
    return load_config(Config, str(CLAIMS / f"{name}.toml"), settings)


def fit(config: Config, seed: int, callbacks: Sequence[Callback] = ()) -> Outcome:
    config = replace(config, trainer=replace(config.trainer, seed=seed, progress=False))
    is_text = config.data.task == "language"
    with (_text if is_text else _images)(config) as (examples, outputs, (inputs, labels)):
        architecture = Architecture(str(config.model.name), config.model.options, (), outputs)
        model = architecture.build(seed)
        trainer = make_trainer(config, model, examples, StoredModel(architecture), [*callbacks])
        validation = examples.validation if config.optimizer.name == "ntasgd" else None
        length = config.trainer.epochs, config.trainer.max_steps
        history = trainer.fit(examples.training, validation, length[0], max_steps=length[1]).history
    with torch.no_grad():
        scores = model.eval()(inputs)
    score = cross_entropy(scores, labels).mean().exp() if is_text else scores.argmax(1) == labels
    seconds = sum(record["seconds"] for record in history)
    return Outcome(score.float().mean().item(), seconds, model, trainer.optimizer)


def mean_scores(runs: Mapping[Key, Config], seeds: int) -> dict[Key, float]:
    """For recipes of the local engine. Nothing is timed, so each core takes runs of its own."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(WORKERS, spawn, _start_process, (spawn.Lock(),)) as pool:
        futures = {key: [pool.submit(_score, runs[key], s) for s in range(seeds)] for key in runs}
        means = {}
        for key, of_seeds in futures.items():
            scores = [future.result() for future in of_seeds]
            print(f"  {key}:", *(f"{score:.4f}" for score in scores), flush=True)
            means[key] = statistics.mean(scores)
    return means


def _start_process(lock: Lock) -> None:
    global _reading, _session  # they last as long as the process
    logging.getLogger("sparkopt").setLevel(logging.ERROR)
    os.environ["PYSPARK_SUBMIT_ARGS"] = "--master local[1] pyspark-shell"
    _reading, _session = lock, spark_session()
    _session.__enter__()


def _score(config: Config, seed: int) -> float:
    """One process at a time uses Spark, which the local engine needs only to read the rows."""
    with ExitStack() as turn:

        class EndTurn(Callback):
            def on_fit_start(self, run: RunInfo) -> None:
                turn.close()

        turn.enter_context(_reading)
        return fit(config, seed, [EndTurn()]).score


_Rows = tuple[Examples, int, tuple[Tensor, Tensor]]
"""The rows to train on, the number of classes, and the test rows."""


@contextmanager
def _images(config: Config) -> Iterator[_Rows]:
    read = SparkSession.active().read.parquet
    training, validation = read(str(config.data.path)), read(str(config.data.validation))
    yield Examples(training, validation, 0, ["features"], "label", []), 10, images.read("test")


@contextmanager
def _text(config: Config) -> Iterator[_Rows]:
    """The validation words are the first of their file, and the test words its last."""
    data, length = config.data, config.text.sequence_length
    prepared = prepare_text(SparkSession.active(), str(data.path), data, config.text, seed=0)
    with prepared as (text, examples):
        known = {word: number for number, word in enumerate(text.vocabulary)}
        words = Path(str(data.validation)).read_text().replace("\n", f" {END_OF_LINE} ").split()
        numbers = torch.tensor([known.get(word, 0) for word in words[-_TEST_WORDS:]])
        windows = numbers.unfold(0, length + 1, length)
        yield examples, text.outputs, (windows[:, :-1], windows[:, 1:])
