"""The runtimes on this machine, and what works on each."""

from collections.abc import Iterator
from contextlib import closing

from mpsearch.errors import MpsearchError
from mpsearch.experiment import Target
from mpsearch.targets.bench import Bench
from mpsearch.targets.choose import TENSORRT_LIBRARIES, how_to_install, installed, open_tensorrt
from mpsearch.targets.probe import Finding, survey


def examine() -> Iterator[tuple[str, list[Finding]]]:
    """A title and its findings for each runtime. The layer-level API, where there is one, is tested too."""
    for library in TENSORRT_LIBRARIES:
        if not installed(library):
            yield f"{library}: not installed.", []
            continue
        try:
            with closing(open_tensorrt(library, Target())) as bench:
                yield str(bench.info), list(survey(bench))
            if bench.features.layer_api:
                with closing(Bench(library, Target(name="tensorrt", precision_api="layer"))) as bench:
                    yield f"{bench.info}, through the layer-level API", list(survey(bench))
        except MpsearchError as error:
            offline = " It can still build for another machine: mpsearch build --gpu." * (library == "tensorrt_rtx")
            yield f"{library} is installed but cannot run here: {str(error).rstrip('.')}.{offline}", []
    if not any(map(installed, TENSORRT_LIBRARIES)):
        yield f"No GPU can be used yet. {how_to_install()}.", []
    with closing(Bench("onnxruntime", Target())) as bench:
        yield str(bench.info), list(survey(bench))
