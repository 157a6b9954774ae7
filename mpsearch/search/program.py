"""The integer program: the plan with the least predicted latency, under a cap on predicted noise, or the reverse."""

from collections.abc import Hashable, Mapping, Sequence

import highspy  # SciPy's copy of HiGHS prints debugging lines that cannot be turned off
import numpy as np
from scipy.sparse import csr_matrix

from mpsearch.config.plan import EIGHT_BIT, Plan
from mpsearch.search.predict import CostGraph, LatencyModel, Term

SECONDS = 2.0
Sum = list[tuple[Hashable, float]]  # variables with their coefficients


def _negated(terms: Sum) -> Sum:
    return [(variable, -factor) for variable, factor in terms]


class _Program:
    """Every variable lies between 0 and 1, and comes into being when it is first named."""

    def __init__(self) -> None:
        self.costs: dict[Hashable, float] = {}
        self.rows: list[tuple[Sum, float, float]] = []

    def at_most(self, left: Sum, right: Sum, slack: float = 0) -> None:
        self.rows.append((left + _negated(right), -np.inf, slack))

    def solve(self, whole: set[Hashable]) -> set[Hashable] | None:
        names = list(dict.fromkeys([*self.costs, *(variable for terms, *_ in self.rows for variable, _ in terms)]))
        column = {name: number for number, name in enumerate(names)}
        values, rows, columns = zip(
            *((f, r, column[v]) for r, (terms, *_) in enumerate(self.rows) for v, f in terms), strict=True
        )
        matrix, count = csr_matrix((values, (rows, columns)), (len(self.rows), len(names)), dtype=float), len(names)
        lows, highs = np.array([bounds for _, *bounds in self.rows], float).T.copy()
        solver, every = highspy.Highs(), np.arange(count, dtype=np.int32)
        solver.setOptionValue("output_flag", False)
        solver.setOptionValue("time_limit", SECONDS)
        solver.setOptionValue("mip_rel_gap", 2e-3)
        solver.addVars(count, np.zeros(count), np.ones(count))
        solver.changeColsCost(count, every, np.array([self.costs.get(name, 0) for name in names], float))
        solver.changeColsIntegrality(count, every, np.array([name in whole for name in names], np.uint8))
        solver.addRows(len(self.rows), lows, highs, matrix.nnz, matrix.indptr[:-1], matrix.indices, matrix.data)
        solver.run()
        if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return None
        return {name for name, value in zip(names, solver.getSolution().col_value, strict=True) if value > 0.5}


def solve(
    cost_graph: CostGraph,
    latency: LatencyModel,
    noise: Mapping[Term, float],
    cap: float,
    *,
    taken: Sequence[Plan] = (),
    failed: Sequence[Plan] = (),
    max_ms: float | None = None,
) -> Plan | None:
    """The answer differs from every `taken` plan, and keeps at most half of what was lowest in a `failed` one.
    With `max_ms`, in the terms of `latency.predict`, it is the least noisy plan that is that fast."""
    program, context, space = _Program(), cost_graph.context, cost_graph.space
    for name, choices in space.items():
        program.costs |= {(name, precision): latency.cost(name, precision) for precision in choices}
        program.rows.append(([((name, precision), 1) for precision in choices], 1, 1))
    whole = set(program.costs)

    # A follower is INT8 exactly when an INT8 layer lies above it and another below.
    followers = set(context.followers)
    for name in context.followers:
        program.costs[name, "int8"] = latency.cost(name, "int8") - latency.float_cost(name)
        for side, neighbours in (("above", context.fed_by[name]), ("below", context.feeds[name])):
            reach: Sum = [((n, side), 1) for n in neighbours if n in followers]
            reach += [((n, "int8"), 1) for n in neighbours if "int8" in space.get(n, ())]
            program.at_most([((name, side), 1)], reach)
            program.at_most([((name, "int8"), 1)], [((name, side), 1)])
            for neighbour in reach:
                program.at_most([neighbour], [((name, side), 1)])
        program.at_most([((name, "above"), 1), ((name, "below"), 1)], [((name, "int8"), 1)], slack=1)

    def eight(name: str | None) -> Sum:
        return [((name, p), 1) for p in cost_graph.choices.get(name or "", ()) if p in EIGHT_BIT]

    for number, edge in enumerate(cost_graph.edges):
        program.costs["conversion", number] = latency.conversion(edge)
        for reader in edge.readers:
            program.at_most(eight(reader), [*eight(edge.source), (("conversion", number), 1)])
            if edge.both_ways:
                program.at_most(eight(edge.source), [*eight(reader), (("conversion", number), 1)])

    for choice, terms in cost_graph.terms.items():
        for term in terms:
            program.at_most([(choice, 1)], [(term, 1)])
    if max_ms is None:
        program.at_most([(term, min(weight / cap, 2)) for term, weight in noise.items()], [], slack=1)
    else:
        unit = max(abs(max_ms), 1e-9)
        spare = max_ms - sum(map(latency.float_cost, context.followers))
        program.at_most([(variable, ms / unit) for variable, ms in program.costs.items()], [], slack=spare / unit)
        program.costs = {term: weight / cap for term, weight in noise.items()}

    for plan in taken:
        program.at_most([(choice, 1) for choice in plan.items()], [], slack=len(plan) - 1)
    for plan in failed:
        free = [(name, precision) for name, precision in plan.items() if precision != "fp32" and len(space[name]) > 1]
        lowest = [choice for choice in free if choice[1] in EIGHT_BIT] or free
        program.at_most([(choice, 1) for choice in lowest], [], slack=len(lowest) // 2)

    chosen = program.solve(whole)
    return (
        None
        if chosen is None
        else Plan({name: p for name, choices in space.items() for p in choices if (name, p) in chosen})
    )
