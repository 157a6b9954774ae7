"""mIoU's confusion matrices as nodes of a graph, which takes the masks to compare with as further inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from mpsearch.data.iou import margins
from mpsearch.data.outputs import MaskOutput
from mpsearch.evaluate.metrics.interface import Outputs, Records
from mpsearch.evaluate.metrics.miou import MeanIoU, Record
from mpsearch.graph.editor import Editor, ints
from mpsearch.graph.inputs import batch_size

TRUTH, CONFUSION = "mpsearch_truth_{}_{}", "mpsearch_confusion_{}_{}"


@dataclass(frozen=True)
class CountsInGraph:
    metric: MeanIoU

    def add_to(self, editor: Editor) -> None:
        metric, graph = self.metric, editor.graph
        batch, tensors = batch_size(metric.samples.inputs), {tensor.name: tensor for tensor in graph.outputs}
        predicted = [_one_hot(editor, output, tensors[output.name], batch) for output in metric.outputs]
        graph.outputs = []
        for number, against in metric.comparisons:
            output = metric.outputs[number]
            truth = gs.Variable(TRUTH.format(number, against), np.int32, [batch, output.height, 1, output.width])
            matches = editor.op("score", "Equal", truth, np.arange(output.classes, dtype=np.int32)[:, None])
            ones = editor.op("score", "Cast", matches, to=onnx.TensorProto.FLOAT)
            # A product for each row of the image: many small ones fill a GPU better than one long one.
            rows = editor.op("score", "MatMul", ones, predicted[number])
            confusion = gs.Variable(CONFUSION.format(number, against), np.float32, [batch, *[output.classes] * 2])
            graph.inputs.append(truth)
            graph.outputs.append(editor.op("score", "ReduceSum", rows, ints(1), into=confusion, keepdims=0))

    def feed(self, batch: Sequence[int]) -> dict[str, np.ndarray]:
        metric, images = self.metric, np.resize(batch, batch_size(self.metric.samples.inputs))
        return {
            TRUTH.format(*pair): np.array([metric.expected(index, *pair)[:, None] for index in images], np.int32)
            for pair in metric.comparisons
        }

    def records(self, outputs: Outputs) -> Records:
        counts = np.repeat(self.metric.no_counts()[None], batch_size(self.metric.samples.inputs), 0)
        for number, against in self.metric.comparisons:
            confusion = outputs[CONFUSION.format(number, against)]
            counts[:, number, against, :, : confusion.shape[1]] = margins(confusion.astype(np.int64))
        return list(map(Record, counts))


def _one_hot(editor: Editor, output: MaskOutput, tensor: gs.Tensor, batch: int) -> gs.Variable:
    """The predicted class as (batch, height, width, classes)."""
    if output.channels > 1:
        first = -4 if output.depth > 1 else -3
        tensor = editor.op("score", "ArgMax", tensor, axis=-1 if output.channels_last else first, keepdims=0)
    elif output.threshold is not None:
        wide = editor.op("score", "Cast", tensor, to=onnx.TensorProto.FLOAT)
        tensor = editor.op("score", "Greater", wide, np.float32(output.threshold))
    labels = editor.op("score", "Cast", tensor, to=onnx.TensorProto.INT32)
    column = editor.op("score", "Reshape", labels, ints(batch, output.height, output.width, 1))
    matches = editor.op("score", "Equal", column, np.arange(output.classes, dtype=np.int32))
    return editor.op("score", "Cast", matches, to=onnx.TensorProto.FLOAT)
