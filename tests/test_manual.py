"""The manual's examples and the notebooks run as they are written, on the demo's files."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from mpsearch.config import yamlfile
from mpsearch.config.experiment import Experiment
from mpsearch.evaluate.choose import installed
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def after_the_demo(finished, demo, monkeypatch):
    shutil.copytree(demo.parent, "results/demo-data")
    shutil.copytree(finished.folder, "results/demo")
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:sh|python)")], ids=lambda page: page.name)
def test_examples_run(page, after_the_demo):
    """Blocks marked `console` need a GPU, a server or an installation of their own, and are not run here."""
    for line in "".join(blocks(page, "sh")).splitlines():
        if "--gpu" not in line or installed("tensorrt_rtx"):
            subprocess.run(line, shell=True, check=True)
    subprocess.run([sys.executable, "-c", "".join(blocks(page, "python"))], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_experiment_snippets_are_valid_and_links_lead_somewhere(page):
    for snippet in blocks(page, "yaml"):
        settings = {"model": "m.onnx", "data": {"images": "i"}} | yaml.safe_load(snippet)
        yamlfile.validate(settings, Experiment, base=Path(), where=page.name)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("path", sorted((ROOT / "experiments").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_are_stored_bare(path, after_the_demo):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    scripted = f"import sys; sys.path.append({str(ROOT)!r}); import tests.scripted; tests.scripted.install()"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(scripted))
    nbclient.NotebookClient(notebook, timeout=300).execute()
