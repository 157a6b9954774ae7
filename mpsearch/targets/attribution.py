"""Ties a built model's kernels back to the layers of the network."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mpsearch.model.graph import MARK
from mpsearch.plan import Precision
from mpsearch.quantize.placement import Layout
from mpsearch.targets.base import Kernel


@dataclass(frozen=True)
class Profile:
    built: dict[str, Precision]  # by searchable layer: what it really runs in, where the runtime says
    ms: dict[str, float]  # by unit
    conversions_ms: float


def attribute(kernels: Sequence[Kernel], layout: Layout, total_ms: float | None = None) -> Profile:
    """Profiling slows kernels down, so their times are scaled to add up to `total_ms`."""
    profiled = sum(kernel.ms or 0 for kernel in kernels)
    scale = total_ms / profiled if total_ms and profiled else 1.0
    times: defaultdict[str, float] = defaultdict(float)
    cores: dict[str, Kernel] = {}
    for kernel in (kernel for kernel in kernels if not kernel.conversion):
        names = [name if name in layout.unit_of else name.rpartition(MARK)[0] for name in kernel.sources]
        units = list(dict.fromkeys(layout.unit_of[name] for name in names if name in layout.unit_of))
        layers = [name for name in units if name in layout.network.layers]
        for name in layers or units:
            times[name] += scale * (kernel.ms or 0) / len(layers or units)
        for name in layers:  # a layer may be split into a product and pointwise steps around it
            cores[name] = max(cores.get(name, kernel), kernel, key=lambda k: (k.multiplies, k.ms or 0))
    built = {name: kernel.precision for name, kernel in cores.items() if kernel.precision}
    return Profile(built, dict(times), scale * sum(kernel.ms or 0 for kernel in kernels if kernel.conversion))
