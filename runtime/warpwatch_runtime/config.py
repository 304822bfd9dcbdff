"""Strict configuration: TOML tables into frozen dataclasses, with an error for every stray key."""

import dataclasses
import difflib
import math
import re
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgspec

from warpwatch_runtime.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")

FORMAT = 1
MAX_FILE_BYTES = 2**20
# msgspec's names for types, in the words of TOML.
_WANTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text in quotes",
    "array": "a list",
    "object": "a table",
}


def read_toml(path: Path) -> dict[str, Any]:
    """The file's top table, less its optional `version` key."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, which is the limit for a configuration file.")
        table: dict[str, Any] = tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML must be. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except ValueError as error:
        raise InputError(f"{path} has a number with thousands of digits.") from error
    if (version := table.pop("version", FORMAT)) != FORMAT:
        raise InputError(f"{path} has version {version!r}, and this warpwatch reads version {FORMAT}.")
    return table


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`. Empty if none is near."""
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else ""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or else all of them."""
    choices = sorted(known)
    return did_you_mean(word, choices) or f"Choose from: {', '.join(choices)}."


def decode(kind: type[T], table: Mapping[str, Any], where: str) -> T:
    """Build the dataclass `kind` from a table. `where` says in errors which table it was.

    Tables are walked here, because msgspec neither refuses a dataclass's unknown keys nor names a
    mapping's keys in its errors.
    """
    hints = get_type_hints(kind)
    for key in table.keys() - hints.keys():
        raise InputError(f"{where}: unknown key {key!r}. {suggestion(key, hints)}")
    for field in dataclasses.fields(cast(Any, kind)):  # What `repr` hides is a secret, and is never quoted.
        if not field.repr and not isinstance(table.get(field.name, ""), str):
            raise InputError(f"{where}.{field.name} must be {_WANTED['str']}.")
    values = {key: _value(required_type(hints[key]), value, f"{where}.{key}") for key, value in table.items()}
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:  # a key is missing, or `__post_init__` raised a ValueError
        cause = re.sub(r"^Object missing required field `(\w+)`", r"'\1' is missing.", str(error))
        raise InputError(f"{where}: {cause}") from error


def required_type(hint: Any) -> Any:
    """`X`, for `X | None`. TOML has no null, so a key that is present holds an `X`."""
    if get_origin(hint) in (Union, types.UnionType):
        return next(arg for arg in get_args(hint) if arg is not types.NoneType)
    return hint


def _value(hint: Any, value: Any, where: str) -> Any:
    if isinstance(value, dict) and isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return decode(hint, value, where)
    if isinstance(value, dict) and get_origin(hint) in (dict, Mapping):
        return {key: _value(get_args(hint)[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list) and get_origin(hint) is tuple:
        return tuple(_value(get_args(hint)[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if hint is Path:
        return _path(value, where)
    try:
        value = msgspec.convert(value, hint)
    except msgspec.ValidationError as error:
        if wanted := re.match(r"Expected `(\w+)`", str(error)):
            # A table or a list of tables, as `[[collector.oidc]]` makes, may hold a secret.
            tables = isinstance(value, list) and any(isinstance(item, dict) for item in value)
            given = "a list of tables" if tables else "a table" if isinstance(value, dict) else repr(value)
            raise InputError(f"{where} must be {_WANTED[wanted[1]]}, not {given}.") from error
        if hint is float:
            raise InputError(f"{where} must be a number, and this one is too large.") from error
        remedy = suggestion(str(value), get_args(hint)) if get_args(hint) else f"{error}."
        raise InputError(f"{where} cannot be {value!r}. {remedy}") from error
    if hint is float and not math.isfinite(value):
        raise InputError(f"{where} must be a number, not {value!r}.")
    return value


def _path(value: object, where: str) -> Path:
    if not isinstance(value, str | Path) or "\0" in str(value):
        raise InputError(f"{where} must be a path in quotes, not {value!r}.")
    try:
        return Path(value).expanduser()
    except RuntimeError as error:
        raise InputError(
            f"{where}: {str(value)!r} is in no known user's home. Give the whole path."
        ) from error
