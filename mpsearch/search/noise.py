"""Measures each group's noise on the CPU, rerunning only what lies downstream of it.

The graph is cut into one segment for each group. Every segment is loaded twice, clean and with its group rounded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import onnxruntime as ort

from mpsearch import memory
from mpsearch.evaluate.metrics.interface import Metric
from mpsearch.graph.editor import Editor, captured, export
from mpsearch.graph.inputs import batch_size, batch_values
from mpsearch.graph.session import in_parallel, session, share_cores
from mpsearch.quantize.context import QuantizationContext, QuantizationPoint
from mpsearch.quantize.simulate import add_rounding

MULTIPLICATIONS = 6e9  # for each probe, which buys between 2 and 16 images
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
    context: QuantizationContext, metric: Metric, indices: Sequence[int], groups: Sequence[Sequence[QuantizationPoint]]
) -> list[float]:
    network, samples, ends = context.network, metric.samples, metric.noise_meters(context.network)
    batch = batch_size(network.inputs)
    lanes, threads = share_cores(batch_values(network.inputs))
    segments = _cut(context, groups, set(ends), threads)

    def finish(live: Values, start: int) -> Values:
        for segment in segments[start:]:
            live = segment.run(segment.clean, live)
        return live

    def one_batch(images: Sequence[int]) -> np.ndarray:
        live: Values = samples.feed(images)
        clean = finish(live, 0)
        meters = {name: meter(clean[name]) for name, meter in ends.items()}
        noise = np.zeros(len(groups))

        def record(number: int, disturbed: Values, start: int) -> None:
            result = finish(disturbed, start)
            noise[number] += sum(meter(result[name]) for name, meter in meters.items())

        for number, (source, *_) in enumerate(groups):
            if source.kind == "tensor" and source.name in live:
                params = context.scales.params(source.name)
                levels = np.rint(live[source.name] / np.float32(params.scale)).clip(
                    params.low - params.zero, params.high - params.zero
                )
                record(number, {**live, source.name: levels * np.float32(params.scale)}, 0)
        for position, segment in enumerate(segments):
            for number, runner in segment.noisy.items():
                record(number, segment.run(runner, live), position + 1)
            live = segment.run(segment.clean, live)
        return noise

    count = int(np.clip(MULTIPLICATIONS * batch / max(network.multiplications, 1), 2, 16))
    return np.mean(list(in_parallel(one_batch, samples.batches(indices[: max(count, batch)]), lanes)), axis=0).tolist()


def _cut(
    context: QuantizationContext, groups: Sequence[Sequence[QuantizationPoint]], ends: set[str], threads: int
) -> list[Segment]:
    order = [node for name, unit in context.units.items() for node in (unit, context.tails.get(name)) if node]
    needed, kept = set(ends), []
    for node in reversed(order):
        if any(tensor.name in needed for tensor in node.outputs):
            kept.append((node, set(needed)))
            needed = needed - {t.name for t in node.outputs} | {t.name for t in _reads(node)}
    group_of = {source: number for number, group in enumerate(groups) for source in group}
    last_sources = {group[-1] for group in groups}
    tensors, segments, nodes, sources = context.network.graph.tensors(), [], [], []
    for node, needed in reversed(kept):
        rounded = [
            QuantizationPoint("weights", node.name),
            *(QuantizationPoint("tensor", t.name) for t in node.outputs),
        ]
        own = [source for source in rounded if source in group_of]
        nodes.append(node)
        sources += own
        typed = all(name in context.network.shapes for name in needed)  # others cannot cross a cut
        if node is kept[0][0] or (typed and last_sources.intersection(own)):
            made = [tensor.name for member in nodes for tensor in member.outputs]
            inputs = list(dict.fromkeys(t.name for member in nodes for t in _reads(member) if t.name not in made))
            outputs = [name for name in made if name in needed]
            whole = context.network.graph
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
                add_rounding(editor, context, [source for source in sources if group_of[source] == number])
                noisy[number] = _load(editor.tidy(), threads)
            segments.append(Segment(inputs, outputs, _load(graph, threads), noisy, needed))
            nodes, sources = [], []
            memory.release()
    return segments


def _reads(node: gs.Node) -> list[gs.Tensor]:
    return [tensor for tensor in (*node.inputs, *captured(node)) if isinstance(tensor, gs.Variable) and tensor.name]


def _load(graph: gs.Graph, threads: int) -> ort.InferenceSession:
    return session(export(graph), intra_op_num_threads=threads, enable_mem_pattern=False)
