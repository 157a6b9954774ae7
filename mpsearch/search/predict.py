"""The two models that guide the search. Both are linear in the plan, and both are refitted after every trial."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.config.plan import EIGHT_BIT, Plan, Precision
from mpsearch.evaluate.evaluator import Measurement
from mpsearch.graph.editor import activations, producer
from mpsearch.quantize.context import QuantizationContext, QuantizationPoint
from mpsearch.search.sensitivity import Sensitivity, own_noise
from mpsearch.search.space import Space

Term = tuple[QuantizationPoint, Precision]
# The relative error power of rounding to a float: the same for every tensor, unlike INT8's.
FLOAT_NOISE = {"fp16": 4e-8, "fp8": 7e-4}
UNSEEN_SPEED = 0.6  # of its slowest known precision: what is hoped of a layer in one that has not been timed
FROM_FP32 = 5 / 3  # the bytes moved in converting an input, over those for an FP16 tensor
DOUBT = 0.6  # the prior's deviation on each source's noise, relative to what was probed


@dataclass(frozen=True)
class Edge:
    """A tensor that needs converting when one end is in 8 bits and the other is not."""

    size: int
    source: str | None
    readers: tuple[str | None, ...]  # None is the world outside, which takes floats
    both_ways: bool  # otherwise the source can write floats for free


class CostGraph:
    """What the models need of the graph, worked out once."""

    def __init__(self, context: QuantizationContext, space: Space, sensitivity: Sensitivity) -> None:
        self.context, self.space, self.sensitivity = context, space, sensitivity
        self.sources: dict[str, list[QuantizationPoint]] = {}
        self.choices: Space = {**space, **dict.fromkeys(context.followers, ("int8",))}
        self.terms: dict[tuple[str, Precision], list[Term]] = {}
        self.noise: dict[Term, float] = {}
        for name, choices in self.choices.items():
            points = context.points(context.units[name]) if context.calibrated(context.units[name]) else []
            every = dict.fromkeys(source for point in points for source in context.noise_sources(point))
            sources = self.sources[name] = [source for source in every if source in sensitivity]
            for precision in (choice for choice in choices if choice != "fp32"):
                self.terms[name, precision] = [(source, precision) for source in sources]
                for source in sources:
                    ratio = FLOAT_NOISE[precision] / own_noise(context, source) if precision in FLOAT_NOISE else 1
                    self.noise[source, precision] = sensitivity[source] * ratio

        readers = defaultdict[str, list[str | None]](
            list, {tensor.name: [None] for tensor in context.network.graph.outputs}
        )
        for name, node in context.units.items():
            for tensor in activations(node):
                readers[tensor.name].append(name)
        tensors, self.edges = context.network.graph.tensors(), []
        for name, ends in readers.items():
            maker = context.unit_of[node.name] if (node := producer(tensors[name])) else None
            both_ways = maker is not None and (
                context.scheme.weakly_typed or context.rounds_output(context.units[maker])
            )
            weight = FROM_FP32 if maker is None and context.capabilities.fp16 else 1
            self.edges.append(Edge(round(weight * context.network.size(name)), maker, tuple(ends), both_ways))

    def active_terms(self, plan: Plan) -> set[Term]:
        precisions = self.context.place(plan).precisions
        return {term for name in self.choices for term in self.terms.get((name, precisions[name]), ())}

    def converted(self, precisions: Mapping[str, Precision]) -> list[Edge]:
        """The tensors that change between 8 bits and float."""
        found = []
        for edge in self.edges:
            source, *readers = (
                name is not None and precisions[name] in EIGHT_BIT for name in (edge.source, *edge.readers)
            )
            if (not source and any(readers)) or (source and edge.both_ways and not all(readers)):
                found.append(edge)
        return found


class LatencyModel:
    """Each unit's time in each precision, and the price of a conversion, from the trials' profiles."""

    def __init__(self, cost_graph: CostGraph, trials: Sequence[tuple[Plan, Measurement]]) -> None:
        self._cost_graph = cost_graph
        seen = defaultdict(list)
        converted, spent = list[Edge](), 0.0
        for plan, measurement in trials:
            precisions = cost_graph.context.place(plan).precisions
            for name in cost_graph.choices:
                seen[name, precisions[name]].append(measurement.profile.ms.get(name, 0.0))
            if edges := cost_graph.converted(precisions):
                profile = measurement.profile
                converted += edges
                spent += profile.conversions_ms if profile.crossing_ms is None else profile.crossing_ms
        self._ms = {key: float(np.median(times)) for key, times in seen.items()}
        shortest = min((found.profile.shortest_ms for _, found in trials), default=0)
        self._per_kernel = min(shortest, spent / max(len(converted), 1))
        self._per_value = (spent - self._per_kernel * len(converted)) / max(sum(edge.size for edge in converted), 1)

    def conversion(self, edge: Edge) -> float:
        return self._per_kernel + self._per_value * edge.size

    def cost(self, name: str, precision: Precision) -> float:
        if (name, precision) in self._ms:
            return self._ms[name, precision]
        known = [self._ms[name, other] for other in ("fp16", "fp32", *EIGHT_BIT) if (name, other) in self._ms]
        if precision == "fp32":
            return known[0] / (UNSEEN_SPEED if (name, "fp16") in self._ms else 1) if known else 0.0
        return known[0] * UNSEEN_SPEED if known else 0.0

    def float_cost(self, follower: str) -> float:
        return self.cost(follower, "fp16" if (follower, "fp16") in self._ms else "fp32")

    def predict(self, plan: Plan) -> float:
        """Leaves out what no plan changes, so only differences mean anything."""
        cost_graph = self._cost_graph
        precisions = cost_graph.context.place(plan).precisions
        layers = sum(self.cost(name, plan[name]) for name in cost_graph.space)
        followers = sum(
            self.cost(f, "int8") if precisions[f] == "int8" else self.float_cost(f)
            for f in cost_graph.context.followers
        )
        return layers + followers + sum(map(self.conversion, cost_graph.converted(precisions)))


def fit_noise(cost_graph: CostGraph, observed: Sequence[tuple[Plan, float]]) -> dict[Term, float]:
    """Weights whose sum over a plan's terms is the square of the share of the budget that it uses.

    A pixel changes class when noise crosses its margin, so loss grows as the root of the noise, and noises add. The
    probed values are scaled to the trials nearest the budget, and then each is corrected by Bayesian regression.
    """
    terms, probed = list(cost_graph.noise), np.array(list(cost_graph.noise.values()))
    active = [cost_graph.active_terms(plan) for plan, _ in observed]
    design = np.array([[term in own for term in terms] for own in active]).reshape(len(active), len(terms)) * probed
    useful = design.sum(1) > 0
    if not useful.any():
        return dict(zip(terms, (4 * probed / max(probed.sum(), 1e-30)).tolist(), strict=True))
    design, used = design[useful], np.array([max(share, 0.02) for _, share in observed])[useful]
    doubt = 0.04 + 0.3 * np.abs(np.log(used))
    scale = np.exp(np.average(np.log(used**2 / design.sum(1)), weights=doubt**-2))
    design = design * scale / used[:, None] ** 2
    system = DOUBT**2 * design @ design.T + np.diag(doubt**2)
    correction = 1 + DOUBT**2 * design.T @ np.linalg.solve(system, 1 - design.sum(1))
    return dict(zip(terms, (scale * probed * correction.clip(min=0.1)).tolist(), strict=True))
