"""The command line. Each command imports what it needs, so that --help is quick."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpsearch import __version__
from mpsearch.errors import InputError, MpsearchError

if TYPE_CHECKING:
    from mpsearch.runs.result import Result

OVER_BUDGET = 3
app = typer.Typer(
    help="Finds the fastest mixed-precision form of an ONNX model within an mIoU budget.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they print local variables, and one of those may be a password
)
TargetOption = Annotated[str | None, typer.Option(help="auto, tensorrt or onnxruntime.")]


def _log_to_terminal(wanted: bool) -> None:
    if wanted:
        handler = logging.StreamHandler()
        handler.addFilter(lambda record: record.name != "mpsearch.progress")  # those lines are printed anyway
        logging.getLogger("mpsearch").addHandler(handler)
        logging.getLogger("mpsearch").setLevel(logging.DEBUG)


Verbose = Annotated[bool, typer.Option("--verbose", "-v", callback=_log_to_terminal, help="Show what run.log gets.")]


Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


@contextmanager
def _only_json(wanted: bool) -> Iterator[dict[str, Any]]:
    """Prints what is put in the dict. Meanwhile all other output, the user's own code's too, goes to standard error."""
    document: dict[str, Any] = {}
    if not wanted:
        yield document
        return
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        try:
            yield document
        except (MpsearchError, OSError) as error:
            document["error"] = str(error)
            raise
        finally:
            if document:
                print(json.dumps(document, indent=1), file=output)


def _finish(work: Callable[[], "Result"], as_json: bool) -> None:
    from mpsearch.cli import terminal

    with _only_json(as_json) as document:
        terminal.show_result((result := work()).folder)
        document |= {key: value for key, value in result.summary.items() if key != "worst_images"}
        document["folder"] = str(result.folder)
    if result.best.within_budget is False:
        raise typer.Exit(OVER_BUDGET)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    verbose: Verbose = False,
) -> None:
    """Only declares the options."""


@app.command()
def demo(verbose: Verbose = False) -> None:
    """Run the whole job on a bundled model and generated images, into results/demo."""
    from mpsearch.demo import write_demo

    run(write_demo(Path("results")))


@app.command()
def run(
    experiment: Annotated[Path, typer.Argument(help="The experiment file.")],
    workers: Annotated[int, typer.Option(min=1, help="How many local GPUs to search on.")] = 1,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As if the file said so: search.trials=10.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Search and export. Run again, it resumes."""
    from mpsearch.runs import api

    _finish(partial(api.run_with, experiment, {}, assignments or (), workers=workers, progress=True), as_json)


@app.command()
def init(
    model: Annotated[Path, typer.Argument(help="An ONNX file or a Paddle inference folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("experiment.yaml"),
) -> None:
    """Write a commented experiment file for a model."""
    from mpsearch.cli.scaffold import write_experiment

    write_experiment(model, output)
    print(f"Wrote {output}. Fill in data.images, confirm the preprocessing, then: mpsearch run {output}")


@app.command()
def build(
    plan: Annotated[Path, typer.Argument(help="A run's plan.yaml, as saved or edited.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The default is build/ beside the plan.")
    ] = None,
    model: Annotated[Path | None, typer.Option(help="A retrained model, to calibrate the plan for.")] = None,
    trial: Annotated[int | None, typer.Option(help="Build this trial of the run.")] = None,
    target: TargetOption = None,
    gpu: Annotated[
        str | None, typer.Option(help="Build with TensorRT-RTX for a GPU that is not here, such as sm89.")
    ] = None,
    images: Annotated[Path | None, typer.Option(help="Check on these images rather than the run's.")] = None,
    masks: Annotated[Path | None, typer.Option(help="Masks for those images.")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build a plan without searching, then check and time it."""
    from mpsearch.runs import api

    build = partial(api.build, model=model, trial=trial, target=target, gpu=gpu, images=images, masks=masks)
    _finish(partial(build, plan, output or plan.parent / "build"), as_json)


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(help="A run's or a build's folder.")],
    second: Annotated[Path, typer.Argument(help="Another.")],
    as_json: Json = False,
) -> None:
    """Show two results side by side."""
    from mpsearch.cli import terminal
    from mpsearch.runs import comparison

    with _only_json(as_json) as document:
        document |= comparison.compare(first, second)
    if not as_json:
        terminal.show_comparison(document)


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="A TensorRT engine or an ONNX file.")],
    profile: Annotated[
        bool, typer.Option("--profile", help="Run it, and show each layer's share of the time.")
    ] = False,
    as_json: Json = False,
    target: TargetOption = None,
    shape: Annotated[str | None, typer.Option(help="For running a dynamic ONNX file, such as 1x3x512x512.")] = None,
) -> None:
    """Show the precision that each layer really has."""
    import dataclasses
    import re

    from mpsearch.cli import terminal
    from mpsearch.runs import inspection

    sizes = tuple(map(int, re.findall(r"[1-9]\d*", shape))) if shape else None
    kernels = inspection.inspect(file, profile=profile, target=target, shape=sizes)
    if as_json:
        rows = [dataclasses.asdict(kernel) | {"precision": kernel.precision} for kernel in kernels]
        print(json.dumps({"detailed": any(kernel.op for kernel in kernels), "layers": rows}, indent=1))
    else:
        terminal.show_kernels(kernels, times=profile)


@app.command()
def report(folder: Annotated[Path, typer.Argument(help="A run's folder.")]) -> None:
    """Write a run's report.html again."""
    from mpsearch.files import REPORT
    from mpsearch.progress import Progress
    from mpsearch.report.html import render
    from mpsearch.report.summary import read_summary
    from mpsearch.runs.folder import claim

    page = render(read_summary(folder))
    with claim(folder, progress=Progress()) as own:
        own.publish({REPORT: page})
    print(f"Wrote {folder / REPORT}")


@app.command()
def doctor() -> None:
    """Show the runtimes here, and check which precisions work on them."""
    from mpsearch.cli import terminal
    from mpsearch.cli.doctor import examine

    for title, findings in examine():
        terminal.show_findings(title, findings)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="mpsearch")
    except MpsearchError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        print(f"Error: {error}. Finished trials are kept; fix that and run again to resume.", file=sys.stderr)
        sys.exit(1)
