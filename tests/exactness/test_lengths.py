"""Passes by length give the plain loop's result, or the batches stay whole."""

import os
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from sparkopt import Callback, Trainer, all_gather
from sparkopt.data.selection import Selection
from sparkopt.data.tensors import Batch
from sparkopt.model.lengths.balancing import assign
from sparkopt.model.lengths.passes import by_length
from sparkopt.optim import BMUF, KFAC
from sparkopt.params.plan import Trimming
from sparkopt.scoring.scorer import Scorer, ScoringOptions
from tests import without_spark
from tests.exactness.conftest import everywhere
from tests.exactness.problem import ROWS, frame_of, plain, sgd, twice
from tests.support import assert_same_model

WORDS, WIDTH, LONGEST = 30, 64, 120
_random = np.random.default_rng(0)
LENGTHS = [LONGEST, *(_random.integers(2, 11, ROWS - 1) ** 2).tolist()]
TOKENS = [_random.integers(1, WORDS, length).tolist() for length in LENGTHS]
TEXT = pa.table({"tokens": TOKENS, "label": [tokens[0] % 3 for tokens in TOKENS]})
SHAPES = []  # of the tokens of each forward pass in this process


@pytest.fixture(autouse=True)
def _no_shapes_yet():
    SHAPES.clear()


def padded(lists, value=0, left=False):
    tensors = [torch.tensor(items[::-1] if left else items) for items in lists]
    rows = pad_sequence(tensors, batch_first=True, padding_value=value)
    return rows.flip(1) if left else rows


def collate(rows, left=False, per_token=False):
    tokens = padded([row["tokens"] for row in rows], left=left)
    labels = torch.tensor([row.get("label", 0) for row in rows])
    inputs = {"tokens": tokens, "attention_mask": (tokens > 0).long()}
    return inputs, (tokens % 3).where(tokens > 0, -100) if per_token else labels


class Tagger(nn.Module):
    """Each token sees the mean of its row, so a lost token shows."""

    def __init__(self, *middle):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3)
        self.body = nn.Sequential(nn.Linear(WIDTH, 512), nn.Tanh(), *middle, nn.Linear(512, WIDTH))
        self.double()

    def forward(self, tokens, attention_mask=None):
        SHAPES.append(tuple(tokens.shape))
        mask = (tokens > 0 if attention_mask is None else attention_mask)[..., None]
        return self.scores(self.states(self.embedding(tokens)), mask)

    def states(self, embedded):
        return self.body(embedded)

    def scores(self, states, mask):
        return self.head(states + mean(states, mask)[:, None]).transpose(1, 2)


def mean(states, mask):
    return (states * mask).sum(1) / mask.sum(1)


class Classifier(Tagger):
    def scores(self, states, mask):
        return self.head(mean(states, mask))


class Checkpointed(Classifier):
    def states(self, embedded):
        return checkpoint(self.body, embedded, use_reentrant=False)


class TwoTerms(Tagger):
    def forward(self, tokens, attention_mask, labels):
        scores = super().forward(tokens, attention_mask)
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores[..., 0], tokens[:, 0] % 3)


def masked_mean(scores, tags):
    return F.cross_entropy(scores, tags, reduction="none").sum() / (tags >= 0).sum()


def in_batch_negatives(scores, _):
    return F.cross_entropy(scores @ scores.flip(1).T, torch.arange(len(scores)))


def run_plain(model, loss, collate_fn, own_loss=False):
    inputs, target = collate_fn(TEXT.to_pylist())
    inputs |= {"labels": target} if own_loss else {}
    losses = plain(lambda x: model(**x), loss or (lambda x, _: x), sgd(model), inputs, target)
    SHAPES.clear()
    return losses


def assert_split(shapes):
    """The last step's passes hold every row once, and less than half of the padding."""
    last = shapes[-np.cumsum([rows for rows, _ in shapes[::-1]]).searchsorted(ROWS) - 1 :]
    assert sum(rows for rows, _ in last) == ROWS
    extra = sum(rows * length for rows, length in last) - sum(LENGTHS)
    assert extra < (ROWS * LONGEST - sum(LENGTHS)) / 3


TAGS = partial(collate, per_token=True)
EXACT = {
    "classes": (Classifier, F.cross_entropy, collate),
    "padded on the left": (Classifier, F.cross_entropy, partial(collate, left=True)),
    "tags": (Tagger, F.cross_entropy, TAGS),
    "a sum": (Tagger, lambda *pair: F.cross_entropy(*pair, reduction="sum") / 2000, TAGS),
    "a masked mean": (Tagger, masked_mean, TAGS),
    "its own loss": (TwoTerms, None, TAGS),
    "gradient checkpointing": (Checkpointed, F.cross_entropy, collate),
}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("case", EXACT)
def test_passes_by_length_give_the_plain_loops_model(fit, case, workers):
    build, loss, collate_fn = EXACT[case]
    model, reference = twice(build)
    losses = run_plain(reference, loss, collate_fn, own_loss=loss is None)
    options = {"features": "tokens", "collate_fn": collate_fn, "num_workers": workers}
    result = fit(model, loss, sgd(model), TEXT, **options)
    assert_same_model(model, reference)
    assert [record["loss"] for record in result.history] == pytest.approx(losses, rel=1e-10)
    if loss is None and workers == 1:  # its terms' counts would take a second forward pass
        assert SHAPES[-1] == (ROWS, LONGEST)
    else:
        assert_split(SHAPES)


@everywhere
@pytest.mark.parametrize("loss", [F.cross_entropy, in_batch_negatives])
@pytest.mark.parametrize("micro_batch_size", [None, 13])
def test_on_every_engine_with_pad(fit, tmp_path, loss, micro_batch_size):
    def log(_, arguments):
        with (tmp_path / "shapes").open("a") as shapes:
            print(*arguments[0].shape, file=shapes)

    model, reference = twice(Classifier)
    run_plain(reference, loss, collate)
    model.register_forward_pre_hook(log)
    options = {"features": "tokens", "pad": {"tokens": 0}, "micro_batch_size": micro_batch_size}
    fit(model, loss, sgd(model), TEXT, **options)
    assert_same_model(model, reference)
    rows, lengths = np.loadtxt(tmp_path / "shapes")[-6:].T
    assert rows.mean() < 10
    assert lengths.min() < 50


def test_with_weighted_rows_under_bmuf(fit):
    model, reference = twice(Classifier)
    weights, each = torch.arange(ROWS).double(), partial(F.cross_entropy, reduction="none")
    run_plain(reference, lambda *pair: each(*pair) @ weights / weights.sum(), collate)
    table, optimizer = TEXT.append_column("w", [weights.tolist()]), BMUF(sgd(model), sync_iter=2)
    options = {"features": "tokens", "pad": {"tokens": 0}, "weight": "w", "num_workers": 1}
    fit(model, each, optimizer, table, **options)
    assert_same_model(model, reference)
    assert_split(SHAPES)


class Unmasked(Classifier):
    def scores(self, states, mask):
        return self.head(states.mean(1))


class UnmaskedBehindAZero(Classifier):
    """Until the gate has moved, only its gradient shows that the padding is read."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def scores(self, states, mask):
        return self.head(mean(states, mask) + self.gate * states.mean(1))


class Centred(Classifier):
    def scores(self, states, mask):
        pooled = mean(states, mask)
        return self.head(pooled - self.training * pooled.mean(0) / 100)


class Counting(Classifier):
    calls = 0

    def states(self, embedded):
        self.calls += 1
        return self.body(embedded)


class CountingInABuffer(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def states(self, embedded):
        self.calls.data += 1
        return self.body(embedded)


class Squeezing(Classifier):
    def scores(self, states, mask):
        return super().scores(states, mask).squeeze()


class InPairs(Classifier):
    def states(self, embedded):
        return self.body(embedded.unflatten(1, (-1, 2))).flatten(1, 2)


class Recurrent(Classifier):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True).double()

    def states(self, embedded):
        return self.body(self.gru(embedded)[0])


class Cheap(Classifier):
    def scores(self, states, mask):
        return self.head(self.body(mean(states, mask)))

    def states(self, embedded):
        return embedded


class NowAndThenMixing(Classifier):
    def states(self, embedded):
        return self.body(embedded.flip(0) if np.random.rand() < 1e-9 else embedded)


class PullingAlikeRowsTogether(Classifier):
    def scores(self, states, mask):
        pooled, lengths = mean(states, mask), mask.sum(1)
        return self.head(pooled + ((lengths == lengths.T).double() @ pooled) / 100)


class ReadingOnePosition(Classifier):
    def states(self, embedded):
        return self.body(embedded + F.pad(embedded[:, 1:], (0, 0, 0, 1)))


def gathering(scores, labels):
    return F.cross_entropy(all_gather(scores), all_gather(labels))


MODELS = [
    *(Unmasked, UnmaskedBehindAZero, ReadingOnePosition),
    *(Centred, NowAndThenMixing, PullingAlikeRowsTogether),
    *(Counting, CountingInABuffer, Squeezing, InPairs, Recurrent, Cheap),
]
WHOLE = {
    **{build.__name__: (build, F.cross_entropy, collate) for build in MODELS},
    "an unmasked loss": (Tagger, lambda scores, tags: F.cross_entropy(scores, tags.relu()), TAGS),
    "all_gather": (Classifier, gathering, collate),
}


@pytest.mark.parametrize("case", WHOLE)
def test_a_program_that_passes_would_change_or_slow_stays_whole(fit, case):
    build, loss, collate_fn = WHOLE[case]
    model, reference = twice(build)
    run_plain(reference, loss, collate_fn)
    fit(model, loss, sgd(model), TEXT, features="tokens", collate_fn=collate_fn, num_workers=1)
    assert_same_model(model, reference)
    assert getattr(model, "calls", 3) == 3
    assert SHAPES[-3:] == [(ROWS, LONGEST)] * 3


def test_it_can_be_turned_off_and_kfac_does_without(fit):
    model, options = Classifier(), {"features": "tokens", "collate_fn": collate, "num_workers": 1}
    fit(model, F.cross_entropy, sgd(model), TEXT, TEXT, split_by_length=False, **options)
    fit(model, F.cross_entropy, sgd(model), TEXT, preconditioner=KFAC(model), **options)
    assert set(SHAPES) == {(ROWS, LONGEST)}


@pytest.mark.parametrize("build", [Classifier, Checkpointed])
def test_a_resumed_run_draws_the_same_dropout_and_does_not_check_again(fit, tmp_path, build):
    def train(model, epochs, **more):
        SHAPES.clear()
        options = {"features": "tokens", "collate_fn": collate} | more
        fit(model, F.cross_entropy, sgd(model), TEXT, epochs=epochs, **options)
        return [*SHAPES]

    whole, resumed = twice(lambda: build(nn.Dropout(0.3)))
    shapes = train(whole, 3)
    train(resumed, 2, checkpoint_dir=tmp_path)
    last = train(resumed, 3, checkpoint_dir=tmp_path)
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))
    assert last == shapes[-len(last) :]
    assert sum(rows for rows, _ in last) == ROWS
    assert_split(last)


@pytest.mark.slow
def test_barrier_workers_even_out_their_passes_and_draw_as_they_would_have(spark, tmp_path):
    def log(module, arguments):
        with (tmp_path / f"{module.engine} {os.getpid()}").open("a") as rows:
            print(len(arguments[0]), file=rows)

    def train(model, engine):
        model.engine = engine
        model.register_forward_pre_hook(log)
        options = {"features": "tokens", "pad": {"tokens": 0}, "num_workers": 2, "batch_size": 12}
        trainer = Trainer(model, F.cross_entropy, sgd(model), engine=engine, **options)
        trainer.fit(frame_of(spark, TEXT), epochs=2)

    model, reference = twice(
        lambda: Classifier(nn.Linear(512, 1024), nn.Dropout(0.3), nn.Linear(1024, 512))
    )
    train(reference, "local")
    train(model, "barrier")
    assert_same_model(model, reference)
    first, second = (np.loadtxt(path).sum() for path in tmp_path.glob("barrier *"))
    assert first != second  # although each was dealt as many rows


@pytest.mark.parametrize(
    ("offers", "takers"),
    [
        ([([9, 5], True), ([3, 1], True)], [[0, 1], [1, 1]]),
        ([([9, 5], False), ([3, 1], True)], None),
        ([([2], False), ([5, 4], True), ([], True)], [[0], [1, 2], []]),
        ([([3, 3], True), ([2, 2, 2], True)], None),  # where taking the costliest first is worse
    ],
)
def test_passes_move_only_if_they_may_and_the_slowest_worker_gains(offers, takers):
    assert assign(offers) == takers


def test_a_model_that_a_callback_changes_is_checked_again(fit):
    class Unmask(Callback):
        def on_fit_start(self, run):
            self.model = run.model

        def on_epoch_end(self, record):
            self.model.__class__ = Unmasked

    model, options = Classifier(), {"features": "tokens", "collate_fn": collate, "num_workers": 1}
    fit(model, F.cross_entropy, sgd(model), TEXT, callbacks=[Unmask()], **options)
    assert SHAPES[-2:] == [(ROWS, LONGEST)] * 2


def test_a_first_batch_without_padding_puts_the_check_off():
    first = pa.table({"tokens": [TOKENS[0]] * ROWS, "label": [0] * ROWS})
    model, options = Classifier(), {"batch_size": ROWS, "num_workers": 2, "progress": False}
    trainer = Trainer(
        model, F.cross_entropy, sgd(model), features="tokens", pad={"tokens": 0}, **options
    )
    without_spark.fit(trainer, pa.concat_tables([first, TEXT, TEXT, first]), epochs=2)
    assert SHAPES[-2:] == [(ROWS // 2, LONGEST)] * 2
    assert min(length for _, length in SHAPES[-10:]) < 50


@pytest.mark.parametrize("reads_padding", [False, True])
def test_validation_is_split_unless_a_metric_reads_the_padding(fit, reads_padding):
    def size(scores, tags):
        return scores.abs().mean() if reads_padding else masked_mean(scores, tags)

    model = Tagger()
    options = {"features": "tokens", "collate_fn": TAGS, "metrics": {"size": size}}
    result = fit(model, F.cross_entropy, sgd(model), TEXT, TEXT, num_workers=1, **options)
    shapes, (inputs, tags), found = [*SHAPES], TAGS(TEXT.to_pylist()), result.history[-1]
    scores = model(**inputs).detach()
    assert found["val_size"] == pytest.approx(size(scores, tags).item(), rel=1e-10)
    assert found["val_loss"] == pytest.approx(F.cross_entropy(scores, tags).item(), rel=1e-10)
    if reads_padding:
        assert shapes[-1] == (ROWS, LONGEST)
    else:
        assert_split(shapes)


def test_a_metric_object_sees_each_row_once_and_none_of_the_checks(fit):
    accuracy = pytest.importorskip("torchmetrics").Accuracy("multiclass", num_classes=3)
    model, options = Classifier(), {"features": "tokens", "collate_fn": collate, "num_workers": 1}
    result = fit(model, F.cross_entropy, sgd(model), TEXT, TEXT, metrics={"m": accuracy}, **options)
    assert_split(SHAPES)
    for record in result.history:
        assert record["val_m"] == pytest.approx(record["val_accuracy"])


def test_a_metric_that_is_zero_on_the_checks_rows_proves_nothing(fit):
    def exact_matches(scores, tags):
        return (scores.argmax(1) == tags).all(1).double().mean()

    model, options = Tagger(), {"features": "tokens", "collate_fn": TAGS, "num_workers": 1}
    fit(model, F.cross_entropy, sgd(model), TEXT, TEXT, metrics={"m": exact_matches}, **options)
    assert SHAPES[-1] == (ROWS, LONGEST)


class Confident(Unmasked):
    def scores(self, states, mask):
        return (super().scores(states, mask) + torch.tensor([20, 0, 0])).softmax(1)


class Deciding(Unmasked):
    def scores(self, states, mask):
        return super().scores(states, mask).argmax(1) // 3


@pytest.mark.parametrize(
    ("build", "option", "splits"),
    [
        (Classifier, True, True),
        (Squeezing, True, True),
        (Classifier, False, False),
        (Unmasked, True, False),
        (Confident, True, False),
        (Deciding, True, False),
    ],
)
def test_predictions_are_those_of_one_padded_batch(build, option, splits):
    model, options = build(), ScoringOptions(split_by_length=option)
    expected = model(**collate(TEXT.to_pylist())[0]).detach()
    program, selection = (
        options.program(model, None, collate),
        Selection.of("tokens", collated=True),
    )
    scorer = Scorer(program, selection, options, torch.device("cpu"))
    columns = {"tokens": pa.array(TOKENS)}
    (found,) = scorer.score(columns, scorer.form(columns))
    torch.testing.assert_close(torch.tensor(found.to_pylist(), dtype=expected.dtype), expected)
    if splits:
        assert_split(SHAPES)
    else:
        assert SHAPES[-1] == (ROWS, LONGEST)


def test_only_padding_is_ever_trimmed():
    """The labels and the features have the length of the inputs by chance."""
    mask = padded([[1] * length for length in (100, 5, 6, 7)])
    labels, features = padded([[1] * n for n in (3, 40, 2, 100)], -100), torch.zeros(4, 100)
    batch = Batch({"attention_mask": mask, "features": features}, labels, None, 4, lanes=range(4))
    trimming = Trimming({"/0/attention_mask": 0, "/0/features": None, "/1": -100}, pass_cost=10)
    passes = by_length(batch, trimming, training=True)
    assert [(part.lanes, part.target.shape[1]) for part in passes] == [
        ([0, 3], 100),
        ([1], 40),
        ([2], 6),
    ]
    assert {part.inputs["features"].shape[1] for part in passes} == {100}
    unknown = batch._replace(inputs=batch.inputs | {"positions": mask})
    assert by_length(unknown, trimming, training=True) == [unknown]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head", "options"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification", {}),
        ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification", {"precision": "bf16"}),
        ("distilbert/distilgpt2", "CausalLM", {}),
        ("google-t5/t5-small", "Seq2SeqLM", {}),
    ],
)
def test_pretrained_models_are_split_in_spite_of_dropout_and_rounding(fit, name, head, options):
    def collate_text(rows):
        inputs, labels = collate(rows)
        tokens = inputs.pop("tokens")
        targets = {"CausalLM": tokens.where(tokens > 0, -100), "Seq2SeqLM": tokens[:, :3] + 1}
        return inputs | {"input_ids": tokens, "labels": targets.get(head, labels % 2)}

    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name).train()
    model.register_forward_pre_hook(note_shape, with_kwargs=True)
    options |= {"features": "tokens", "collate_fn": collate_text, "num_workers": 1}
    fit(model, None, sgd(model), TEXT[:8], epochs=1, batch_size=8, **options)
    assert SHAPES[-1][0] < 8
    assert SHAPES[-1][1] < LONGEST


def note_shape(_, arguments, keywords):
    SHAPES.append(tuple(keywords["input_ids"].shape))
