"""TOML files, `--set` arguments and stored JSON, checked against dataclasses and their types."""

from __future__ import annotations

import dataclasses
import tomllib
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from sparkopt.optim.names import check_name

T = TypeVar("T")

_IN_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


class _Argument(str):
    """The text after `=` in a `--set`. The type of its key decides how it reads."""

    def as_toml(self) -> Any:
        try:
            return tomllib.loads(f"value = {self}")["value"]
        except tomllib.TOMLDecodeError:
            return {"true": True, "false": False}.get(self.casefold(), str(self))

    def readings(self) -> Iterator[Any]:
        yield self.as_toml()
        yield str(self)
        # A shell strips the quotes from ["a","b"], so a list needs neither quotes nor brackets.
        items = self.removeprefix("[").removesuffix("]").split(",")
        yield [_Argument(item.strip()) for item in items if item.strip()]


class _WrongType(ValueError):
    def __init__(self, value: Any, kind: Any, key: str) -> None:
        super().__init__(f"{key} must be {_in_words(kind)}, not {value!r}")


def load_config(kind: type[T], path: str | None, settings: Iterable[str] = ()) -> T:
    """Read a TOML file, if there is one, then apply `key=value` settings in order."""
    tables = _read_toml(Path(path)) if path else {}
    for setting in settings:
        _apply(setting, tables)
    return convert(tables, kind)


def convert(value: Any, kind: Any, key: str = "") -> Any:
    """Plain values as the type `kind`, or a ValueError that names the `key` at fault."""
    if isinstance(value, _Argument):
        if kind is Any:
            return value.as_toml()
        return _first_that_fits([(reading, kind) for reading in value.readings()], value, kind, key)
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        is_table = isinstance(value, dict)
        return convert(value, dict[str, Any], key) if is_table else value
    if origin in (Union, types.UnionType):
        return _first_that_fits([(value, member) for member in arguments], value, kind, key)
    if origin is Literal and isinstance(value, str):
        check_name(value, map(str, arguments), key)
        return value
    if origin in (tuple, list, Sequence) and isinstance(value, list | tuple):
        return tuple(convert(item, arguments[0], f"each of {key}") for item in value)
    if origin in (dict, Mapping) and isinstance(value, dict):
        return {name: convert(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _to_dataclass(value, kind, f"{key}." if key else "")
    if type(value) is kind or (kind, type(value)) == (float, int):
        return float(value) if kind is float else value
    raise _WrongType(value, kind, key)


def _first_that_fits(attempts: list[tuple[Any, Any]], value: Any, kind: Any, key: str) -> Any:
    for reading, member in attempts:
        try:
            return convert(reading, member, key)
        except _WrongType:
            if isinstance(reading, dict) and dataclasses.is_dataclass(member):
                raise  # the right kind of table, with a fault inside it
    raise _WrongType(value, kind, key)


def _to_dataclass(table: dict[str, Any], kind: Any, prefix: str) -> Any:
    hints = get_type_hints(kind)
    if hints.keys() == {"name", "options"}:  # an open table, whose owner checks the other keys
        others = {key: value for key, value in table.items() if key != "name"}
        name = convert(table.get("name"), hints["name"], f"{prefix}name")
        return kind(name, convert(others, hints["options"], prefix.rstrip(".")))
    for key in table:
        if key not in hints:
            _refuse_key(prefix, key, hints)
    for field in dataclasses.fields(kind):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in table:
            raise ValueError(f"{prefix}{field.name} is missing")
    return kind(**{key: convert(value, hints[key], prefix + key) for key, value in table.items()})


def _refuse_key(prefix: str, key: str, hints: dict[str, Any]) -> None:
    known = [prefix + name for name in hints]
    for name, kind in hints.items():  # a key written without its table
        if dataclasses.is_dataclass(kind) and key in get_type_hints(kind):
            raise ValueError(
                f"unknown config key {prefix + key!r}: did you mean '{prefix}{name}.{key}'?"
            )
    check_name(prefix + key, known, "config key")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot read the config {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        hint = "" if path.suffix == ".toml" else "; a data file goes after --data"
        raise ValueError(f"{path} is not a TOML config: {error}{hint}") from None


def _apply(setting: str, tables: dict[str, Any]) -> None:
    key, equals, text = setting.partition("=")
    if not equals:
        raise ValueError(f"--set takes key=value, as in trainer.epochs=5, not {setting!r}")
    # Keys are three deep at most, and the last part may be a column name with dots in it.
    *parents, last = key.strip().split(".", 2)
    if last.startswith('"'):
        last = _Argument(last).as_toml()
    for parent in parents:
        if not isinstance(tables.get(parent), dict):
            tables[parent] = {}
        tables = tables[parent]
    tables[last] = _Argument(text)


def _in_words(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return " or ".join(_in_words(member) for member in arguments if member is not type(None))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin in (tuple, list, Sequence):
        return "a list"
    return _IN_WORDS.get(kind, "a table")
