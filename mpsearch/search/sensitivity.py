"""How much noise the rounding of each tensor and each layer's weights adds to the model's answer.

Sources are probed in groups of neighbours, which bounds the cost on very deep models. Within a group, what was
measured is shared out by each source's own signal-to-noise ratio.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mpsearch.model import weights
from mpsearch.quantize.placement import Layout, Site

MAX_PROBES = 96
Sensitivity = dict[Site, float]
Probe = Callable[[Sequence[Sequence[Site]]], Sequence[float]]  # the noise that each group of sources adds alone


def eight_bit_sites(layout: Layout) -> list[Site]:
    """Every site that some INT8 plan could use, in running order."""
    table = layout.scales.table
    layers = [
        name
        for name, node in layout.network.layers.items()
        if layout.calibrated(node) and (name in table.weight_levels or weights.kind(node) == "attention")
    ]
    plan = dict.fromkeys(layout.network.layers, "fp32") | dict.fromkeys(layers, "int8")
    return list(layout.place(plan).sites)  # type: ignore[arg-type]


def own_noise(layout: Layout, source: Site) -> float:
    scales = layout.scales
    noise = (
        scales.tensor_noise(source.name) if source.kind == "tensor" else float(scales.table.weight_noise[source.name])
    )
    return max(noise, 1e-10)


def groups(layout: Layout) -> list[list[Site]]:
    """Each input is a group, since the first layer's precision hangs on it. Other groups end at a rounded tensor."""
    sources = {source for site in eight_bit_sites(layout) for source in layout.noise_sources(site)}
    found = [
        [Site("tensor", tensor.name)]
        for tensor in layout.network.graph.inputs
        if Site("tensor", tensor.name) in sources
    ]
    steps = []
    for name, node in layout.units.items():
        own = [Site("weights", name), *(Site("tensor", tensor.name) for tensor in layout.outputs(node))]
        if step := [source for source in own if source in sources]:
            steps.append(step)
    for part in np.array_split(np.arange(len(steps)), min(len(steps), MAX_PROBES)) if steps else ():
        found.append([source for index in part for source in steps[index]])
    return found


def measure_sensitivity(layout: Layout, probe: Probe) -> Sensitivity:
    sensitivity: Sensitivity = {}
    parts = groups(layout)
    for group, noise in zip(parts, probe(parts) if parts else (), strict=True):
        own = np.array([own_noise(layout, source) for source in group])
        sensitivity.update(
            zip(group, (np.nan_to_num(noise, nan=1e6, posinf=1e6) * own / own.sum()).tolist(), strict=True)
        )
    return sensitivity
