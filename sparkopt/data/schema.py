"""Whether a DataFrame has the selected columns, in types that can become tensors."""

from difflib import get_close_matches

from pyspark.sql import types

from sparkopt.data.selection import Selection, Source
from sparkopt.errors import DataError


def locate(selection: Selection, schema: types.StructType, has_transform: bool) -> list[int]:
    """The index in `schema` of each selected column, once all are known to be usable."""
    indices = {name: _find(name, schema.names) for name in selection.columns}
    for source in selection.sources:
        for name in source.columns:
            _check_type(name, schema.fields[indices[name]].dataType, source, has_transform)
    return list(indices.values())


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
    if source.role == "cell":
        return
    if source.pad is not None and not (numeric and leaf is not kind):
        cure = "`pad` is for arrays of numbers"
    elif source.pad is not None and isinstance(leaf, types.IntegralType) and source.pad % 1 != 0:
        cure = f"pad it with a whole number, not {source.pad}"
    elif source.role == "weight":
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
