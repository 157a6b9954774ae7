"""Rewrites into an equal graph with less to do. Each rule looks at one node and says whether it changed anything."""

import bisect
import logging
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from mpsearch.graph import weights
from mpsearch.graph.editor import TO_NCHW, Editor, constant, producer, scalar
from mpsearch.graph.network import Feed, Network, annotate
from mpsearch.graph.padding import pad_depthwise
from mpsearch.graph.prepare import difference
from mpsearch.graph.tokens import linear_as_conv, patches_as_matmul, tokens_last
from mpsearch.graph.upsampling import conv_before_resize

logger = logging.getLogger(__name__)
MAX_FAULTS = 8  # each takes a bisection to find. After these, the steps before the last one are kept
TINY = 1e-20
Rule = Callable[[Editor, gs.Node], bool]


def rewrite(network: Network, keep: Collection[str], feed: Feed, expected: Feed) -> Network:
    """Layers in `keep` stay as they are. A step that fails, or changes the outputs from `expected`, is left out."""
    return forms(network, keep, feed, expected)[0]


def forms(network: Network, keep: Collection[str], feed: Feed, expected: Feed) -> list[Network]:
    """The rewritten model, and then the form with fewer rewrites that stored runs may have.

    Stored studies are found by the nodes of the last form, so the rules that make it cannot change."""
    rules: list[Rule] = [_flush_tiny_weights, _same_size_resize, _empty_mask, _softmax_guard, _hard_swish, _fold_affine]
    rules += [tokens_last, partial(conv_before_resize, network=network, to_copy_less=False)]
    whole = _apply([*rules, _merge_linear, pad_depthwise], network, keep, feed, expected)

    def merge_into_new(editor: Editor, node: gs.Node) -> bool:
        """`form_with` needs each form to have a layer with a name of its own."""
        first = producer(node.inputs[0]) if node.inputs else None
        return first is not None and first.name not in whole.nodes and _merge_linear(editor, node)

    rules = [partial(conv_before_resize, network=whole, to_copy_less=True), linear_as_conv, patches_as_matmul]
    best = _apply([*rules, merge_into_new], whole, keep, feed, expected)
    return [whole] if best is whole else [best, whole]


def form_with(layers: Collection[str], among: Sequence[Network]) -> Network:
    """The form that something stored was made for, by the layers that it names."""
    return min(among, key=lambda form: len(form.layers.keys() ^ layers))


def _apply(rules: Sequence[Rule], network: Network, keep: Collection[str], feed: Feed, expected: Feed) -> Network:
    faulty: set[tuple[int, str]] = set()

    def attempt(limit: float) -> tuple[Network | None, list[tuple[int, str]]]:
        """Takes at most `limit` steps. Returns the result if it is right, and the steps, each a rule and a node."""
        editor, taken = Editor(network.graph.copy(), keep), list[tuple[int, str]]()
        try:
            for number, rule in enumerate(rules):
                before = len(taken)
                for node in list(editor.graph.nodes):
                    if node.outputs and node.name not in keep and (number, node.name) not in faulty:
                        taken.append((number, node.name))
                        if len(taken) > limit or not rule(editor, node):
                            taken.pop()
                if len(taken) > before:
                    editor.tidy()
            result = annotate(editor.graph, network.inputs, feed) if taken else network
            if not (taken and (mismatch := difference(result, feed, expected))):
                return result, taken
            logger.debug("After %d rewrites, %s", len(taken), mismatch)
        except Exception:  # whatever a rule, ONNX or ONNX Runtime makes of a wrong graph
            logger.debug("Rewriting failed after %d steps", len(taken), exc_info=True)
        return None, taken

    while len(faulty) < MAX_FAULTS:
        result, taken = attempt(math.inf)
        if result:
            return result
        first = bisect.bisect_left(range(len(taken) - 1), True, key=lambda step: attempt(step + 1)[0] is None)
        logger.warning("Leaving out a rewrite at layer '%s', which would break the model", taken[first][1])
        faulty.add(taken[first])
    return attempt(first)[0] or network


def _with_constant(node: gs.Node) -> tuple[gs.Tensor, np.ndarray | None]:
    """The computed operand of a binary operator, and the constant one."""
    swap = int(node.op != "Div" and isinstance(node.inputs[0], gs.Constant))
    return node.inputs[swap], constant(node, 1 - swap)


def _bypass(editor: Editor, node: gs.Node, source: gs.Tensor) -> bool:
    """Drops a node that only hands `source` on, unless its output is known outside by name."""
    if node.outputs[0].name in editor.exposed:
        return False
    editor.redirect(editor.remove(node), source)
    return True


def _flush_tiny_weights(editor: Editor, node: gs.Node) -> bool:
    """Weight decay leaves weights whose products are subnormal, which Intel processors take many times longer over."""
    if not weights.has_weights(node):
        return False
    matrix = weights.matrix(node)
    tiny = (matrix != 0) & (np.abs(matrix) < TINY)
    if tiny.any():
        weights.assign(editor, node, np.where(tiny, 0, matrix), weights.bias(node))
    return bool(tiny.any())


def _same_size_resize(editor: Editor, node: gs.Node) -> bool:
    if node.op != "Resize" or len(node.inputs) < 4:
        return False
    source, shape = node.inputs[0], node.inputs[0].shape
    cropping = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropping or shape is None or None in shape[1:] or shape != node.outputs[0].shape:
        return False
    return _bypass(editor, node, source)


def _empty_mask(editor: Editor, node: gs.Node) -> bool:
    """PyTorch exports attention without a mask as attention with a mask of zeros."""
    if node.op != "Add":
        return False
    x, mask = _with_constant(node)
    if mask is None or mask.any() or x.shape is None or x.shape != node.outputs[0].shape:
        return False
    return _bypass(editor, node, x)


def _softmax_guard(editor: Editor, node: gs.Node) -> bool:
    """PyTorch replaces the NaN of an attention row that is all masked, and without a mask there is none."""
    test = editor.private_producer(node.inputs[0], "IsNaN") if node.op == "Where" else None
    if test is None or test.inputs[0] is not node.inputs[2]:
        return False
    softmax = producer(node.inputs[2])
    scores = producer(softmax.inputs[0]) if softmax and softmax.op == "Softmax" else None
    return scores is not None and scores.op == "MatMul" and _bypass(editor, node, node.inputs[2])


def _hard_swish(editor: Editor, node: gs.Node) -> bool:
    """x * HardSigmoid(x), or Paddle's x * Clip(x + 3, 0, 6) / 6, becomes one node."""
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        if squash := editor.private_producer(gate, "HardSigmoid"):
            slope, middle = squash.attrs.get("alpha", 0.2), squash.attrs.get("beta", 0.5)
            last = node if squash.inputs[0] is x and np.allclose((slope, middle), (1 / 6, 0.5)) else None
        elif (squash := editor.private_producer(gate, "Clip")) and (
            add := editor.private_producer(squash.inputs[0], "Add")
        ):
            last = editor.only_reader(node.outputs[0], "Div")
            numbers = (scalar(add, 1), scalar(squash, 1), scalar(squash, 2), last and scalar(last, 1))
            last = last if add.inputs[0] is x and numbers == (3, 0, 6, 6) else None
        else:
            continue
        if last:
            output = editor.remove(last)
            node.op, node.inputs, node.outputs = "HardSwish", [x], [output]
            return True
    return False


def _fold_affine(editor: Editor, node: gs.Node) -> bool:
    """A constant scale or shift moves into the layer before it. A single number also passes reshapes on the way."""
    if node.op == "BatchNormalization":
        x, values = node.inputs[0], [tensor.values for tensor in node.inputs[1:] if isinstance(tensor, gs.Constant)]
        if len(values) != 4 or x.shape is None:
            return False
        gamma, beta, mean, variance = (value.reshape(-1, *[1] * (len(x.shape) - 2)) for value in values)
        scale = gamma / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        shift = beta - mean * scale
    elif node.op in ("Mul", "Div", "Add") and (value := _with_constant(node)[1]) is not None:
        x = _with_constant(node)[0]
        scale = 1 / value if node.op == "Div" else value if node.op == "Mul" else np.ones_like(value)
        shift = value if node.op == "Add" else np.zeros_like(value)
    else:
        return False
    tensor = x
    while scale.size == 1 and (step := editor.private_producer(tensor, "Reshape", "Transpose")):
        tensor = step.inputs[0]
    layer = editor.private_producer(tensor, "Conv", "ConvTranspose", "Gemm", "MatMul")
    if layer is None or not weights.has_weights(layer) or x.shape is None or x.shape != node.outputs[0].shape:
        return False
    aligned = (1,) * (len(x.shape) - scale.ndim) + scale.shape
    if scale.size > 1 and aligned[weights.channel_axis(layer)] != scale.size:
        return False
    matrix = weights.matrix(layer)
    factors = np.broadcast_to(scale.ravel(), len(weights.bias(layer)))
    weights.assign(
        editor, layer, matrix * factors.reshape(*matrix.shape[:2], 1, 1), weights.bias(layer) * factors + shift.ravel()
    )
    x.inputs[0].outputs[0] = editor.remove(node)
    return True


def _merge_linear(editor: Editor, node: gs.Node) -> bool:
    """A 1x1 convolution straight after a MatMul or another convolution joins it, if that leaves fewer weights."""
    if not weights.is_pointwise(node):
        return False
    transpose = editor.private_producer(node.inputs[0], "Transpose")
    reshape = transpose and editor.private_producer(transpose.inputs[0], "Reshape")
    if transpose and reshape and list(transpose.attrs.get("perm", ())) == TO_NCHW and constant(reshape, 1) is not None:
        first = editor.private_producer(reshape.inputs[0], "MatMul", "Gemm")
    else:
        first, reshape = editor.private_producer(node.inputs[0], "Conv"), None
    if first is None or weights.kind(first) not in ("conv", "matmul"):
        return False
    before, after = weights.matrix(first)[0], weights.matrix(node)[0, :, :, 0]
    if len(before) != after.shape[1] or len(after) * before[0].size >= before.size + after.size:
        return False
    merged = np.tensordot(after.astype(np.float64), before, 1)[None]
    weights.assign(editor, first, merged, after @ weights.bias(first) + weights.bias(node))
    if reshape:
        reshape.inputs[1] = editor.constant(reshape.name, np.append(reshape.inputs[1].values[:-1], len(after)))
    last = producer(node.inputs[0])
    assert last is not None
    last.outputs[0] = editor.remove(node)
    return True
