"""Ties a built model's kernels back to the layers of the network."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mpsearch.backends.interface import Kernel
from mpsearch.config.plan import EIGHT_BIT, Precision
from mpsearch.graph.editor import MARK
from mpsearch.quantize.context import QuantizationContext


@dataclass(frozen=True)
class Profile:
    built: dict[str, Precision]  # by searchable layer: what it really runs in, where the runtime says
    ms: dict[str, float]  # by unit, with the copies and changes of layout that are made for it
    conversions_ms: float
    crossing_ms: float | None = None  # the conversions that are in no unit's time: mostly to and from 8 bits
    shortest_ms: float = 0.0  # of any kernel: about what a GPU takes to start one, however little it does


def unit_named(name: str, context: QuantizationContext) -> str | None:
    """The unit of a node, of what was added on its behalf, or of a tensor. TensorRT numbers a node's further layers,
    and joins a Concat's name to that of an input which it quantizes ahead of it."""
    for known in (name, name.rpartition(MARK)[0], re.sub(r"_\d+$", "", name)):
        if known in context.unit_of:
            return context.unit_of[known]
    heads = (name[: mark.start()] for mark in reversed(list(re.finditer("_", name))))
    concats = (head for head in heads if head in context.units and context.units[head].op == "Concat")
    return context.makers.get(name) or next(concats, None)


def units_of(kernels: Sequence[Kernel], context: QuantizationContext) -> list[list[str]]:
    """For each kernel. One that stands for a run of nodes gets those that no other kernel names."""
    found = [
        list(dict.fromkeys(filter(None, (unit_named(name, context) for name in kernel.sources)))) for kernel in kernels
    ]
    named = {unit for kernel, units in zip(kernels, found, strict=True) if not kernel.conversion for unit in units}
    order = list(context.units)
    for kernel, units in zip(kernels, found, strict=True):
        if kernel.opaque and units:
            units += [unit for unit in order[order.index(units[0]) : order.index(units[-1])] if unit not in named]
    return found


def _crosses(kernel: Kernel) -> bool:
    return set(kernel.inputs).isdisjoint(EIGHT_BIT) != set(kernel.outputs).isdisjoint(EIGHT_BIT)


def _leaves_eight_bits(kernel: Kernel | None) -> bool:
    """An 8-bit layer writes floats in its own layout, so the change of layout after it is part of the crossing."""
    return bool(kernel and kernel.multiplies and kernel.precision in EIGHT_BIT and _crosses(kernel))


def attribute(kernels: Sequence[Kernel], context: QuantizationContext, total_ms: float | None = None) -> Profile:
    """Profiling slows kernels down, so their times are scaled to add up to `total_ms`."""
    profiled = sum(kernel.ms or 0 for kernel in kernels)
    scale = total_ms / profiled if total_ms and profiled else 1.0
    times: defaultdict[str, float] = defaultdict(float)
    cores: dict[str, Kernel] = {}
    conversions = crossing = 0.0
    for before, kernel, units in zip([None, *kernels], kernels, units_of(kernels, context), strict=False):
        ms, layers = scale * (kernel.ms or 0), [name for name in units if name in context.network.layers]
        if kernel.conversion:
            conversions += ms
            if _crosses(kernel) or _leaves_eight_bits(before) or not units:
                crossing += ms
                continue
        for name in layers or units:
            times[name] += ms / len(layers or units)
        for name in () if kernel.conversion else layers:  # a layer may be a product and pointwise steps around it
            cores[name] = max(cores.get(name, kernel), kernel, key=lambda k: (k.multiplies, k.ms or 0))
    built = {name: kernel.precision for name, kernel in cores.items() if kernel.precision}
    shortest = min((kernel.ms for kernel in kernels if kernel.ms), default=0)
    return Profile(built, dict(times), conversions, crossing, scale * shortest)
