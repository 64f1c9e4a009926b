"""Which columns a model reads, and how they are grouped into tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Columns = str | Sequence[str]
Features = Columns | Mapping[str, Columns]


@dataclass(frozen=True)
class Source:
    """The columns behind one tensor."""

    role: str  # "input", "label" or "weight"
    keyword: str | None  # the model's argument, if it has several
    columns: tuple[str, ...]
    joined: bool  # given as a list, so that a scalar is a feature and not an index


@dataclass(frozen=True)
class Selection:
    sources: tuple[Source, ...]

    @classmethod
    def of(
        cls, features: Features, label: Columns | None = None, weight: str | None = None
    ) -> "Selection":
        inputs = features.items() if isinstance(features, Mapping) else [(None, features)]
        sources = [_source("input", keyword, columns) for keyword, columns in inputs]
        if not sources:
            raise ValueError("features names no column")
        for role, columns in (("label", label), ("weight", weight)):
            if columns is not None:
                sources.append(_source(role, None, columns))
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
