"""Language models that the workers build, and the files that transformers and PEFT load of them."""

import re
from functools import partial

import pyarrow as pa
import pytest
import torch

from sparkopt import Trainer
from sparkopt.job.cli import main
from sparkopt.params.blocks import find_blocks
from tests import without_spark
from tests.support import frame, global_rows

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
pytestmark = pytest.mark.slow
TOKENS = torch.arange(12).view(2, 6)


def llama(is_tied=False):
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2, "vocab_size": 13}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=is_tied, **sizes)
    return transformers.LlamaForCausalLM(config).double()


def build(folder, has_adapter):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float64)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    return model.train()


def collate(rows):
    ids = [torch.tensor(row["ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)


@pytest.mark.parametrize(
    ("shards", "has_adapter", "is_tied"),
    [(False, True, False), (True, True, True), (True, False, False), (True, False, True)],
)
def test_an_export_gives_the_plain_loops_logits(spark, tmp_path, shards, has_adapter, is_tied):
    if shards and torch.__version__ < "2.13":
        pytest.skip("shard_model needs torch 2.13")
    base, run, output = (str(tmp_path / name) for name in ("base", "run", "export"))
    llama(is_tied).save_pretrained(base)
    df = frame(
        spark, [([n * k % 13 for k in range(2 + n % 5)],) for n in range(15)], "ids array<int>"
    )
    options = {"features": "ids", "label": None, "collate_fn": collate, "micro_batch_size": 2}
    options |= {"batch_size": 7, "num_workers": 3, "shard_model": shards, "checkpoint_dir": run}
    Trainer(partial(build, base, has_adapter), None, sgd, **options).fit(df, df)

    torch.manual_seed(0)
    optimizer = sgd(expected := build(base, has_adapter))
    for rows in global_rows(df, 7, 1, columns=("ids",))[0]:
        optimizer.zero_grad()
        expected(**collate(rows)).loss.backward()
        optimizer.step()
    assert main(["export", run, "--output", output, "--max-file-gb", "1e-5"]) == 0
    kind = peft.AutoPeftModelForCausalLM if has_adapter else transformers.AutoModelForCausalLM
    found = kind.from_pretrained(output, torch_dtype=torch.float64)
    logits, untrained = expected.eval()(TOKENS).logits, build(base, False)(TOKENS).logits
    # transformers computes its loss in float32.
    torch.testing.assert_close(found(TOKENS).logits, logits, rtol=0, atol=1e-5)
    assert (untrained - logits).abs().max() > 1e-3


def test_a_compiled_model_is_exported_under_its_own_names(tmp_path):
    model = torch.compile(inner := llama(), backend="eager")
    rows = pa.table({"ids": [[1, 2, 3], [4, 5, 6]]})
    options = {"features": "ids", "label": None, "collate_fn": collate, "num_workers": 1}
    without_spark.fit(Trainer(model, None, sgd, checkpoint_dir=tmp_path / "run", **options), rows)
    assert main(["export", str(tmp_path / "run"), "--output", str(tmp_path)]) == 0
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype=torch.float64)
    torch.testing.assert_close(found.state_dict(), inner.state_dict())


def test_an_adapter_with_a_frozen_half_is_not_exported_as_whole(tmp_path, capsys):
    def half_frozen():
        model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_B" in name)
        return model

    rows = pa.table({"ids": [[1, 2, 3], [4, 5, 6]]})
    options = {"features": "ids", "label": None, "collate_fn": collate, "num_workers": 1}
    without_spark.fit(Trainer(half_frozen, None, sgd, checkpoint_dir=tmp_path, **options), rows)
    assert main(["export", str(tmp_path), "--output", str(tmp_path / "out")]) == 0
    assert re.search("nothing for from_pretrained.*lora_A", capsys.readouterr().out)
    assert not list(tmp_path.glob("out/adapter*"))


@pytest.mark.parametrize("is_tied", [False, True])
def test_blocks_are_the_layers_and_the_embeddings_that_are_not_tied(is_tied):
    model = llama(is_tied)
    embeddings = [] if is_tied else [model.model.embed_tokens, model.lm_head]
    assert set(find_blocks(model)) == {*model.model.layers, *embeddings, model}
