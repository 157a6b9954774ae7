import os
import shutil
import tempfile
from pathlib import Path

import onnx
import pytest
import yaml
from hypothesis import settings

import mpsearch
from mpsearch.demo import write_demo
from mpsearch.runs import steps
from mpsearch.search.tuning import tune_options
from tests import forked, scripted
from tests.support import parse

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

scripted.install()
FIXTURES = Path(os.environ["MPSEARCH_FIXTURES"]).resolve() if os.environ.get("MPSEARCH_FIXTURES") else None


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    forked.start_server()


@pytest.fixture(scope="session", autouse=True)
def own_device_locks(tmp_path_factory, fork_server):
    """The locks live in the temporary folder. No test depends on an exact timing, so workers need not take turns."""
    tmp_path_factory.getbasetemp()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        yield


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fixtures():
    if FIXTURES is None:
        pytest.skip("MPSEARCH_FIXTURES is not set")
    return FIXTURES


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's experiment file, with the model, images and masks beside it."""
    return write_demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="session")
def finished(demo):
    """A finished run of the demo. Copy its folder before changing anything in it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(demo.parent)
        return mpsearch.run(demo, progress=False)


@pytest.fixture
def untuned(monkeypatch):
    """Searches in this process keep the default options, since timing them builds the model once for each."""
    monkeypatch.setattr(steps, "tune_options", lambda _, context, *__: sorted(context.capabilities.options))


@pytest.fixture
def tuned(untuned, monkeypatch):
    """For a search of `small` that does time them."""
    monkeypatch.setattr(steps, "tune_options", tune_options)


@pytest.fixture
def small(demo, tmp_path, untuned):
    """Writes an experiment on 18 of the demo's images into the working directory, with any keys replaced."""
    shutil.copy(demo.parent / "model.onnx", tmp_path)
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        for path in sorted((demo.parent / kind).iterdir())[:18]:
            shutil.copy(path, tmp_path / kind)

    def write(name="experiment.yaml", **changes):
        settings = yaml.safe_load(demo.read_text()) | {"output": "run"} | changes
        (tmp_path / name).write_text(yaml.safe_dump(settings))
        return tmp_path / name

    return write


@pytest.fixture
def tiny(small):
    """As `small`, with a model of three untrained layers, for tests of what happens around a search."""
    body = "a = Conv<strides=[2,2]>(image, u) b = Relu(a) c = Conv(b, v) d = Relu(c) logits = Conv(d, w)"
    model = parse("(float[1,3,128,160] image) => (float logits)", body, u=(8, 3, 2, 2), v=(8, 8, 1, 1), w=(5, 8, 1, 1))
    for node, name in zip(model.graph.node[::2], ("stem", "middle", "head"), strict=True):
        node.name = f"/{name}/Conv"
    onnx.save(model, "model.onnx")
    return small
