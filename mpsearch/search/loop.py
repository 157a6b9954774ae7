"""Runs trials until the sampler, the trial count or the clock says stop."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState

from mpsearch.config.experiment import Search
from mpsearch.config.plan import Plan
from mpsearch.errors import BuildError
from mpsearch.evaluate.budget import Budget
from mpsearch.evaluate.evaluator import Evaluator
from mpsearch.search import interrupts
from mpsearch.search.analyzer import SensitivityAnalyzer
from mpsearch.search.sampler import GuidedSampler
from mpsearch.search.states import Goal, Purpose, Stop
from mpsearch.search.study import CONSTRAINT, Study
from mpsearch.search.trial import Trial, excess, parameter, stored


@dataclass(frozen=True)
class Loop:
    study: Study
    analyzer: SensitivityAnalyzer
    budget: Budget
    settings: Search
    baseline_ms: float
    started: float  # on time.monotonic's clock
    say: Callable[[str], None]

    def run(self, evaluators: Sequence[Evaluator]) -> Stop:
        """Returns why it stopped. Ctrl-C is one of the reasons, and not an error."""
        stop = threading.Event()
        with interrupts.recorded_in(stop), ThreadPoolExecutor(len(evaluators)) as pool:
            others = [
                pool.submit(self._work, evaluator, number, stop) for number, evaluator in enumerate(evaluators[1:], 1)
            ]
            try:
                reason = self._work(evaluators[0], 0, stop)
            except KeyboardInterrupt:
                reason = Stop.INTERRUPTED
            finally:
                stop.set()
            for other in others:
                other.result()
        return reason

    def _other_sampler(self, salt: int) -> optuna.samplers.BaseSampler | None:
        """Resumed runs and other workers must not draw the same random plans."""
        seed = None if self.study.shared else (self.settings.seed + 7919 * salt) % 2**32
        if self.settings.sampler == "nsga2":
            return optuna.samplers.NSGAIISampler(population_size=12, seed=seed)
        return optuna.samplers.TPESampler(seed=seed) if self.settings.sampler == "tpe" else None

    def _work(self, evaluator: Evaluator, number: int, stop: threading.Event) -> Stop:
        study, settings = self.study, self.settings
        guided = GuidedSampler(self.analyzer, self.budget, screens=not number)
        handle = study.handle(guided)
        other = self._other_sampler(number + len(handle.get_trials(deepcopy=False)))
        while not stop.is_set():
            if not guided.next_uniform(study.trials(handle), study.pending(handle, TrialState.RUNNING)):
                if settings.minutes and time.monotonic() - self.started > 60 * settings.minutes:
                    return Stop.TIME_LIMIT
                self.analyzer.cost_graph()  # before the turn below, since it takes one of its own
            with ExitStack() as turn:
                turn.enter_context(study.exclusive())  # until the plan is stored, so that workers see each other's
                # In this order, a trial that ends between the two is still counted.
                running, trials = study.pending(handle, TrialState.RUNNING), study.trials(handle)
                retry = bool(study.pending(handle, TrialState.WAITING))
                room = len(trials) + len(running) < settings.trials
                thinking = time.monotonic()
                guided.proposal = None if retry or not room else guided.next_uniform(trials, running)
                if room and not (retry or guided.proposal):
                    if self.analyzer.measured is None:
                        continue  # another worker has just taken the last uniform plan
                    guided.proposal = None if other else guided.propose(trials, running)
                if retry or guided.proposal or (room and other):
                    handle.sampler = other if other and not guided.proposal else guided
                    purpose = guided.proposal.purpose if guided.proposal else Purpose(Goal.EXPLORE, settings.sampler)
                    planning = time.monotonic() - thinking
                    self._try(handle, evaluator, purpose, planning, turn.close)
                    continue
            if not running:
                return Stop.CONVERGED if room else Stop.TRIAL_LIMIT
            study.wait(handle)
        return Stop.INTERRUPTED

    def _try(
        self, handle: optuna.Study, evaluator: Evaluator, purpose: Purpose, planning: float, release: Callable[[], None]
    ) -> None:
        numbers = []

        def objective(trial: optuna.Trial) -> tuple[float, float]:
            numbers.append(trial.number)
            return self._objective(trial, evaluator, purpose, planning, release)

        try:
            handle.optimize(objective, 1, catch=BuildError, callbacks=[self._announce])
        except (ValueError, UpdateFinishedTrialError) as error:
            failed = {trial.number for trial in handle.get_trials(deepcopy=False, states=(TrialState.FAIL,))}
            # While this worker was silent, another gave its trial up and queued it again.
            given_up = isinstance(error, UpdateFinishedTrialError) or "Cannot tell" in str(error)
            if not (given_up and failed.issuperset(numbers)):
                raise

    def _announce(self, _: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
        self.say(Trial.parse(trial).line(self.budget))

    def _objective(
        self, trial: optuna.Trial, evaluator: Evaluator, purpose: Purpose, planning: float, release: Callable[[], None]
    ) -> tuple[float, float]:
        space = self.analyzer.space
        if long_names := {parameter(name): name for name in space if parameter(name) != name}:
            trial.set_user_attr("long_names", long_names)
        plan = Plan({name: trial.suggest_categorical(parameter(name), space[name]) for name in space})  # type: ignore[misc]
        purpose = Purpose.parse(trial.user_attrs.get("purpose", str(purpose)))  # a retry keeps its own
        trial.set_user_attr("purpose", str(purpose))
        release()
        start = time.monotonic()
        try:
            finish = purpose.goal is Goal.UNIFORM  # the closing table shows the uniform plans
            measurement = evaluator.measure(
                self.analyzer.context, plan, self.analyzer.images, self.baseline_ms, self.budget, finish
            )
        except BuildError as error:
            trial.set_user_attr("error", str(error))
            raise
        end = time.monotonic()
        trial.set_user_attr("measurement", stored(measurement))
        trial.set_user_attr(
            "times", {"seconds": end - self.started, "planning_seconds": planning, "measuring_seconds": end - start}
        )
        trial.set_constraint(CONSTRAINT, excess(measurement, self.budget))
        return measurement.loss.value, measurement.latency.ms
