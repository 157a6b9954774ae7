import os
from pathlib import Path

import pytest
from hypothesis import settings

import mpsearch
from mpsearch.demo import write_demo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

FIXTURES = Path(os.environ["MPSEARCH_FIXTURES"]).resolve() if os.environ.get("MPSEARCH_FIXTURES") else None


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
