"""The precisions that each layer may take."""

from collections.abc import Collection, Mapping

from mpsearch.config.plan import PRECISIONS, Plan, Precision
from mpsearch.errors import InputError
from mpsearch.quantize.context import QuantizationContext

Space = Mapping[str, tuple[Precision, ...]]


def check_possible(context: QuantizationContext, wanted: Mapping[str, Precision]) -> None:
    for name, precision in wanted.items():
        if name in context.network.layers and (obstacle := context.obstacle(name, precision)):
            possible = ", ".join(other for other in PRECISIONS if not context.obstacle(name, other))
            raise InputError(f"Layer '{name}' cannot be {precision}: {obstacle}. It can be {possible}.")


def make_space(context: QuantizationContext, allowed: Collection[Precision], pins: Mapping[str, Precision]) -> Space:
    check_possible(context, pins)
    return {
        name: (pins[name],)
        if name in pins
        else tuple(p for p in PRECISIONS if (p == "fp32" or p in allowed) and not context.obstacle(name, p))
        for name in context.network.layers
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
