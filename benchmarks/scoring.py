"""`predict` against Spark's own `predict_batch_udf` on numbers, and a pandas UDF on text."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, types
from pyspark.sql.functions import pandas_udf
from torch import Tensor, nn

from benchmarks import ours
from benchmarks.real_jobs import MINILM, paragraphs
from benchmarks.workloads import WIDTHS, Workload, alternate
from sparkopt import predict

_BATCH = 1024


def predict_time(rounds: int) -> Iterator[str]:
    """On the 60,000 training rows. The first round is untimed."""
    workload = Workload()
    for session, start in ours.SESSIONS.items():
        with start() as spark:
            df = spark.read.parquet(*workload.training_files())
            sides = {"ours": partial(predict, batch_size=_BATCH), "peer": _with_udf}
            kept = {"all columns": ["*"], "the label": ["label", "prediction"]}
            model = workload.model()
            runs = {name: partial(_seconds, side, model, df, kept) for name, side in sides.items()}
            alternate(1, **runs)
            found = alternate(rounds, **runs)
        for what, took in found["ours"].items():
            theirs = found["peer"][what]
            yield (
                f"In the {session} session, predict keeping {what}: {took:.2f} and {theirs:.2f} s, "
                f"{took / theirs:.2f}x the time"
            )


def embedding_time(rounds: int) -> Iterator[str]:
    """MiniLM's mean over the tokens of 1,024 paragraphs, after an untimed round on a few."""
    from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding

    model = _MeanPooled(AutoModel.from_pretrained(MINILM)).eval()
    collate = DataCollatorWithPadding(AutoTokenizer.from_pretrained(MINILM))
    sides = {
        "ours": partial(predict, features="input_ids", collate_fn=collate),
        "peer": partial(_with_pandas_udf, collate),
    }
    with ours.SESSIONS["default"]() as spark:
        for count, times in ((16, 1), (1024, rounds)):
            rows = [(ids,) for ids in paragraphs()[:count]]
            df = spark.createDataFrame(rows, "input_ids array<int>")
            kept = {"s": ["*"]}
            runs = {n: partial(_seconds, side, model, df, kept) for n, side in sides.items()}
            took, theirs = (figures["s"] for figures in alternate(times, **runs).values())
    yield f"Embedding paragraphs: {took:.1f} s, {took / theirs:.2f}x a pandas UDF's {theirs:.1f} s"


class _MeanPooled(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states, mask = self.encoder(input_ids, attention_mask)[0], attention_mask[..., None]
        return (states * mask).sum(1) / mask.sum(1)


def _with_pandas_udf(collate: Callable[..., Any], model: nn.Module, df: DataFrame) -> DataFrame:
    broadcast = df.sparkSession.sparkContext.broadcast(model)

    @pandas_udf("array<float>")
    def embed(column: pd.Series) -> pd.Series:
        rows = [{"input_ids": ids.tolist()} for ids in column]
        with torch.inference_mode():
            batches = (collate(rows[start : start + 32]) for start in range(0, len(rows), 32))
            return pd.Series(list(torch.cat([broadcast.value(**x) for x in batches]).numpy()))

    return df.withColumn("prediction", embed("input_ids"))


def _seconds(
    score: Callable[..., DataFrame], model: nn.Module, df: DataFrame, ways: dict[str, list[str]]
) -> dict[str, float]:
    """From the call to the last row, which Spark computes and drops, by the columns it keeps."""
    seconds = {}
    for kept, columns in ways.items():
        start = time.perf_counter()
        score(model, df).select(*columns).write.format("noop").mode("overwrite").save()
        seconds[kept] = time.perf_counter() - start
    return seconds


def _with_udf(model: nn.Module, df: DataFrame) -> DataFrame:
    def load() -> Callable[[np.ndarray], np.ndarray]:
        return torch.inference_mode()(lambda inputs: model(torch.from_numpy(inputs)).numpy())

    udf = predict_batch_udf(
        load,
        return_type=types.ArrayType(types.FloatType()),
        batch_size=_BATCH,
        input_tensor_shapes=[[WIDTHS["0.24M"][0]]],
    )
    return df.withColumn("prediction", udf("features"))
