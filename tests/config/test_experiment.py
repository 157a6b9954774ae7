import json
from pathlib import Path

import pytest

from mpsearch import InputError
from mpsearch.cli.scaffold import schema
from mpsearch.config import yamlfile
from mpsearch.config.experiment import Experiment
from mpsearch.config.plan import match
from tests.support import ROOT

CLEAN = "model: m.onnx\ndata:\n  images: a/图 片\nmax_miou_loss: 0.01\nprecisions: [int8]\npin: {'010': fp32}\n"


def load(content):
    Path("e.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return yamlfile.load(Path("e.yaml"), Experiment)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.01", "1e-2"),
        CLEAN.replace("[int8]", "INT8"),
        CLEAN.replace("a/", "a\\"),
        CLEAN.replace("'010'", "010"),
        "---\n" + CLEAN + "search:\ntarget: Auto\n",
    ],
)
def test_files_as_people_save_them_read_alike(saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("images", "imagse"), r"e.yaml:3: data.imagse: unknown key. Did you mean 'images'"),
        (CLEAN + "input:\n  name: x\n  meen: 1\n", r"e.yaml:9: input.meen: unknown key. Did you mean 'mean'"),
        (CLEAN + "model: other.onnx\n", "e.yaml:7: 'model' is also on line 1"),
        (CLEAN.replace("0.01", "5"), "e.yaml:4: max_miou_loss: .*less than 1"),
        (CLEAN.replace("int8", "int4"), "e.yaml:5: precisions"),
        (CLEAN.replace("  images", "\timages"), "e.yaml:3: .*Indent with spaces"),
        (CLEAN + "input: {mean: [123.7, 116.3, 103.5]}", "0-255 units"),
        (CLEAN + "input: {divide_by: 1, mean: 0.5, std: 0.5}", "0-1 units"),
        (CLEAN + "study: !!python/object/apply:os.mkdir [made]", "tags"),
        (CLEAN + "metric: similarity", "max_loss"),
        (CLEAN.replace("model: ", "model:\xa0"), "non-breaking spaces"),
        (CLEAN.replace("a/图 片", "~no-such-user/images"), "data.images: .*home folder of a user who does not exist"),
        (CLEAN.replace("图 片", "x" * 5000), "data.images: .*cannot be opened"),
        (CLEAN + "target: {build_timeout: 1e12}", "target.build_timeout: .*less than or equal to 1000000"),
        (CLEAN + "target: {workspace_mb: 99999999999999999999}", "target.workspace_mb"),
        (CLEAN + "outputs: {y: depth}", "outputs.y: .*'values'"),
        ("model: m.onnx", "data: missing"),
        ("", "key: value"),
        (CLEAN.replace("图 片", "été").encode("latin-1"), "UTF-8"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        load(text)
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "text",
    [
        "#" * (yamlfile.MAX_BYTES + 1),
        "a: " + "[" * 100_000,
        CLEAN
        + "input: [&a [1,1,1,1]"
        + "".join(f", &a{'a' * n} [{'*a' + 'a' * (n - 1)}{(', *a' + 'a' * (n - 1)) * 9}]" for n in range(1, 12))
        + "]",
        CLEAN + "input: &a [*a]",
    ],
    ids=["large", "deep", "aliases", "cycle"],
)
def test_oversized_files_are_refused(text):
    with pytest.raises(InputError):
        load(text)


@pytest.mark.parametrize(
    "text", ["{mean: [" + "1, " * 2000 + "]}", "{name: " + "x" * 100_000 + "}"], ids=["list", "text"]
)
def test_an_alias_counts_as_all_that_it_stands_for(text):
    with pytest.raises(InputError, match="past the limit of 200,000 values"):
        load(CLEAN + f"input: [&i {text}{', *i' * 2000}]")
    assert load(CLEAN + "input: {mean: &half [0.5], std: *half}").input[0].std == (0.5,)


def test_a_looping_link_is_named():
    Path("loop").symlink_to("loop")
    with pytest.raises(InputError, match=r"data\.images: loop cannot be opened"):
        load(CLEAN.replace("a/图 片", "loop"))


@pytest.mark.parametrize(
    "line",
    ['storage: "URL', "URL:", "storage:URL: ", "storage URL: x", "pin: {URL}", "search: {URL: 1}", "output: URL"],
)
def test_a_password_is_never_quoted(line):
    with pytest.raises(InputError) as caught:
        load("model: m.onnx\ndata: {images: i}\n" + line.replace("URL", "postgresql://me:hunter2@host/db"))
    assert "hunter2" not in str(caught.value)


def test_pins_by_name_and_glob():
    names, layers = ["/head/Conv", "/head/Relu", "/stem[0]/Conv"], ["/head/Conv", "/stem[0]/Conv"]
    assert match({"/stem[0]/Conv": "fp16", "*": "int8"}, names, layers) == {
        "/head/Conv": "int8",
        "/stem[0]/Conv": "fp16",
    }
    assert match({"/head/*": "fp32"}, names, layers) == {"/head/Conv": "fp32", "/head/Relu": "fp32"}
    with pytest.raises(InputError, match="Did you mean '/head/Conv'"):
        match({"/haed/Conv": "fp32"}, names, layers)
    with pytest.raises(InputError, match="without weights"):
        match({"/head/Relu": "int8"}, names, layers)


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs" / "experiment.schema.json").read_text()) == json.loads(schema())


@pytest.mark.parametrize("path", sorted((ROOT / "experiments").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_experiments_are_valid(path):
    assert yamlfile.load(path, Experiment).output.is_relative_to(ROOT)
