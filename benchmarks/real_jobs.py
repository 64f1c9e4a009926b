"""A text model and a recommender, with the rows, collator and optimizers of both sides."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer, SparseAdam

from benchmarks.workloads import DATA

Row = dict[str, Any]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WIKITEXT = DATA.with_name("wikitext-2.valid.txt")


@cache
def paragraphs() -> list[list[int]]:
    """Those of WikiText-2's validation text, as up to 384 tokens each, in a fixed random order."""
    from transformers import AutoTokenizer

    lines = map(str.strip, WIKITEXT.read_text(encoding="utf-8").splitlines())
    texts = [line for line in lines if line and not line.startswith("=")]
    texts = np.random.default_rng(0).permutation(texts).tolist()
    return AutoTokenizer.from_pretrained(MINILM)(texts, truncation=True, max_length=384).input_ids


@dataclass(frozen=True)
class Text:
    """MiniLM as a classifier, or a GPT-2 of four layers of width 256, on paragraphs."""

    causal: bool = False
    grouped: bool = False  # each batch has rows of one length, as from a perfect `group_by_length`
    batch_size: int = 32
    steps: int = 4  # in an epoch
    epochs: int = 2
    loss, padded = None, False

    @property
    def schema(self) -> str:
        return "input_ids array<int>" + ("" if self.causal else ", label int")

    def rows(self) -> list[Row]:
        tokens = paragraphs()[: self.batch_size * self.steps]
        if self.grouped:  # a batch from the middle of each quantile of the lengths
            ordered, size = sorted(paragraphs(), key=len), self.batch_size
            starts = (np.arange(self.steps) + 0.5) * len(ordered) / self.steps - size / 2
            tokens = [ids for start in starts.astype(int) for ids in ordered[start : start + size]]
        return [{"input_ids": x} | ({} if self.causal else {"label": x[1] % 4}) for x in tokens]

    def model(self) -> nn.Module:
        from transformers import AutoModelForSequenceClassification, GPT2Config, GPT2LMHeadModel

        if self.causal:
            sizes = {"vocab_size": 30522, "n_positions": 384, "n_embd": 256, "n_layer": 4}
            tokens = {"bos_token_id": 101, "eos_token_id": 102}
            return GPT2LMHeadModel(GPT2Config(**sizes, **tokens, n_head=4, use_cache=False))
        return AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=4).train()

    def optimizers(self, model: nn.Module) -> list[Optimizer]:
        return [AdamW(model.parameters(), lr=2e-5, fused=True)]

    def collator(self) -> Callable[[list[Row]], Any]:
        from transformers import (
            AutoTokenizer,
            DataCollatorForLanguageModeling,
            DataCollatorWithPadding,
        )

        tokenizer = AutoTokenizer.from_pretrained(MINILM)
        if self.causal:
            return DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return DataCollatorWithPadding(tokenizer)


class TwoTowers(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.items = nn.Embedding(items, 32, padding_idx=0, sparse=True)
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)) for _ in range(2)
        )

    def forward(self, history: Tensor, item: Tensor) -> Tensor:
        taste = self.items(history).sum(1) / (history > 0).sum(1, keepdim=True)
        return (self.towers[0](taste) * self.towers[1](self.items(item))).sum(1)


@dataclass(frozen=True)
class Recommender:
    """Histories of 1 to 20 items. They are drawn evenly, so a step touches the most rows."""

    items: int = 1_000_000
    padded: bool = False  # with no collator: by `pad` on our side, and beforehand on the peer's
    batch_size: int = 512
    steps: int = 100
    epochs: int = 4
    grouped = False
    schema = "history array<long>, item long, label float"
    loss = staticmethod(F.binary_cross_entropy_with_logits)

    def rows(self) -> list[Row]:
        random = np.random.default_rng(0)
        lengths = random.integers(2, 22, self.batch_size * self.steps).tolist()
        seen = (random.integers(1, self.items, length).tolist() for length in lengths)
        return [
            {"history": items[1:], "item": items[0], "label": items[0] % 2 / 1} for items in seen
        ]

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return TwoTowers(self.items)

    def optimizers(self, model: Any) -> list[Optimizer]:
        return [SparseAdam(model.items.parameters()), AdamW(model.towers.parameters(), fused=True)]

    def collator(self) -> Callable[[list[Row]], Any]:
        return _collate_histories


def _collate_histories(rows: list[Row]) -> tuple[dict[str, Tensor], Tensor]:
    longest = max(len(row["history"]) for row in rows)
    history = [row["history"] + [0] * (longest - len(row["history"])) for row in rows]
    inputs = {"history": torch.tensor(history), "item": torch.tensor([row["item"] for row in rows])}
    return inputs, torch.tensor([row["label"] for row in rows])
