"""Language models that the workers build, in a session with Spark's default settings.

The Llama has 16 layers of width 1,024, which take 1,034 MiB, and random weights. Peaks are of
resident memory, mapped files included, less those of the same run on a tiny Llama.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pyspark.sql import DataFrame, SparkSession
from torch import nn

from benchmarks import ours, peer
from benchmarks.real_jobs import WIKITEXT
from benchmarks.scaling import python_memory
from benchmarks.workloads import DATA, alternate
from sparkopt import Callback, Trainer, predict
from tests.support import global_rows

_WORKERS, _TOKENS, _STEPS = 4, 64, 6  # each worker has one row in a step
_GPT2 = "openai-community/gpt2"


def _saved_llama(size: str) -> Path:
    from transformers import LlamaConfig, LlamaForCausalLM

    if not (folder := DATA.with_name(f"llama-{size}")).is_dir():
        width, vocabulary = (1024, 32000) if size == "large" else (32, 100)
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4}
        config = LlamaConfig(
            vocab_size=vocabulary, num_hidden_layers=16, num_attention_heads=8, **sizes
        )
        LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def _build(name: str | Path, has_adapter: bool) -> nn.Module:
    """Without dropout, so that a plain loop can be compared."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    is_gpt2 = name == _GPT2
    model: Any = AutoModelForCausalLM.from_pretrained(name, **dropouts if is_gpt2 else {})
    model.config.use_cache = False
    if has_adapter:
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=is_gpt2)
        )
    return model.train()


def _adamw(model: nn.Module, lr: float = 1e-5) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr, fused=True)


def _random_rows() -> DataFrame:
    tokens = f"transform(sequence(1, {_TOKENS}), at -> pmod(hash(id, at), 100)) AS ids"
    return SparkSession.active().range(_WORKERS).selectExpr(tokens)


def _trainer(build: Any, folder: str, optimizer: Any = _adamw, **more: Any) -> Trainer:
    options = {"batch_size": _WORKERS, "num_workers": _WORKERS, "progress": False} | more
    columns = {"features": {"input_ids": "ids"}, "label": "ids"}
    return Trainer(build, None, optimizer, checkpoint_dir=folder, **columns | options)


def _counted(log: str, build: Any) -> nn.Module:
    with Path(log).open("a") as file:
        print(os.getpid(), file=file)
    return build()


class _HostMemory(Callback):
    """Of all Python workers together. Files that they map are left out, since they share them."""

    most = 0.0

    def on_steps(self, records: list[dict[str, Any]]) -> None:
        self.most = max(self.most, python_memory("RssAnon")["workers"])


def _peaks(size: str, options: dict[str, Any]) -> dict[str, float]:
    """Two steps and a checkpoint, then a resume, two more steps, and a prediction."""
    df, build = _random_rows(), partial(_build, _saved_llama(size), not options.get("shard_model"))
    with tempfile.TemporaryDirectory() as folder:
        counted = partial(_counted, log := f"{folder}/builds", build)
        options = options | {"callbacks": [host := _HostMemory()]}
        for steps in (2, 4):
            _trainer(counted, f"{folder}/run", **options).fit(df, df, max_steps=steps)
        peaks = python_memory("VmHWM") | {"builds": len(Path(log).read_text().split()) / 2}
        peaks["host"] = host.most
        predict(build, df.coalesce(1), f"{folder}/run", features={"input_ids": "ids"}).schema  # noqa: B018
    return peaks | {"driver": python_memory("VmHWM")["driver"]}


def _in_new_process(function: str, *arguments: Any) -> dict[str, float]:
    for size in ("tiny", "large"):  # here, so that making them adds to no peak
        _saved_llama(size)
    session = {"PYSPARK_SUBMIT_ARGS": f"--master local[{_WORKERS}] pyspark-shell"}
    command = [sys.executable, "-m", __name__, function, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | session).splitlines()[-1])


def _in_models(mebibytes: float) -> float:
    files = _saved_llama("large").glob("*.safetensors")
    return mebibytes * 2**20 / sum(file.stat().st_size for file in files)


def _memory(name: str, **options: Any) -> str:
    bare, large = (_in_new_process("_peaks", size, options) for size in ("tiny", "large"))
    above = {who: _in_models(large[who] - bare[who]) for who in large}
    return (
        f"{name}: the driver peaks at {above['driver']:.2f} S above {bare['driver']:.0f} MiB, a "
        f"worker at {above['worker']:.2f} S above {bare['worker']:.0f}; {large['builds']:g} builds "
        f"a fit; all workers have {above['host']:.2f} S beside mapped files"
    )


def lora_memory(_: int) -> Iterator[str]:
    for engine in ("barrier", "rdd"):
        yield _memory(f"LoRA on {engine}", engine=engine)


def sharded_memory(_: int) -> Iterator[str]:
    yield _memory("Full tuning with AdamW", shard_model=True)


def _scoring(size: str) -> dict[str, float]:
    model = _build(_saved_llama(size), has_adapter=False)
    scored = predict(model, _random_rows().coalesce(2), features={"input_ids": "ids"})
    return {"rows": len(scored.select("prediction.logits").collect())} | python_memory("VmHWM")


def scoring_memory(_: int) -> Iterator[str]:
    """The model is built on the driver, and is larger than the JVM's heap."""
    bare, large = (_in_new_process("_scoring", size) for size in ("tiny", "large"))
    above = (f"{who} {_in_models(large[who] - bare[who]):.2f} S" for who in ("driver", "worker"))
    yield f"predict with a ready-made Llama: {large['rows']} rows; peaks of {', '.join(above)}"


def _our_step() -> dict[str, float]:
    build = partial(_build, _saved_llama("large"), False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(build, folder, shard_model=True, checkpoint_interval=1e9)
        return {"ms": ours.step_ms(trainer.fit(_random_rows(), epochs=_STEPS))}


def _peers_step() -> dict[str, float]:
    return peer.on_ranks(_with_fully_shard, [(_saved_llama("large"),)], _WORKERS)[0]


def _with_fully_shard(folder: Path) -> dict[str, float]:
    """With the same blocks, as torchtitan has them too."""
    from torch.distributed.fsdp import fully_shard

    model: Any = _build(folder, has_adapter=False)
    for block in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
        fully_shard(block)
    optimizer, draws = _adamw(model), torch.Generator().manual_seed(dist.get_rank())
    ids = torch.randint(100, (1, _TOKENS), generator=draws)

    def step() -> None:
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()

    return {"ms": peer.step_ms(step, _STEPS, 1)}


def sharded_steps(rounds: int) -> Iterator[str]:
    """The median of the steps after the first. The four workers share the machine's cores."""
    runs = {side: partial(_in_new_process, side) for side in ("_our_step", "_peers_step")}
    took, theirs = (figures["ms"] for figures in alternate(rounds, **runs).values())
    yield f"Fully sharded step: {took:.0f} ms, {took / theirs:.2f}x fully_shard's {theirs:.0f} ms"


def _tuning(has_adapter: bool) -> dict[str, float]:
    """Eight steps on eight passages each, which the plain loop takes in the same order."""
    from transformers import AutoTokenizer

    text = WIKITEXT.read_text(encoding="utf-8")[:60_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(_GPT2)(text, verbose=False).input_ids)
    training, held_out = tokens[: 80 * _TOKENS].view(80, _TOKENS).split(64)
    frame = partial(SparkSession.active().createDataFrame, schema="ids array<int>")
    df, validation = (frame([(row,) for row in part.tolist()]) for part in (training, held_out))
    build = partial(_build, _GPT2, has_adapter)
    make = partial(_adamw, lr=2e-3 if has_adapter else 5e-5)

    def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
        ids = torch.tensor([row["ids"] for row in rows])
        return {"input_ids": ids, "labels": ids}

    with tempfile.TemporaryDirectory() as folder:
        options = {"features": "ids", "label": None, "collate_fn": collate, "batch_size": 8}
        trainer = _trainer(
            build, folder, make, shard_model=not has_adapter, **options, num_workers=2
        )
        found = trainer.fit(df, validation).validations[-1]["val_loss"]

    torch.manual_seed(0)
    optimizer = make(model := build())
    evaluate = torch.no_grad()(lambda: model(input_ids=held_out, labels=held_out).loss.item())
    before = evaluate()
    for rows in global_rows(df, 8, 1, columns=("ids",))[0]:
        optimizer.zero_grad()
        model(**collate(rows)).loss.backward()
        optimizer.step()
    return {"before": before, "ours": found, "plain": evaluate()}


def pretrained_tuning(_: int) -> Iterator[str]:
    for name, has_adapter in (("with LoRA", True), ("fully sharded", False)):
        yield (
            "GPT-2 {name}: the validation loss falls from {before:.4f} to {ours:.4f}, and in a "
            "plain loop to {plain:.4f}"
        ).format(name=name, **_in_new_process("_tuning", has_adapter))


if __name__ == "__main__":
    with ours.SESSIONS["default"]():
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
