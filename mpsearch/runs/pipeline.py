"""The whole job, top to bottom. The steps are numbered as in docs/search.md."""

from pathlib import Path

from mpsearch.config.experiment import Experiment
from mpsearch.progress import Progress
from mpsearch.runs import steps
from mpsearch.runs.job import open_job
from mpsearch.search.study import quiet_optuna, storage_errors


def search(experiment: Experiment, output: Path, *, file: Path | None, workers: int, progress: Progress) -> None:
    with quiet_optuna(), open_job(experiment, output, file, progress) as job, storage_errors():
        others = steps.other_workers(job, workers)
        task, networks, pins = steps.prepare(job)  # 1
        problem = steps.probe(job, task, networks, pins)  # 2
        if steps.has_finished(job, problem):
            return
        evaluator, stored, split = steps.run_reference(job, problem)  # 3
        context, table = steps.calibrate(job, problem, stored.study, split)  # 4
        analyzer = steps.time_options(job, problem, stored.study, split, evaluator, context)  # 5
        searched = steps.run_trials(job, problem, stored.study, analyzer, evaluator, others)  # 6
        outcome = steps.check_short_list(job, problem, split, evaluator, analyzer.context, searched)  # 7
        steps.publish(job, problem, stored, split, searched, outcome, table)
