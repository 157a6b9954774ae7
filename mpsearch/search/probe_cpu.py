"""Measures each group's noise on the CPU, rerunning only what lies downstream of it.

The graph is cut into one segment for each group. Every segment is loaded twice, clean and with its group rounded.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import onnxruntime as ort

from mpsearch.data.metrics import Metric, mask_metric
from mpsearch.data.outputs import MaskOutput, decoding
from mpsearch.model.graph import Editor, captured, export
from mpsearch.model.inputs import batch_size, batch_values
from mpsearch.model.session import in_parallel, session, share_cores
from mpsearch.quantize.placement import Layout, Site
from mpsearch.quantize.simulate import add_rounding

MULTIPLICATIONS = 6e9  # for each probe, which buys between 2 and 16 images
CLOSE_CALLS = 0.2  # the share of pixels, those nearest to changing class, on which noise is measured
Values = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Segment:
    inputs: list[str]
    outputs: list[str]
    clean: ort.InferenceSession
    noisy: dict[int, ort.InferenceSession]  # by group
    needed_after: set[str]

    def run(self, runner: ort.InferenceSession, live: Values) -> dict[str, np.ndarray]:
        made = zip(self.outputs, runner.run(None, {name: live[name] for name in self.inputs}), strict=True)
        return {name: values for name, values in (*live.items(), *made) if name in self.needed_after}


def probe_on_cpu(
    layout: Layout, metric: Metric, indices: Sequence[int], groups: Sequence[Sequence[Site]]
) -> list[float]:
    network, samples = layout.network, metric.samples
    masks = mask_metric(metric)
    outputs = {output.name: output for output in masks.outputs} if masks else {}
    ends: dict[str, MaskOutput | None] = {}
    for tensor in (tensor for tensor in network.graph.outputs if tensor.name in metric.scored):
        # Noise is read from the class scores, before any ArgMax or Softmax hides it.
        steps = decoding(tensor) if tensor.name in outputs else []
        ends[(steps[-1].inputs[0] if steps else tensor).name] = outputs.get(tensor.name)
    batch = batch_size(network.inputs)
    lanes, threads = share_cores(batch_values(network.inputs))
    segments = _cut(layout, groups, set(ends), threads)

    def finish(live: Values, start: int) -> Values:
        for segment in segments[start:]:
            live = segment.run(segment.clean, live)
        return live

    def one_batch(images: Sequence[int]) -> np.ndarray:
        live: Values = samples.feed(images)
        clean = finish(live, 0)
        meters = {name: _meter(clean[name], output) for name, output in ends.items()}
        noise = np.zeros(len(groups))

        def record(number: int, disturbed: Values, start: int) -> None:
            result = finish(disturbed, start)
            noise[number] += sum(meter(result[name]) for name, meter in meters.items())

        for number, (source, *_) in enumerate(groups):
            if source.kind == "tensor" and source.name in live:
                grid = layout.scales.grid(source.name)
                levels = np.rint(live[source.name] / np.float32(grid.scale)).clip(
                    grid.low - grid.zero, grid.high - grid.zero
                )
                record(number, {**live, source.name: levels * np.float32(grid.scale)}, 0)
        for position, segment in enumerate(segments):
            for number, runner in segment.noisy.items():
                record(number, segment.run(runner, live), position + 1)
            live = segment.run(segment.clean, live)
        return noise

    count = int(np.clip(MULTIPLICATIONS * batch / max(network.multiplications, 1), 2, 16))
    return np.mean(list(in_parallel(one_batch, samples.batches(indices[: max(count, batch)]), lanes)), axis=0).tolist()


def _cut(layout: Layout, groups: Sequence[Sequence[Site]], ends: set[str], threads: int) -> list[Segment]:
    order = [node for name, unit in layout.units.items() for node in (unit, layout.tails.get(name)) if node]
    needed, kept = set(ends), []
    for node in reversed(order):
        if any(tensor.name in needed for tensor in node.outputs):
            kept.append((node, set(needed)))
            needed = needed - {t.name for t in node.outputs} | {t.name for t in _reads(node)}
    group_of = {source: number for number, group in enumerate(groups) for source in group}
    last_sources = {group[-1] for group in groups}
    tensors, segments, nodes, sources = layout.network.graph.tensors(), [], [], []
    for node, needed in reversed(kept):
        own = [
            s for s in (Site("weights", node.name), *(Site("tensor", t.name) for t in node.outputs)) if s in group_of
        ]
        nodes.append(node)
        sources += own
        typed = all(name in layout.network.shapes for name in needed)  # others cannot cross a cut
        if node is kept[0][0] or (typed and last_sources.intersection(own)):
            made = [tensor.name for member in nodes for tensor in member.outputs]
            inputs = list(dict.fromkeys(t.name for member in nodes for t in _reads(member) if t.name not in made))
            outputs = [name for name in made if name in needed]
            whole = layout.network.graph
            graph = gs.Graph(
                nodes,
                [tensors[n] for n in inputs],
                [tensors[n] for n in outputs],
                opset=whole.opset,
                import_domains=whole.import_domains,
                functions=whole.functions,
            )
            noisy = {}
            for number in dict.fromkeys(map(group_of.__getitem__, sources)):
                editor = Editor(graph.copy())
                add_rounding(editor, layout, [source for source in sources if group_of[source] == number])
                noisy[number] = _load(editor.tidy(), threads)
            segments.append(Segment(inputs, outputs, _load(graph, threads), noisy, needed))
            nodes, sources = [], []
    return segments


def _reads(node: gs.Node) -> list[gs.Tensor]:
    return [tensor for tensor in (*node.inputs, *captured(node)) if isinstance(tensor, gs.Variable) and tensor.name]


def _load(graph: gs.Graph, threads: int) -> ort.InferenceSession:
    return session(export(graph), intra_op_num_threads=threads, enable_mem_pattern=False)


def _meter(clean: np.ndarray, output: MaskOutput | None) -> Callable[[np.ndarray], float]:
    """Noise is what moves the gap between the two best classes where that gap is small. mIoU counts every class
    alike, so a pixel of a small class weighs more. Other outputs are judged by their relative error."""
    classes = output.levels if output else 0
    axes = (1, -1) if output and not output.multilabel else ()
    axis = next((axis for axis in axes if clean.ndim > 2 and clean.shape[axis] == classes), None)
    if axis is None and not (classes == 2 and clean.dtype.kind == "f"):
        power = max(float(np.square(clean, dtype=np.float64).sum()), 1e-30)
        return lambda noisy: (
            float(np.square(noisy.astype(np.float32) - clean).sum()) / power if noisy.shape == clean.shape else 1.0
        )

    def table(values: np.ndarray) -> np.ndarray:
        if axis is None:  # channels whose signs are the classes
            return np.stack([np.zeros(values.size, values.dtype), values.ravel()], 1)
        return np.moveaxis(values, axis, -1).reshape(-1, classes)

    scores = table(clean)
    second, first = np.argsort(scores)[:, -2:].T
    gaps = np.take_along_axis(scores, first[:, None], 1)[:, 0] - np.take_along_axis(scores, second[:, None], 1)[:, 0]
    close = np.argsort(gaps)[: max(1, int(CLOSE_CALLS * len(gaps)))]
    sizes = np.bincount(first, minlength=classes) / len(first) + 0.01
    first, second, gaps = first[close], second[close], gaps[close]
    weight = 1 / sizes[first] + 1 / sizes[second]
    weight /= weight.sum() * max(float(gaps[-1]) ** 2, 1e-12)

    def meter(noisy: np.ndarray) -> float:
        moved = table(noisy)
        return float(np.square(moved[close, first] - moved[close, second] - gaps) @ weight)

    return meter
