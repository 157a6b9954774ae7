"""A prepared model, with the shape of every tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime as ort

from mpsearch.graph.editor import SEARCHABLE, Editor, attach_biases, export, export_light, is_float
from mpsearch.graph.inputs import ModelInput, Shape, ends, resample
from mpsearch.graph.session import CORES, session
from mpsearch.graph.varying import varying_tensors
from mpsearch.graph.weights import has_weights, matrix

Feed = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Network:
    """Nothing edits `graph`: work on `edit()`. A tensor's own `shape` has None where it is dynamic."""

    graph: gs.Graph
    inputs: tuple[ModelInput, ...]
    shapes: Mapping[str, Shape] = field(repr=False)  # at the `opt` input shape, for one batch
    varying_shapes: frozenset[str] = frozenset()  # the tensors that have another size for another picture

    @cached_property
    def nodes(self) -> dict[str, gs.Node]:
        return {node.name: node for node in self.graph.nodes}

    @cached_property
    def layers(self) -> dict[str, gs.Node]:
        """The searchable layers, in running order."""
        return {name: node for name, node in self.nodes.items() if node.op in SEARCHABLE and is_float(node.outputs[0])}

    @cached_property
    def view(self) -> Editor:
        """For its questions only."""
        return Editor(self.graph)

    @cached_property
    def multiplications(self) -> int:
        """By the layers with weights, for one batch."""
        return sum(
            self.size(node.outputs[0].name) * matrix(node)[0, 0].size
            for node in self.layers.values()
            if has_weights(node)
        )

    def size(self, tensor: str) -> int:
        return math.prod(self.shapes.get(tensor, ()))

    def edit(self) -> Editor:
        return Editor(self.graph.copy())

    def serialize(self) -> bytes:
        return export(self.graph).SerializeToString()


def annotate(given: gs.Graph, inputs: Sequence[ModelInput], feed: Feed | None = None) -> Network:
    """Shapes are measured by running the model, since inference gives up on shape arithmetic."""
    model, weights = export_light(given)
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(model))
    editor = Editor(graph.copy())
    tensors = [
        tensor
        for tensor in (*editor.graph.inputs, *(output for node in editor.graph.nodes for output in node.outputs))
        if tensor.name and tensor.dtype is not None and tensor.type == "tensor_type"
    ]
    outputs = [editor.op("shape", "Shape", tensor) for tensor in tensors]
    runner = session(
        export(editor.graph, outputs=outputs),
        graph_optimization_level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
        execution_order=ort.ExecutionOrder.PRIORITY_BASED,  # takes each Shape at once, which frees its tensor
        intra_op_num_threads=CORES,
    )
    feed = feed or {
        entry.name: np.full(entry.shape.opt, entry.settings.values.opt if entry.settings.values else 1, entry.dtype)
        for entry in inputs
    }
    measured = [runner.run(None, resample(feed, shapes) | weights) for shapes in ends(inputs).values()]
    for tensor in graph.inputs[len(given.inputs) :]:
        tensor.to_constant(weights[tensor.name])
    del graph.inputs[len(given.inputs) :]
    attach_biases(graph)
    own, shapes, may_vary, varying = graph.tensors(), {}, varying_tensors(graph), set()
    for tensor, seen in zip(tensors, zip(*measured, strict=True), strict=True):
        if isinstance(kept := own.get(tensor.name), gs.Variable):
            shapes[tensor.name] = tuple(seen[0].tolist())
            fixed = [int(dims[0]) if len(set(dims)) == 1 else None for dims in zip(*seen, strict=False)]
            if tensor.name in may_vary:  # one batch does not show which dimensions are fixed
                inferred = kept.shape if len(kept.shape or ()) == len(fixed) else [None] * len(fixed)
                fixed = [size if size == known else None for size, known in zip(fixed, inferred or (), strict=True)]
                if None in fixed:
                    varying.add(tensor.name)
            kept.shape = fixed
    return Network(graph, tuple(inputs), shapes, frozenset(varying))
