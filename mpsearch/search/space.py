"""The precisions that each layer may take."""

from collections.abc import Collection, Mapping

from mpsearch.errors import InputError
from mpsearch.plan import PRECISIONS, Plan, Precision
from mpsearch.quantize.placement import Layout

Space = Mapping[str, tuple[Precision, ...]]


def check_possible(layout: Layout, wanted: Mapping[str, Precision]) -> None:
    for name, precision in wanted.items():
        if name in layout.network.layers and (obstacle := layout.obstacle(name, precision)):
            possible = ", ".join(other for other in PRECISIONS if not layout.obstacle(name, other))
            raise InputError(f"Layer '{name}' cannot be {precision}: {obstacle}. It can be {possible}.")


def make_space(layout: Layout, allowed: Collection[Precision], pins: Mapping[str, Precision]) -> Space:
    check_possible(layout, pins)
    return {
        name: (pins[name],)
        if name in pins
        else tuple(p for p in PRECISIONS if (p == "fp32" or p in allowed) and not layout.obstacle(name, p))
        for name in layout.network.layers
    }


def uniform_plans(space: Space) -> dict[Precision, Plan]:
    """For each precision, the plan that uses it wherever it can, and elsewhere the fastest float."""
    plans: dict[Precision, Plan] = {}
    free = [name for name, choices in space.items() if len(choices) > 1]
    for precision in ("int8", "fp16", "fp32", "fp8"):  # the likeliest winners first
        order = (precision, "fp16")
        plan = Plan({name: next((p for p in order if p in choices), choices[0]) for name, choices in space.items()})
        if (precision == "fp32" or any(plan[name] == precision for name in free)) and plan not in plans.values():
            plans[precision] = plan
    return plans
