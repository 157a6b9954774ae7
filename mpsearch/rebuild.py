"""Builds a saved or edited plan, and measures it where that is possible."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs
import yaml

from mpsearch import yamlfile
from mpsearch.data.discover import find_images
from mpsearch.data.split import Split
from mpsearch.errors import BuildError, InputError, suggest
from mpsearch.experiment import Experiment
from mpsearch.files import digest
from mpsearch.model.inputs import random_feed, resolve_inputs
from mpsearch.model.network import annotate
from mpsearch.model.prequantized import KnownScales
from mpsearch.model.source import Source, load_source
from mpsearch.plan import Plan, Precision, match
from mpsearch.progress import Progress
from mpsearch.quantize.calibrate import cached_table
from mpsearch.quantize.placement import Layout
from mpsearch.quantize.rules import options_for
from mpsearch.quantize.scales import Scales
from mpsearch.quantize.table import Table
from mpsearch.report.describe import Record
from mpsearch.report.export import export
from mpsearch.report.folder import EXPERIMENT, PREPARED, STUDY, TABLE, claim
from mpsearch.report.planfile import PlanFile
from mpsearch.report.summary import SUMMARY, Summary, read_summary
from mpsearch.search.budget import Budget
from mpsearch.search.judge import Judge
from mpsearch.search.space import check_possible
from mpsearch.search.verify import FINAL_ROUNDS, Candidate, Checked, Outcome, verify
from mpsearch.targets import jobs
from mpsearch.targets.bench import Bench, Latency
from mpsearch.targets.blueprint import make_blueprint
from mpsearch.targets.choose import open_bench
from mpsearch.targets.probe import find_rules
from mpsearch.task import load_task


def rebuild(
    plan_path: Path,
    output: Path,
    *,
    changes: Mapping[str, Precision],
    target: str | None,
    gpu: str | None,
    given: Mapping[str, Any],
    progress: Progress,
) -> None:
    """`changes` go on top of the plan's layers. `given` replaces the run's model, metric, images or masks."""
    started = time.monotonic()
    saved = yamlfile.load(plan_path, PlanFile)
    home = saved.home(plan_path, PREPARED)
    for name in (PREPARED, TABLE):
        if not (home / name).is_file():
            raise InputError(f"{name} is missing beside {plan_path}. Copy the run's whole folder, not only the plan.")
    prepared, stored = (home / PREPARED).read_bytes(), (home / TABLE).read_bytes()
    table = Table.parse(stored, home / TABLE)
    if digest(prepared, stored) != saved.prepared_sha256:
        raise InputError(
            f"{plan_path} belongs to another run than the {PREPARED} and {TABLE} in {home}. "
            "Keep a run's files together."
        )
    if (output / STUDY).exists() or output.resolve() == home.resolve():
        raise InputError(f"{output} holds a run, which a build would overwrite. Name another folder with --output.")
    summary = read_summary(home) if (home / SUMMARY).is_file() else {}
    target = target or ("tensorrt" if gpu else saved.target)
    experiment, missing, notes = _experiment(home, given, target, gpu, summary)
    source = _source(experiment, saved, prepared, summary.get("model", "model"))

    bench, why_target = open_bench(experiment.target, gpu, progress)
    with closing(bench), claim(output, [plan_path, *experiment.files], progress) as folder:
        progress.say(f"Target: {bench.info}, {why_target}")
        unchecked = missing if bench.info.can_run else f"it was built for {bench.info.device}, and not run"
        task = None if unchecked else load_task(experiment, source, folder.scratch)
        model = onnx.load_from_string(prepared)
        network = annotate(gs.import_onnx(model), resolve_inputs(model, experiment.input), task.feed if task else None)
        wanted = {**match(saved.layers, network.nodes, network.layers), **match(changes, network.nodes, network.layers)}
        if left_out := [name for name in network.layers if name not in wanted]:
            raise InputError(
                f"{plan_path} gives no precision for layer '{left_out[0]}'. Add it, or a glob such as \"*\": fp32."
            )
        plan = Plan({name: wanted[name] for name in network.layers})
        rules = find_rules(bench, network, set(plan.values()))
        if bench.info.target == saved.target:
            offered = options_for(unsigned=rules.unsigned)
            if unknown := [option for option in saved.options if option not in offered]:
                raise InputError(f"{plan_path}: '{unknown[0]}' is not an option. {suggest(unknown[0], offered)}")
            rules = replace(rules, options=frozenset(saved.options))
        held_out = set(summary.get("held_out_images", ()))
        unseen = [image in held_out for image in task.samples.digests] if task else []
        split = Split(*([index for index, kept in enumerate(unseen) if kept == side] for side in (False, True)))
        if task and split.search and rules.unsigned and table.saturates:
            progress.say("Rounding the weights again, for this target")
            settings = experiment.calibration.model_copy(update={"equalize": False})  # the prepared model already is
            known = KnownScales({name: tuple(span.tolist()) for name, span in table.known_ranges.items()})
            stored = cached_table(network, *task.calibration_set(split), settings, known, paired=True)
            table = Table.parse(stored, "The calibration table")
        layout = Layout(
            Scales(network, table, experiment.calibration, unsigned=rules.unsigned), rules, wanted.keys() - plan.keys()
        )
        check_possible(layout, plan)

        progress.say(f"Building {plan!r}")
        candidate = Candidate("this plan", layout, plan)
        record = Record(
            source.name, saved.model_sha256, bench.info, why_target, Outcome(Checked(candidate), {}), started
        )
        if task is None:
            record = replace(record, outcome=Outcome(_without_images(bench, candidate), {}), unchecked=unchecked)
        else:
            judge = Judge(bench, task)
            judge.check_fp32(range(len(task.samples)))
            outcome = verify(judge, [candidate], (), split=split, budget=None, fp16=rules.fp16)
            record = replace(record, outcome=outcome, task=task, split=split, budget=Budget.of(experiment, task.metric))
        folder.publish(export(folder, replace(record, notes=notes), experiment, stored))


def _experiment(
    home: Path, given: Mapping[str, Any], target: str, gpu: str | None, summary: Summary
) -> tuple[Experiment, str | None, list[str]]:
    """The run's experiment as it applies here, why it cannot be scored if it cannot, and what else to tell."""
    if summary and EXPERIMENT not in summary["files"]:
        settings = yaml.safe_load(summary["experiment"])
    elif (home / EXPERIMENT).is_file():
        settings, _ = yamlfile.read(home / EXPERIMENT)
    else:
        raise InputError(f"{EXPERIMENT} is missing in {home}. Copy the run's whole folder, not only the plan.")
    data = settings.setdefault("data", {})
    data.pop("calibration", None)
    settings.get("calibration", {}).pop("tensorrt_cache", None)
    if given.get("images") is not None:
        data.pop("masks", None)
    for key, value in given.items():
        if value is not None:
            (data if key in ("images", "masks") else settings)[key] = value
    builder = settings.get("target", {}) | {"name": target}
    if target != "tensorrt" or gpu:  # ONNX Runtime and TensorRT-RTX take types from the graph alone
        builder.pop("precision_api", None)

    missing, notes = None, []
    masks = data.get("masks", {})
    paths = [data.get("images"), *(masks.values() if isinstance(masks, dict) else [masks])]
    if "images" not in data or "metric" not in settings:
        missing = "the run's images or metric were given as objects, which are not stored"
    elif lost := [path for path in paths if isinstance(path, str) and not (home / path).exists()]:
        missing = f"{lost[0]} is not here; name images to check it on with --images"
    elif "masks" in (summary.get("loss") or "") and "masks" not in data and not _lists_masks(data["images"]):
        settings.setdefault("max_miou_loss", summary["budget"]["loss"])
        notes.append(
            "The run's budget was for the loss against masks. Without masks it is held against the label-free loss, "
            "which is larger: give --masks for the run's own measure."
        )
    defaults = {"model": PREPARED, "metric": "similarity" if "max_loss" in settings else "miou"}
    settings = defaults | settings | {"target": builder, "data": {"images": "."} | data}
    return yamlfile.validate(settings, Experiment, base=home, where=str(home / EXPERIMENT)), missing, notes


def _lists_masks(images: Any) -> bool:
    return isinstance(images, str | Path) and Path(images).is_file() and bool(find_images(Path(images), "images")[1])


def _source(experiment: Experiment, saved: PlanFile, prepared: bytes, name: str) -> Source:
    """The user's model is the reference while it is here. The prepared one, which equals it, stands in elsewhere."""
    model = experiment.model
    if isinstance(model, Path) and (not model.is_file() or model.suffix != ".onnx" or model.name == PREPARED):
        return Source(name, onnx.load_from_string(prepared), saved.model_sha256)
    source = load_source(model)
    if source.sha256 != saved.model_sha256:
        raise InputError(
            f"The model {source.name} has changed since this plan was made, and its scales no longer fit. "
            "Run the search again."
        )
    return source


def _without_images(bench: Bench, candidate: Candidate) -> Checked:
    with bench.build(make_blueprint(candidate.layout, candidate.plan), candidate.name) as engine:
        try:
            result = Checked(candidate, files=engine.do(jobs.files))
        except BuildError as error:
            raise BuildError(f"{bench.info} could not build the plan: {error}") from None
        if not bench.info.can_run:
            return result
        feed = random_feed(candidate.layout.network.inputs)
        kernels = engine.do(jobs.kernels, feed)
        return replace(result, kernels=kernels, latency=Latency.of(bench.time([engine], feed, FINAL_ROUNDS)[0]))
