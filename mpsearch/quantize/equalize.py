"""Evens out the ranges of a tensor's channels, which share one 8-bit scale.

A convolution's output channel can be multiplied by a gain if every convolution that reads it divides by the same.
So can a LayerNormalization's, before MatMul layers. The function is unchanged, and nothing is added at inference.
An activation such as GELU has no weights to take a gain, so a Mul follows it where an 8-bit MatMul layer reads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from mpsearch.graph import weights
from mpsearch.graph.editor import activations, constant, producer
from mpsearch.graph.network import Network
from mpsearch.quantize.identity import best_share, may_hold_skip
from mpsearch.quantize.scales import FP16_MAX

STRENGTH = 0.75  # below 1, since a channel's range on a few images is only an estimate
TOKEN_STRENGTH = 0.5  # as in SmoothQuant (Xiao et al., 2023): the weights take on half of the unevenness
MAX_GAIN = 32
# f(gain * x) == gain * f(x), channel by channel.
HOMOGENEOUS = frozenset({"Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"})
ACTIVATIONS = ("Gelu", "Mul")  # GELU, SiLU and gated units end in a Mul when they are written out


def _is_convolution(node: gs.Node) -> bool:
    return node.op in ("Conv", "ConvTranspose") and weights.has_weights(node)


def _carriers(network: Network, node: gs.Node) -> list[gs.Tensor]:
    """The inputs whose channel gains pass through this node into its output."""
    inputs, channels = activations(node), network.shapes.get(node.outputs[0].name, ())[1:2]
    alike = [
        t
        for t in inputs
        if network.shapes.get(t.name, ())[1:2] == channels and len(t.shape) == len(node.outputs[0].shape)
    ]
    if node.op in HOMOGENEOUS and len(node.outputs) == 1 and alike == [node.inputs[0]]:
        return alike
    if node.op in ("Add", "Sub") and len(alike) == 2:
        return alike
    if node.op == "Concat" and node.attrs["axis"] == 1 and len(inputs) == len(node.inputs):
        return inputs
    if node.op == "Mul" and (len(inputs) == 2 or constant(node, 0) is not None or constant(node, 1) is not None):
        gates = ("Sigmoid", "HardSigmoid")
        return (
            [t for t in alike if not ((source := producer(t)) and source.op in gates)][:1]
            if inputs[1:] != inputs[:1]
            else []
        )
    return []


def candidates(network: Network) -> set[str]:
    """The feature maps that come from convolutions alone."""
    names: set[str] = set()
    for node in network.graph.nodes:
        shape = list(node.outputs[0].shape or ())
        if len(shape) > 2 and shape[1] is not None and node.outputs[0].name in network.shapes:
            carriers = _carriers(network, node)
            if _is_convolution(node) or (carriers and all(tensor.name in names for tensor in carriers)):
                names.add(node.outputs[0].name)
    return names


def token_candidates(network: Network) -> set[str]:
    """The outputs of LayerNormalization and of ACTIVATIONS that only MatMul layers read. Their channels are last."""
    return {
        tokens.name
        for node in network.graph.nodes
        if node.op in ACTIVATIONS or _is_token_norm(node)
        if (tokens := node.outputs[0]).name not in network.view.exposed and weights.only_matmuls_read(tokens)
    }


def _is_token_norm(node: gs.Node) -> bool:
    constants = all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:])
    return node.op == "LayerNormalization" and node.attrs.get("axis", -1) == -1 and constants


def choose_token_gains(peaks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: np.maximum(peak / peak.max(), MAX_GAIN ** (-1 / TOKEN_STRENGTH)) ** -TOKEN_STRENGTH
        for name, peak in peaks.items()
        if 0 < peak.max() < np.inf
    }


def _components(links: Sequence[tuple[np.ndarray, np.ndarray]], count: int) -> np.ndarray:
    """A label for each of `count` channels, which is the same for those that are linked."""
    left, right = np.concatenate([np.zeros((2, 1), int), *map(np.array, links)], axis=1)
    return connected_components(coo_matrix((np.ones(len(left)), (left, right)), (count, count)), directed=False)[1]


def choose_gains(network: Network, peaks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`peaks` holds the largest magnitude in each channel of each feature map."""
    starts = np.cumsum([1, *map(len, peaks.values())])  # channel 0 stands for "cannot change"
    ids = {
        name: np.arange(start, start + len(peak)) for (name, peak), start in zip(peaks.items(), starts, strict=False)
    }
    fixed = [t.name for t in network.graph.inputs] + list(network.view.exposed)
    fixed += [name for name, peak in peaks.items() if not peak.max() < FP16_MAX / 2]
    links, relatives = [], []
    for node in network.graph.nodes:
        if _is_convolution(node):
            continue
        carriers = _carriers(network, node) if node.outputs[0].name in ids else []
        carriers = carriers if all(tensor.name in ids for tensor in carriers) else []
        fixed += [
            t.name for t in (*node.inputs, *([] if carriers else node.outputs)) if not any(t is c for c in carriers)
        ]
        sources = [ids[tensor.name] for tensor in carriers]
        for source in [np.concatenate(sources)] if node.op == "Concat" and sources else sources:
            links.append((source, ids[node.outputs[0].name]))
        relatives += [(source[:1], ids[node.outputs[0].name][:1]) for source in sources]
    for node in filter(_is_convolution, network.graph.nodes):  # both ends must be able to take a gain
        fixed += [] if node.outputs[0].name in ids else [node.inputs[0].name]
    links += [(ids[name], np.zeros_like(ids[name])) for name in fixed if name in ids]
    group, family = _components(links, starts[-1]), _components(relatives, starts[-1])
    families = {name: family[channels[0]] for name, channels in ids.items()}

    # What a ReLU is about to cut away does not count.
    counted = [
        name
        for name, tensor in network.graph.tensors().items()
        if name in ids and not network.view.only_reader(tensor, "Relu")
    ]
    tops = dict.fromkeys(families.values(), 1e-30)
    for name in counted:
        tops[families[name]] = max(tops[families[name]], float(peaks[name].max()))
    fill = np.zeros(group.max() + 1)
    for name in counted:
        np.maximum.at(fill, group[ids[name]], np.nan_to_num(peaks[name] / tops[families[name]], nan=1))
    gain = np.where(fill > 0, np.minimum(np.maximum(fill, 1e-30) ** -STRENGTH, MAX_GAIN), 1)
    gain[group[0]] = 1

    # A family can take one more factor as a whole. It brings a skip that is folded into its layer to 1.
    for node in filter(may_hold_skip, network.graph.nodes):
        source, result = (tensors[0].name for tensors in (node.inputs, node.outputs))
        if source in ids and result in ids and families[source] != families[result]:
            ratios = np.outer(gain[group[ids[result]]], 1 / gain[group[ids[source]]])
            if share := best_share(weights.matrix(node) * ratios[:, :, None]):
                members = np.concatenate([group[ids[name]] for name in ids if families[name] == families[result]])
                gain[members] /= 1 if group[0] in members else share
    return {
        name: gain[group[channels]].astype(np.float32)
        for name, channels in ids.items()
        if (gain[group[channels]] != 1).any()
    }


def equalize(network: Network, gains: Mapping[str, np.ndarray]) -> Network:
    editor, shapes, varying = network.edit(), dict(network.shapes), set(network.varying_shapes)
    for node in list(editor.graph.nodes):
        before, after = (gains.get(tensors[0].name) if tensors else None for tensors in (node.inputs, node.outputs))
        if node.op == "LayerNormalization" and after is not None:
            node.inputs = [node.inputs[0], *(editor.constant(node.name, t.values * after) for t in node.inputs[1:])]
        elif node.op in ACTIVATIONS and after is not None and weights.only_matmuls_read(node.outputs[0]):
            uneven, even = editor.detach(node)
            editor.op(node.name, "Mul", uneven, after.astype(np.float32), into=even)
            even.inputs[0].name = editor.name(node.name, weights.GAINS)
            shapes[uneven.name] = shapes[even.name]
            varying.update([uneven.name] if even.name in varying else [])
        elif weights.has_weights(node) and (before is not None or after is not None):
            matrix, bias = weights.matrix(node), weights.bias(node)
            if before is not None:
                matrix = matrix / before.reshape(len(matrix), 1, -1, 1)
            if after is not None:
                matrix, bias = matrix * after.reshape(len(matrix), -1, 1, 1), bias * after
            weights.assign(editor, node, matrix, bias)
    return replace(network, graph=editor.tidy(), shapes=shapes, varying_shapes=frozenset(varying))
