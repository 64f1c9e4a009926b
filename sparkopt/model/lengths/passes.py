"""Cutting a batch into passes by the lengths of its rows, and trimming the padding of each."""

from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkopt.data.order import ceil_div
from sparkopt.data.tensors import Batch
from sparkopt.params.plan import WHOLE, Trimming

_FEWEST_PADDED = 64  # positions in a batch, below which no pass can pay for itself
_TWICE_AS_DEAR = 1024  # about the length at which attention costs as much as all the rest
# Without a backward pass, it is quicker to keep the activations in the processor's cache.
_POSITIONS_TO_SCORE, _PASS_COSTS_TO_SCORE = 2048, 32


class Padded:
    """A batch, and which positions of its padded tensors the rows use.

    Attributes:
        tensors: Those of the inputs and the target, by name. It is empty if they cannot be cut.
        used: For each length that is padded to, a mask of the rows and the positions.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch, self.used = batch, dict[int, np.ndarray]()
        values: dict[str, Any] = {}
        _mapped(values.setdefault, batch[:2])
        if not all(_is_by_row(value, batch.rows) for value in values.values()):
            values = {}
        self.tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        for lengths in batch.lengths if values else ():
            self._add(np.arange(lengths.max()) < lengths[:, None])
        for name, tensor in self.tensors.items():
            if name.endswith("attention_mask") and tensor.dim() == 2:
                self._add((tensor != 0).numpy())

    @property
    def is_worth_cutting(self) -> bool:
        return sum(mask.size - int(mask.sum()) for mask in self.used.values()) >= _FEWEST_PADDED

    def fills(self) -> dict[str, float | None]:
        """For each tensor, the one value that it has in all unused positions, if there is one."""

        def fill(tensor: Tensor) -> float | None:
            if tensor.dim() < 2 or tensor.shape[1] not in self.used:
                return None
            padding = tensor[torch.from_numpy(~self.used[tensor.shape[1]])].flatten()
            return padding[0].item() if len(padding) and (padding == padding[0]).all() else None

        return {name: fill(tensor) for name, tensor in self.tensors.items()}

    def settle(self, fills: Mapping[str, float | None]) -> np.ndarray:
        """Mark all but the `fills` as used, and drop the masks that have no tensor to trim.

        Gives the length of each row in each of the other masks.
        """
        widths = set()
        for name, tensor in self.tensors.items():
            if (
                (fill := fills[name]) is not None
                and tensor.dim() > 1
                and tensor.shape[1] in self.used
            ):
                self._add(tensor.ne(fill)[..., None].flatten(2).any(2).numpy())
                widths.add(tensor.shape[1])
        self.used = {width: self.used[width] for width in sorted(widths)}
        counts = [mask.sum(1) for mask in self.used.values()]
        return np.array(counts, np.int64).reshape(-1, self.batch.rows).T

    def sample(self, rows: np.ndarray) -> "Padded":
        """These rows with all their padding, as a batch of their own."""
        sample = Padded(self.cut(rows, WHOLE)._replace(fraction=1.0, lanes=range(len(rows))))
        sample.used = {width: mask[rows] for width, mask in self.used.items()}
        return sample

    def cut(self, rows: Any, trimming: Trimming, length: int | None = None) -> Batch:
        """These rows, with no more padding than they need, or else of just this `length`."""
        batch, indices = self.batch, torch.as_tensor(rows)
        spans = {n: _span(mask[rows], trimming.shortest, length) for n, mask in self.used.items()}

        def of_rows(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [value[row] for row in rows]
            if not (isinstance(value, Tensor) and value.dim()):
                return value
            if trimming.fills.get(name) is not None and value.dim() > 1:
                value = value[:, spans.get(value.shape[1], slice(None))]
            return value.index_select(0, indices)

        inputs, target, weight = _mapped(of_rows, batch[:3])
        fraction, lanes = batch.fraction * len(rows) / batch.rows, np.take(batch.lanes, rows)
        return Batch(inputs, target, weight, len(rows), fraction, lanes.tolist())

    def _add(self, mask: np.ndarray) -> None:
        self.used[mask.shape[1]] = mask | self.used.get(mask.shape[1], False)


def by_length(batch: Batch, trimming: Trimming | None, training: bool) -> list[Batch]:
    """The passes, longest first. They depend on nothing else, so a resumed run draws alike."""
    if trimming is None or not trimming.fills:
        return [batch]
    padded = Padded(batch)
    if padded.tensors.keys() != trimming.fills.keys():
        return [batch]
    lengths = padded.settle(trimming.fills).clip(trimming.shortest)
    if not padded.is_worth_cutting:
        return [batch]
    groups = _groups(np.argsort(-lengths.sum(1), kind="stable"), lengths, trimming.pass_cost)
    seeds: list[Any] = torch.randint(1 << 32, (len(groups),)).tolist() if training else []
    if not training:
        most = max(_POSITIONS_TO_SCORE, _PASS_COSTS_TO_SCORE * trimming.pass_cost)
        counts = (min(ceil_div(_positions(lengths[rows])[-1], most), len(rows)) for rows in groups)
        groups = [
            p for rows, n in zip(groups, counts, strict=True) for p in np.array_split(rows, n)
        ]
    passes = (padded.cut(np.sort(rows), trimming) for rows in groups)
    return [part._replace(seed=seed) for part, seed in zip_longest(passes, seeds)]


def cost_of(batch: Batch, trimming: Trimming) -> int:
    """Of a pass, in positions. Those of a long row count for more, as they do under attention."""
    tensors = Padded(batch).tensors.items()
    trimmed = (t for name, t in tensors if trimming.fills.get(name) is not None and t.dim() > 1)
    lengths = {tensor.shape[1] for tensor in trimmed}
    return trimming.pass_cost + batch.rows * sum(n + n * n // _TWICE_AS_DEAR for n in lengths)


def _groups(rows: np.ndarray, lengths: np.ndarray, pass_cost: int) -> list[np.ndarray]:
    """Cut sorted rows where that saves the most positions, for as long as it pays for a pass."""
    first, last = _positions(lengths[rows]), _positions(lengths[rows[::-1]])[::-1]
    saved = first[-1] - first[:-1] - last[1:]
    if saved.max(initial=0) <= pass_cost:
        return [rows]
    halves = np.split(rows, [saved.argmax() + 1])
    return [group for half in halves for group in _groups(half, lengths, pass_cost)]


def _positions(lengths: np.ndarray) -> np.ndarray:
    """In a pass over the first row, over the first two, and so on."""
    return np.maximum.accumulate(lengths).sum(1) * np.arange(1, len(lengths) + 1)


def _span(used: np.ndarray, shortest: int, length: int | None) -> slice:
    """The positions to keep. The padding may be on either side."""
    kept, width = np.flatnonzero(used.any(0)), used.shape[1]
    start, stop = (int(kept[0]), int(kept[-1]) + 1) if len(kept) else (0, 0)
    length = length or max(stop - start, shortest)
    start = max(min(start, width - length), 0)
    return slice(start, start + length)


def _is_by_row(value: Any, rows: int) -> bool:
    """Whether it has an entry for each row, or is a plain value that all of them share."""
    if isinstance(value, Tensor):
        is_plain = value.layout == torch.strided and not (value.is_nested or value.requires_grad)
        return is_plain and value.shape[:1] in ((), (rows,))
    if isinstance(value, list):
        return len(value) == rows
    return value is None or isinstance(value, int | float | str)


def _mapped(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """With `function` applied to each value and its name. A list without tensors is one value."""
    if type(tree) is dict:
        return {key: _mapped(function, value, f"{name}/{key}") for key, value in tree.items()}
    holds_tensors = type(tree) is list and any(isinstance(item, Tensor | dict) for item in tree)
    if type(tree) is tuple or holds_tensors:
        return type(tree)(_mapped(function, item, f"{name}/{at}") for at, item in enumerate(tree))
    return function(name, tree)
