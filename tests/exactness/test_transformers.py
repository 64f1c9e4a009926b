"""Tiny transformers with their task heads, against a plain loop in float64.

Rows have 0 to 5 labelled tokens, and some answers lie outside their text, so the workers' counts
differ. Losses that transformers takes in float32 limit the agreement.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from sparkopt.model.lengths import check
from tests.exactness.problem import table, twice
from tests.support import assert_same_model

pytestmark = pytest.mark.slow

ROWS, LENGTH, WORDS = 12, 8, 32
_draws = torch.Generator().manual_seed(0)
_numbers = partial(torch.randint, generator=_draws)
IDS = _numbers(4, WORDS, (ROWS, LENGTH))
MASK = (torch.arange(LENGTH) < _numbers(6, LENGTH + 1, (ROWS, 1))).long()
TEXT = {"input_ids": IDS * MASK, "attention_mask": MASK}
TOKENS = IDS.where(torch.arange(LENGTH) < (torch.arange(ROWS)[:, None] % 6), -100)
CLASSES = _numbers(3, (ROWS,))
# All the answers of the second of two workers are outside.
ANSWERS = _numbers(4, (ROWS,)).where(torch.arange(ROWS) % 2 == 0, 99)
PIXELS = {"pixel_values": torch.randn(ROWS, 3, 16, 16, generator=_draws, dtype=torch.float64)}

HEADS = {
    "SequenceClassification": TEXT | {"labels": CLASSES},
    "TokenClassification": TEXT | {"labels": (TOKENS % 3).where(TOKENS > 0, -100)},
    "MaskedLM": TEXT | {"labels": TOKENS},
    "CausalLM": TEXT | {"labels": TOKENS},
    "Seq2SeqLM": TEXT | {"labels": TOKENS},
    "QuestionAnswering": TEXT | {"start_positions": ANSWERS, "end_positions": ANSWERS + 1},
    "PreTraining": TEXT | {"labels": TOKENS, "next_sentence_label": CLASSES % 2},
    "ImageClassification": PIXELS | {"labels": CLASSES},
}
ENCODER = ["SequenceClassification", "TokenClassification", "MaskedLM", "QuestionAnswering"]
DECODER = ["CausalLM", "SequenceClassification"]
ARCHITECTURES = {
    "bert": [*ENCODER, "PreTraining"],
    **dict.fromkeys(["roberta", "distilbert", "albert", "electra", "mpnet"], ENCODER),
    **dict.fromkeys(["deberta-v2", "modernbert", "xlm-roberta", "roformer"], ENCODER),
    **dict.fromkeys(["gpt2", "gpt_neox", "opt", "bloom", "llama", "mistral"], DECODER),
    **dict.fromkeys(["qwen2", "gemma", "phi", "falcon", "mixtral"], DECODER),
    **{name: ["Seq2SeqLM"] for name in ("t5", "bart", "marian", "pegasus")},
    **{name: ["ImageClassification"] for name in ("vit", "convnext", "beit")},
}
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], 16),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "ffn_dim", "d_ff", "ffn_hidden_size"], 16),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "pooler_hidden_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["vocab_size", "decoder_vocab_size", "max_position_embeddings"], WORDS),
    **{"head_dim": 8, "d_kv": 8, "image_size": 16, "patch_size": 4, "num_local_experts": 3},
    **{"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
}


def tiny(architecture, head, **options):
    import transformers

    defaults = transformers.AutoConfig.for_model(architecture)
    stored = defaults.to_dict()
    names = {defaults.attribute_map.get(name, name): size for name, size in SIZES.items()}
    settings = {name: size for name, size in names.items() if name in stored}
    settings |= {name: 0.0 for name, x in stored.items() if "drop" in name and type(x) is float}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings |= {"decoder_start_token_id": 1, "num_labels": 2 if "Answer" in head else 3}
    config = transformers.AutoConfig.for_model(architecture, **settings, **options)
    auto = getattr(transformers, f"AutoModelFor{head}")
    eager = {"experts_implementation": "eager"} if architecture == "mixtral" else {}
    return auto.from_config(config, **eager).double().train()


def assert_plain_loop(
    fit, build, inputs, loss_of=lambda model, inputs: model(**inputs).loss, **options
):
    model, expected = twice(build)
    ours, theirs = (
        torch.optim.SGD([p for p in m.parameters() if p.requires_grad], 0.05)
        for m in (model, expected)
    )
    for _ in range(2):
        theirs.zero_grad()
        loss_of(expected, inputs).backward()
        theirs.step()
    rows, features = table(IDS, CLASSES, **inputs), {k: k for k in inputs}
    result = fit(model, None, ours, rows, rows, 2, features=features, label=None, **options)
    assert_same_model(model, expected, 2e-6)
    return result.history[-1]["val_loss"], expected.eval()


@pytest.mark.parametrize(
    ("architecture", "head"), [(a, head) for a, heads in ARCHITECTURES.items() for head in heads]
)
def test_a_task_head_gives_the_plain_loops_model(fit, heard, architecture, head):
    build, inputs = partial(tiny, architecture, head), HEADS[head]
    loss, expected = assert_plain_loop(fit, build, inputs, micro_batch_size=4)
    assert loss == pytest.approx(expected(**inputs).loss.item(), 1e-5)
    assert heard() == []


@pytest.mark.parametrize(
    ("architecture", "head"),
    [(a, head) for a, heads in ARCHITECTURES.items() for head in heads if "Image" not in head],
)
def test_and_so_it_does_in_passes_by_length(fit, monkeypatch, architecture, head):
    """These models are too small to gain, so a pass is made to cost nothing."""
    for name in ("_FEWEST_WEIGHTS", "_FLOPS_A_WEIGHT", "_FLOPS_AN_OPERATOR"):
        monkeypatch.setattr(check, name, 0)
    findings, find = [], check._check
    monkeypatch.setattr(check, "_check", lambda *a: findings.append(find(*a)) or findings[-1])

    def widened(name, tensor):
        padding = -100 if name == "labels" else 0
        return F.pad(tensor, (0, 20), value=padding) if tensor.dim() == 2 else tensor

    tokens = TOKENS.where(MASK > 0, -100)
    inputs = {k: widened(k, tokens if v is TOKENS else v) for k, v in HEADS[head].items()}
    assert_plain_loop(fit, partial(tiny, architecture, head), inputs, transform=dict)
    stays_whole = "Answer" in head  # whose softmax runs over the padding
    assert any(found.fills for found in findings[:2]) != stays_whole


@pytest.mark.parametrize("engine", ["rdd", "barrier", "dataframe"])
def test_pre_training_on_spark(fit):
    assert_plain_loop(fit, partial(tiny, "bert", "PreTraining"), HEADS["PreTraining"])


@pytest.mark.parametrize("method", ["LoraConfig", "IA3Config", "PromptTuningConfig"])
@pytest.mark.parametrize(("architecture", "task"), [("llama", "CAUSAL_LM"), ("t5", "SEQ_2_SEQ_LM")])
def test_peft(fit, method, architecture, task):
    import peft

    head = "CausalLM" if task == "CAUSAL_LM" else "Seq2SeqLM"
    options = {"num_virtual_tokens": 2} if method == "PromptTuningConfig" else {}

    def build():
        config = getattr(peft, method)(task_type=task, **options)
        return peft.get_peft_model(tiny(architecture, head), config).double().train()

    assert_plain_loop(fit, build, HEADS[head], num_workers=3)


def test_a_balancing_loss_is_per_worker(fit):
    inputs = HEADS["CausalLM"] | {"labels": IDS}

    def by_hand(model, inputs):
        return sum(model(**{k: v[r::2] for k, v in inputs.items()}).loss for r in range(2)) / 2

    options = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    assert_plain_loop(fit, partial(tiny, "mixtral", "CausalLM", **options), inputs, by_hand)


class Pairs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = tiny("bert", "MaskedLM").bert

    def forward(self, queries, passages):
        return [self.encoder(ids).last_hidden_state.mean(1) for ids in (queries, passages)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 5, "micro_batch_size": 2}])
def test_sentence_transformers_ranking_loss(fit, options):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    ranking = MultipleNegativesRankingLoss(None).compute_loss_from_embeddings
    (model, expected), pairs = twice(Pairs), {"queries": IDS, "passages": IDS.flip(1) // 2}
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.05) for m in (model, expected))
    ranking(expected(**pairs), None).backward()
    theirs.step()
    reading = {"features": {name: name for name in pairs}, "label": None}
    fit(model, ranking, ours, table(IDS, CLASSES, **pairs), epochs=1, **reading, **options)
    assert_same_model(model, expected)
