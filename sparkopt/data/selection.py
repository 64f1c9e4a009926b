"""Which columns a model reads, and how they are grouped into tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

Columns = str | Sequence[str]
Features = Columns | Mapping[str, Columns]


@dataclass(frozen=True)
class Source:
    """The columns behind one tensor, or one column that `collate_fn` gets as it is."""

    role: str  # "input", "label", "weight", or "cell" for `collate_fn`
    keyword: str | None  # the model's argument, if it has several, or the cell's name
    columns: tuple[str, ...]
    joined: bool  # given as a list, so that a scalar is a feature and not an index
    pad: float | None = None  # fills up the shorter arrays of a batch


@dataclass(frozen=True)
class Selection:
    """All the sources of a batch."""

    sources: tuple[Source, ...]

    @classmethod
    def of(
        cls,
        features: Features,
        label: Columns | None = None,
        weight: str | None = None,
        pad: Mapping[str, float] | None = None,
        collated: bool = False,
    ) -> "Selection":
        inputs = features.items() if isinstance(features, Mapping) else [(None, features)]
        sources = [_source("input", keyword, columns) for keyword, columns in inputs]
        if not sources:
            raise ValueError("features names no column")
        if label is not None:
            sources.append(_source("label", None, label))
        if collated and pad:
            raise ValueError("pad has no effect beside collate_fn, which does its own padding")
        if collated:
            sources = [Source("cell", name, (name,), False) for name in cls(tuple(sources)).columns]
        elif pad is not None:
            sources = _with_padding(sources, pad)
        if weight is not None:
            sources.append(_source("weight", None, weight))
        return cls(tuple(sources))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for source in self.sources for name in source.columns))


def _source(role: str, keyword: str | None, columns: Columns) -> Source:
    if isinstance(columns, str):
        return Source(role, keyword, (columns,), joined=False)
    names = tuple(columns) if isinstance(columns, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names):
        argument = "features" if role == "input" else role
        raise ValueError(f"{argument} must be a column name or a list of them, not {columns!r}")
    return Source(role, keyword, names, joined=True)


def _with_padding(sources: list[Source], pad: Mapping[str, float]) -> list[Source]:
    if not isinstance(pad, Mapping):
        raise ValueError(f'pad must be like {{"tokens": 0}}, not {pad!r}')
    for name, value in pad.items():
        users = [source for source in sources if name in source.columns]
        if not users:
            raise ValueError(f"pad names {name!r}, which is neither a feature nor the label")
        if any(len(source.columns) > 1 for source in users):
            raise ValueError(
                f"pad names {name!r}, which cannot be joined with other columns: give the model "
                f"one argument for each, as in features={{{name!r}: {name!r}, ...}}"
            )
        if not isinstance(value, int | float):
            raise ValueError(f"pad must give {name!r} a number, not {value!r}")
    return [replace(source, pad=pad.get(source.columns[0])) for source in sources]
