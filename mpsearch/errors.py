"""The exceptions that mpsearch raises on purpose."""

import difflib
from collections.abc import Iterable, Sequence


class MpsearchError(Exception):
    """The root of mpsearch's errors."""


class InputError(MpsearchError):
    """Something that the user gave is wrong. The message names the cause and the cure."""


class BuildError(MpsearchError):
    """A runtime refused a model, crashed on it, hung, or returned values that are not numbers."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a wrong one."""
    names = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), names, n=3, cutoff=0.6)
    if near:
        return f"Did you mean {' or '.join(repr(names[name]) for name in near)}?"
    return f"Known names: {first_few(list(names.values()), 16)}."


def first_few(names: Sequence[str], count: int) -> str:
    return ", ".join([*names[:count], "..."] if len(names) > count else names)
