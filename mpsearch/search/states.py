"""Why a trial was made, and why a search ended. The texts are those that studies and summaries store."""

from dataclasses import dataclass
from enum import Enum


class Goal(Enum):
    UNIFORM = "all "  # one precision wherever it can be
    BUDGET = "aimed at "  # the fastest plan within the budget
    EXPLORE = ""  # another point of the front, or another sampler's choice


@dataclass(frozen=True)
class Purpose:
    goal: Goal
    detail: str

    def __str__(self) -> str:
        return self.goal.value + self.detail

    @classmethod
    def parse(cls, stored: str) -> "Purpose":
        goal = next(goal for goal in Goal if stored.startswith(goal.value))
        return cls(goal, stored.removeprefix(goal.value))

    @classmethod
    def uniform(cls, precision: str) -> "Purpose":
        return cls(Goal.UNIFORM, precision.upper())


class Stop(str, Enum):
    CONVERGED = "no further gain was expected"
    TRIAL_LIMIT = "the trial limit was reached"
    TIME_LIMIT = "the time limit was reached"
    INTERRUPTED = "it was interrupted"

    def __str__(self) -> str:
        return self.value
