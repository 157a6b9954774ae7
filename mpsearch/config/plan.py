"""Precisions, and the plan that gives one to each layer."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal, get_args

from mpsearch.errors import InputError, suggest

Precision = Literal["fp32", "fp16", "int8", "fp8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
EIGHT_BIT: tuple[Precision, ...] = ("int8", "fp8")


class Plan(Mapping[str, Precision]):
    """An immutable map from layer name to precision."""

    def __init__(self, layers: Mapping[str, Precision]) -> None:
        self._layers = dict(layers)

    def __getitem__(self, layer: str) -> Precision:
        return self._layers[layer]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __hash__(self) -> int:
        return hash(frozenset(self._layers.items()))

    def __repr__(self) -> str:
        return f"Plan({describe(self.counts())})"

    @property
    def has_eight_bits(self) -> bool:
        return not set(self._layers.values()).isdisjoint(EIGHT_BIT)

    def counts(self) -> dict[str, int]:
        return dict(Counter(self._layers.values()).most_common())


def describe(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {precision.upper()}" for precision, count in counts.items())


def match(patterns: Mapping[str, Precision], names: Collection[str], searchable: Collection[str]) -> Plan:
    """Expands names and globs. An exact name beats a glob, and a later glob an earlier one.

    A layer without weights follows its neighbours, so it can only be held at FP32.
    """
    layers: dict[str, Precision] = {}
    for pattern, precision in sorted(patterns.items(), key=lambda item: item[0] in names):
        found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not found:
            raise InputError(f"'{pattern}' matches no layer. {suggest(pattern, names)}")
        if precision != "fp32" and not any(name in searchable for name in found):
            raise InputError(
                f"'{pattern}' matches only layers without weights, which follow their neighbours. They can be held "
                f"at fp32; for {precision}, set the Conv, Gemm or MatMul layers around them."
            )
        for name in found:
            layers.pop(name, None)
            if precision == "fp32" or name in searchable:
                layers[name] = precision
    return Plan(layers)
