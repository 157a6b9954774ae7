"""The runtimes on this machine, and what works on each."""

from collections.abc import Iterator
from contextlib import closing, suppress

from mpsearch.backends.provider import provider
from mpsearch.config.experiment import Target
from mpsearch.config.registry import RUNTIMES
from mpsearch.errors import InputError, MpsearchError
from mpsearch.evaluate.choose import installed, open_library
from mpsearch.evaluate.probe import Finding, survey
from mpsearch.evaluate.worker import DeviceWorker


def examine() -> Iterator[tuple[str, list[Finding]]]:
    """A title and its findings for each library, and for each other way in which it takes precisions."""
    for name in RUNTIMES:
        source = provider(name)
        for library in source.libraries:
            if not installed(library):
                yield f"{library}: not installed.", []
                continue
            try:
                with closing(open_library(source, library, Target(name=name))) as worker:
                    yield str(worker.info), list(survey(worker))
                for way, keys in source.variants.items():
                    settings = Target(name=name, **keys)
                    with suppress(InputError), closing(DeviceWorker(source, library, settings)) as worker:
                        yield f"{worker.info}, {way}", list(survey(worker))
            except MpsearchError as error:
                title = f"{library} is installed but cannot run here: {str(error).rstrip('.')}."
                if library == source.cross_builder:
                    title += " It can still build for another machine: mpsearch build --gpu."
                yield title, []
        if not any(map(installed, source.libraries)):
            yield f"{source.title} cannot be used yet. {source.how_to_install()}.", []
