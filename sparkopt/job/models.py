"""The built-in models and losses, and the call that builds such a model or the user's own.

A loss gives one value a row, so that rows can be weighted.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, get_type_hints

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparkopt.job.user_code import load_function
from sparkopt.model.losses import field_of
from sparkopt.optim.names import check_name

_FROM_DATA = ("input_shape", "outputs")


class MLP(nn.Module):
    """Flattens a row, and puts it through a linear layer and a ReLU for each of `hidden`."""

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        hidden: tuple[int, ...] = (256, 128, 100),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        widths = [math.prod(input_shape), *hidden]
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, rows: Tensor) -> Tensor:
        values = rows.reshape(len(rows), -1).to(self.head.weight.dtype)
        for layer in self.hidden:
            values = self.dropout(layer(values).relu())
        return self.head(values)


class CNN(nn.Module):
    """A 3 × 3 convolution and a 2 × 2 pooling for each of `channels`, then an MLP."""

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        image_shape: tuple[int, ...] = (),
        channels: tuple[int, ...] = (16, 32),
        hidden: tuple[int, ...] = (128,),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.image_shape = _image_shape(input_shape, image_shape)
        depths = [self.image_shape[0], *channels]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(before, after, kernel_size=3, padding=1) for before, after in pairwise(depths)
        )
        sides = [math.ceil(side / 2 ** len(channels)) for side in self.image_shape[1:]]
        self.mlp = MLP([depths[-1], *sides], outputs, hidden, dropout)

    def forward(self, rows: Tensor) -> Tensor:
        images = rows.reshape(-1, *self.image_shape).to(self.mlp.head.weight.dtype)
        for convolution in self.convolutions:
            images = F.max_pool2d(convolution(images).relu(), 2, ceil_mode=True)
        return self.mlp(images)


class WordLSTM(nn.Module):
    """Scores the next word at each position, as [rows, words, positions]. Embeddings are tied."""

    def __init__(self, outputs: int, width: int = 64, layers: int = 1, dropout: float = 0.2):
        super().__init__()
        self.embedding = nn.Embedding(outputs, width)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.dropout = nn.Dropout(dropout)
        between_layers = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(width, width, layers, batch_first=True, dropout=between_layers)
        self.head = nn.Linear(width, outputs)
        self.head.weight = self.embedding.weight

    def forward(self, words: Tensor) -> Tensor:
        states, _ = self.lstm(self.dropout(self.embedding(words)))
        return self.head(self.dropout(states)).transpose(1, 2)


class NextWord(nn.Module):
    """Keeps only a language model's scores for the word after the last."""

    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        self.language_model = language_model

    def forward(self, words: Tensor) -> Tensor:
        return scores_in(self.language_model(words))[:, :, -1]


class Scores(nn.Module):
    """Keeps what a model says about each row: its `logits` if it has them, and never its loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        output = scores_in(self.model(*inputs, **keywords))
        if isinstance(output, Mapping):
            return {name: value for name, value in output.items() if name != "loss"}
        return output


_BUILT_IN: dict[str, type[nn.Module]] = {"mlp": MLP, "cnn": CNN, "lstm": WordLSTM}


@dataclass(frozen=True)
class Architecture:
    """All that it takes to build the same model again."""

    name: str
    options: dict[str, Any]
    input_shape: tuple[int, ...] | None  # of one row; None for bytes and for unprepared columns
    outputs: int | None  # None for a custom task

    def build(self, seed: int = 0) -> nn.Module:
        make = self.builder()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = make()
        if not isinstance(model, nn.Module):
            raise ValueError(f"{self.name} returned a {type(model).__name__}, not a torch Module")
        return model

    def builder(self) -> Callable[[], nn.Module]:
        """A function that a worker can call."""
        factory, options = resolve_model(self.name, self.options)
        wanted = [key for key in _FROM_DATA if key in inspect.signature(factory).parameters]
        if self.input_shape is None and self.name in _BUILT_IN:
            raise ValueError("a binary column needs your own model: set model.name=module:function")
        if self.outputs is None and "outputs" in wanted:
            raise ValueError(f"a custom task has no `outputs` for {self.name}: rename the argument")
        return partial(factory, **{key: getattr(self, key) for key in wanted}, **options)


def resolve_model(name: str, options: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The model's factory and its checked options.

    A built-in model's defaults are filled in, so that a stored model outlives a change to them.
    """
    if ":" not in name:
        check_name(name, [*_BUILT_IN, "module:function"], "model")
    factory = _BUILT_IN.get(name) or load_function(name, "model.name")
    parameters = inspect.signature(factory).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    defaults = {p.name: p.default for p in named if p.name not in _FROM_DATA}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for key in options:
        if key in _FROM_DATA or not takes_any:
            check_name(key, defaults, f"{name} option")
    for key, default in defaults.items():
        if default is inspect.Parameter.empty and key not in options:
            raise ValueError(f"{name} needs the argument {key!r}: set model.{key}")
    if name not in _BUILT_IN:
        return factory, options

    from sparkopt.job.parsing import convert  # executors import this module, and lack pydantic

    hints = get_type_hints(_BUILT_IN[name].__init__)
    checked = {k: convert(v, hints[k], f"model.{k}") for k, v in (defaults | options).items()}
    for key, value in checked.items():
        sizes = value if isinstance(value, tuple) else [value]
        if any(isinstance(size, int) and size < 1 for size in sizes):
            raise ValueError(f"model.{key} must be above 0, not {value}")
    return factory, checked


def _image_shape(input_shape: Sequence[int], given: Sequence[int]) -> tuple[int, ...]:
    """Channels, height and width. A flat row is taken for a square image of one channel."""
    shape = tuple(given or input_shape)
    if len(shape) == 1:
        shape = (math.isqrt(shape[0]),) * 2
    if len(shape) == 2:
        shape = (1, *shape)
    if len(shape) != 3 or math.prod(shape) != math.prod(input_shape):
        raise ValueError(
            f"rows of {math.prod(input_shape)} values are not images of {list(shape)}: "
            "set model.image_shape to [channels, height, width]"
        )
    return shape


def scores_in(output: Any) -> Any:
    """The `logits` of an output that has them, as those of Hugging Face's models do."""
    logits = field_of(output, "logits")
    return output if logits is None else logits


def cross_entropy(output: Any, target: Tensor) -> Tensor:
    """The mean over a row's positions, where its label is a sequence."""
    losses = F.cross_entropy(scores_in(output), target, reduction="none")
    return losses.reshape(len(target), -1).mean(dim=1)


def squared_error(output: Any, target: Tensor, scale: float = 1.0) -> Tensor:
    """`scale` undoes the label's standardising."""
    error = scores_in(output).reshape(len(target)) - target.reshape(len(target))
    return (scale * error).square()
