"""Reads the YAML that people write into validated settings, with errors that give the line."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from mpsearch.errors import InputError, suggest
from mpsearch.files import as_bytes, check_format

MAX_BYTES = 4 * 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 16
CHARACTERS = 256  # of text count as one more value
# The URL itself is never shown, since it may hold a password.
URL_AS_KEY = (
    "a URL stands where a key should. Write `storage: URL`, with a space after the colon and no colon at the end."
)
Location = tuple[str, ...]


class Settings(BaseModel):
    """A section of a file: immutable, and strict about its keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for key in data:
            if "://" in str(key):
                raise ValueError(URL_AS_KEY)
            if key not in cls.model_fields:
                hint = suggest(str(key), cls.model_fields)
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", {"key": str(key), "hint": hint})
        return {key: value for key, value in data.items() if value is not None}


S = TypeVar("S", bound=Settings)


def read(path: Path) -> tuple[dict[str, Any], dict[Location, int]]:
    """The file as strings, lists and dicts, and the line of each. Types are left to the settings, so `1e-2` is a
    number where one is wanted and `010` or `no` stay text where they name something."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a YAML file. Is it the right file?"
        )
    return _parse(path.read_bytes(), path)


def _parse(content: bytes, path: object) -> tuple[dict[str, Any], dict[Location, int]]:
    lines: dict[Location, int] = {}
    open_values: list[tuple[Any, Location, float]] = [([], (), 0)]  # each with the size at which it began
    anchors: dict[str | None, Any] = {}
    sizes: dict[int, float] = {}  # of each list and mapping, by its id
    size = 0.0
    key: str | None = None
    try:
        # Events, rather than a loader: nothing is constructed, and an alias counts as all that it stands for.
        for event in yaml.parse(content, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionEndEvent):
                finished, _, before = open_values.pop()
                sizes[id(finished)] = size - before
            if not isinstance(event, yaml.NodeEvent):
                continue
            line = event.start_mark.line + 1 if event.start_mark else 1
            value, before = _value(event, anchors, f"{path}:{line}"), size
            if isinstance(event, yaml.AliasEvent) and id(value) in sizes:
                size += sizes[id(value)]
            else:
                size += 1 + (len(value) / CHARACTERS if isinstance(value, str) else 0)
            if size > MAX_VALUES or len(open_values) > MAX_DEPTH:
                raise InputError(
                    f"{path}:{line}: past the limit of {MAX_VALUES:,} values, {MAX_DEPTH} levels deep. "
                    "An alias counts as all that it stands for."
                )
            parent, at, _ = open_values[-1]
            if isinstance(parent, dict) and key is None:
                if not isinstance(value, str):
                    raise InputError(f"{path}:{line}: a key must be text. Put it in quotes.")
                if value in parent:
                    raise InputError(f"{path}:{line}: '{value}' is also on line {lines[(*at, value)]}. Keep one.")
                if "://" in value:  # wherever it stands, a later message would quote it
                    raise InputError(f"{path}:{line}: {URL_AS_KEY}")
                key, lines[(*at, value)] = value, line
                continue
            if isinstance(parent, dict):
                parent[key], at, key = value, (*at, str(key)), None
            else:
                parent.append(value)
            if isinstance(event, yaml.CollectionStartEvent):
                open_values.append((value, at, before))
                sizes[id(value)] = math.inf  # until it ends, an alias to it is a loop
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a password
        mark = error.problem_mark
        hints = {"\\t": " Indent with spaces.", "escape": " Write paths with / or in single quotes."}
        hint = "".join(text for sign, text in hints.items() if sign in str(error.problem))
        if "\xa0".encode() in content:
            hint += " It holds non-breaking spaces: retype them as plain ones."
        raise InputError(f"{path}:{mark.line + 1 if mark else 1}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    documents = [document for document in open_values[0][0] if document is not None]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one set of `key: value` lines.")
    return documents[0], lines


def _value(event: yaml.NodeEvent, anchors: dict[str | None, Any], where: str) -> Any:
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise InputError(f"{where}: text that starts with * must be in quotes.")
        return anchors[event.anchor]
    if getattr(event, "tag", None):
        raise InputError(f"{where}: YAML tags (!...) are not allowed. Write a plain value.")
    value: Any = {} if isinstance(event, yaml.MappingStartEvent) else []
    if isinstance(event, yaml.ScalarEvent):
        value = (
            None if event.style is None and event.value in ("", "~", "null", "Null", "NULL") else event.value.strip()
        )
    anchors[event.anchor] = value
    return value


def assign(data: dict[str, Any], lines: dict[Location, int], assignment: str) -> None:
    """Carries out KEY=VALUE as if the file said so. Dots part the keys, but not within a layer's or output's name."""
    dotted, equals, text = assignment.partition("=")
    if not (equals and dotted.strip()) or "://" in dotted:
        raise InputError("--set takes KEY=VALUE, such as max_miou_loss=0.02 or search.trials=10.")
    dotted = dotted.strip()
    *sections, key = dotted.split(".", 1 if dotted.startswith(("pin.", "outputs.")) else 2)
    for depth, section in enumerate(sections, 1):
        lines.pop(tuple(sections[:depth]), None)
        inner = data.get(section) or {}
        if isinstance(inner, list) and len(inner) == 1:
            inner = inner[0]
        if section == "target" and isinstance(inner, str):
            inner = {"name": inner}
        if not isinstance(inner, dict):
            raise InputError(f"--set {dotted}: {section} is not one section of keys. Set it as a whole.")
        data[section] = data = dict(inner)
    data[key] = _parse(b"value: " + as_bytes(text), f"--set {dotted}")[0]["value"]
    for place in [place for place in lines if place[: len(sections) + 1] == (*sections, key)]:
        del lines[place]


def load(path: Path, kind: type[S]) -> S:
    data, lines = read(path)
    check_format(data.get("format_version") if isinstance(data.get("format_version"), str) else None, path)
    return validate(data, kind, base=path.parent, where=str(path), lines=lines)


def validate(data: Any, kind: type[S], *, base: Path, where: str, lines: Mapping[Location, int] = {}) -> S:
    """Paths in `data` are taken relative to `base`."""
    try:
        return kind.model_validate(data, context={"base": base})
    except ValidationError as failure:
        error = failure.errors()[0]
    at = tuple(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "unknown_key":
        at = (*at, error["ctx"]["key"])
    line = next((f":{lines[at[:end]]}" for end in range(len(at), 0, -1) if at[:end] in lines), "")
    message = "missing. Add it." if error["type"] == "missing" else error["msg"].removeprefix("Value error, ")
    raise InputError(f"{where}{line}: {'.'.join(at) + ': ' if at else ''}{message}")
