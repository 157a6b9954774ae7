"""Finds each layer of one network in another of the same architecture, whatever the exporter has called it."""

import difflib
from collections import defaultdict
from collections.abc import Hashable

import onnx_graphsurgeon as gs

from mpsearch.errors import first_few
from mpsearch.graph.editor import SEARCHABLE, activations, constant, producer
from mpsearch.graph.network import Network
from mpsearch.graph.weights import is_gains

PLUMBING = frozenset({"Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})  # exporters vary
UNORDERED = frozenset({"Add", "Mul", "Sum", "Max", "Min"})


def _kind(network: Network, node: gs.Node) -> Hashable:
    weights = constant(node, 1) if node.name in network.layers else None
    spread = tuple(step for step in node.attrs.get("dilations", ()) if step != 1)
    return node.op, None if weights is None else weights.shape, network.shapes.get(node.outputs[0].name), spread


def _is_plumbing(node: gs.Node) -> bool:
    return node.op in PLUMBING or is_gains(node)


def _steps(network: Network) -> list[gs.Node]:
    return [
        node
        for node in network.graph.nodes
        if node.name in network.layers or (activations(node) and not _is_plumbing(node))
    ]


def _places(network: Network) -> dict[Hashable, list[str]]:
    """The nodes, by all that lies before and after each. Only twins share a place."""
    steps, before, readers = _steps(network), dict[str, int](), defaultdict(list)
    for node in steps:
        sources = []
        for port, tensor in enumerate(activations(node)):
            while (source := producer(tensor)) and _is_plumbing(source):
                tensor = source.inputs[0]
            sources.append(before.get(source.name, 0) if source else 0)
            readers[source and source.name].append((0 if node.op in UNORDERED else port, node.name))
        before[node.name] = hash((_kind(network, node), *(sorted(sources) if node.op in UNORDERED else sources)))
    after: dict[str, int] = {}
    for node in reversed(steps):
        after[node.name] = hash((before[node.name], *sorted((port, after[name]) for port, name in readers[node.name])))
    places = defaultdict[Hashable, list[str]](list)
    for node in steps:
        places[after[node.name]].append(node.name)
    return places


def counterparts(old: Network, new: Network) -> dict[str, str] | None:
    """The new name of each node, or None if the architectures differ. Twins go by name, or else by their order."""
    ours, theirs = _places(old), _places(new)
    if {place: len(names) for place, names in ours.items()} != {place: len(names) for place, names in theirs.items()}:
        return None
    pairs: dict[str, str] = {}
    for place, names in ours.items():
        pairs.update(zip(names, names if set(names) == set(theirs[place]) else theirs[place], strict=True))
    return pairs


def differences(old: Network, new: Network) -> str:
    steps = [_steps(old), _steps(new)]
    kinds = [[_kind(network, node) for node in own] for network, own in zip((old, new), steps, strict=True)]
    matcher = difflib.SequenceMatcher(a=kinds[0], b=kinds[1], autojunk=False)
    changes = [row for row in matcher.get_opcodes() if row[0] != "equal"]

    def named(node: gs.Node) -> str:
        weights = constant(node, 1) if node.op in SEARCHABLE else None
        return f"{node.name} ({node.op})" if weights is None else f"{node.name} ({node.op} {list(weights.shape)})"

    def listed(network: Network, nodes: list[gs.Node]) -> str:
        return first_few([named(node) for node in sorted(nodes, key=lambda node: node.name not in network.layers)], 6)

    gone = listed(old, [node for _, start, end, _, _ in changes for node in steps[0][start:end]])
    added = listed(new, [node for *_, start, end in changes for node in steps[1][start:end]])
    parts = [f"only {who} has {names}" for who, names in (("the plan", gone), ("the new model", added)) if names]
    return "; ".join(parts) or "its layers are the same, but are connected in another way"
