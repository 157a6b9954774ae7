"""How much noise the rounding of each tensor and each layer's weights adds to the model's answer.

Sources are probed in groups of neighbours, which bounds the cost on very deep models. Within a group, what was
measured is shared out by each source's own signal-to-noise ratio.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mpsearch.quantize.context import QuantizationContext, QuantizationPoint

MAX_PROBES = 96
Sensitivity = dict[QuantizationPoint, float]
Probe = Callable[[Sequence[Sequence[QuantizationPoint]]], Sequence[float]]  # the noise that each group adds alone


def own_noise(context: QuantizationContext, source: QuantizationPoint) -> float:
    scales = context.scales
    noise = (
        scales.tensor_noise(source.name) if source.kind == "tensor" else float(scales.table.weight_noise[source.name])
    )
    return max(noise, 1e-10)


def groups(context: QuantizationContext) -> list[list[QuantizationPoint]]:
    """Each input is a group, since the first layer's precision hangs on it. Other groups end at a rounded tensor."""
    sources = {source for point in context.int8_points() for source in context.noise_sources(point)}
    found = [
        [QuantizationPoint("tensor", tensor.name)]
        for tensor in context.network.graph.inputs
        if QuantizationPoint("tensor", tensor.name) in sources
    ]
    steps = []
    for name, node in context.units.items():
        own = [
            QuantizationPoint("weights", name),
            *(QuantizationPoint("tensor", tensor.name) for tensor in context.outputs(node)),
        ]
        if step := [source for source in own if source in sources]:
            steps.append(step)
    for part in np.array_split(np.arange(len(steps)), min(len(steps), MAX_PROBES)) if steps else ():
        found.append([source for index in part for source in steps[index]])
    return found


def measure_sensitivity(context: QuantizationContext, probe: Probe) -> Sensitivity:
    sensitivity: Sensitivity = {}
    parts = groups(context)
    for group, noise in zip(parts, probe(parts) if parts else (), strict=True):
        own = np.array([own_noise(context, source) for source in group])
        sensitivity.update(
            zip(group, (np.nan_to_num(noise, nan=1e6, posinf=1e6) * own / own.sum()).tolist(), strict=True)
        )
    return sensitivity
