"""Which columns a model reads, and whether a DataFrame has them in a usable type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from pyspark.sql import types

from sparkopt.errors import DataError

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

    def locate(self, schema: types.StructType, has_transform: bool) -> list[int]:
        """The index in `schema` of each of `columns`, once all are known to be usable."""
        indices = {name: _find(name, schema.names) for name in self.columns}
        for source in self.sources:
            for name in source.columns:
                _check_type(name, schema.fields[indices[name]].dataType, source, has_transform)
        return list(indices.values())


def _source(role: str, keyword: str | None, columns: Columns) -> Source:
    if isinstance(columns, str):
        return Source(role, keyword, (columns,), joined=False)
    names = tuple(columns) if isinstance(columns, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"the {role} must be a column name or a list of them, not {columns!r}")
    return Source(role, keyword, names, joined=True)


def _find(name: str, names: list[str]) -> int:
    matches = [index for index, other in enumerate(names) if other == name] or [
        index for index, other in enumerate(names) if other.lower() == name.lower()
    ]
    if len(matches) > 1:
        raise DataError(f"The DataFrame has {len(matches)} columns named {name!r}; keep one.")
    if not matches:
        nearest = get_close_matches(name, names, n=1)
        cure = f"did you mean {nearest[0]!r}?" if nearest else f"name one of {names[:20]}."
        raise DataError(f"The DataFrame has no column {name!r}; {cure}")
    return matches[0]


def _check_type(name: str, kind: types.DataType, source: Source, has_transform: bool) -> None:
    leaf = kind
    while isinstance(leaf, types.ArrayType):
        leaf = leaf.elementType
    numeric = isinstance(leaf, types.NumericType | types.BooleanType)
    opaque = isinstance(kind, types.BinaryType | types.StringType)
    if source.role == "weight":
        if numeric and leaf is kind:
            return
        cure = "a weight is one number per row"
    elif numeric or type(kind).__name__ == "VectorUDT":
        return
    elif opaque and source.role == "input" and len(source.columns) == 1:
        if has_transform:
            return
        cure = "pass a `transform` that turns a list of its values into a tensor"
    elif isinstance(kind, types.StringType):
        cure = "cast it to a number, or encode it with StringIndexer"
    else:
        cure = "turn it into a number, an array of numbers or an ML vector"
    raise DataError(f"Column {name!r} has the type {kind.simpleString()}; {cure}.")
