"""Writes a first experiment file from what a model says about itself."""

import json
import os
from pathlib import Path

from mpsearch.cli.hints import find_hints
from mpsearch.config.experiment import Experiment, Input
from mpsearch.errors import InputError
from mpsearch.files import write_whole
from mpsearch.graph import paddle
from mpsearch.graph.inputs import declared, listing
from mpsearch.graph.source import load_source

SCHEMA = "experiment.schema.json"
GUESSED_SIZE = 512
RESIZES = "stretch, letterbox, pad (bars right and below), crop, or tile (windows of a large picture)"


def schema() -> str:
    return json.dumps(Experiment.model_json_schema(), indent=1) + "\n"


def _quoted(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)


def write_experiment(model_path: Path, path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists already. Name another file with --output.")
    model = load_source(model_path).model
    inputs, open_question = declared(model), None
    try:
        known = paddle.preprocessing(model_path)
    except InputError as error:  # its sizes depend on the pictures, or cannot be followed
        colours_only = Input.model_validate({"shape": [1, 3, GUESSED_SIZE, GUESSED_SIZE], "resize": "stretch"})
        known, open_question = paddle.preprocessing(model_path, [colours_only]), " ".join(str(error).split())
    hints = None if known else find_hints(model_path, model)
    known = hints.input if hints else known
    lines = [
        f"# yaml-language-server: $schema={SCHEMA}",
        f"# Fill in data.images and confirm what is marked CONFIRM. Then: mpsearch run {' '.join(path.name.split())}",
        f"# {' '.join(listing(model).split())}",
        f"model: {_quoted(Path(os.path.relpath(model_path, path.parent)).as_posix())}",
    ]
    (name, (dtype, dims)), *others = inputs.items()
    pictures = not others and dims is not None and len(dims) == 4 and any(dim in (1, 3, None) for dim in dims[1::2])
    if pictures and dims:
        last = dims[1] not in (1, 3) and dims[3] in (1, 3)
        guess = (1, GUESSED_SIZE, GUESSED_SIZE, 3) if last else (1, 3, GUESSED_SIZE, GUESSED_SIZE)
        shape = [
            dim or fallback
            for dim, fallback in zip(dims, known.shape.opt if known and known.shape else guess, strict=True)
        ]
        note = (
            "CONFIRM: the size you deploy at; or {min: [...], opt: [...], max: [...]}"
            if None in dims
            else "fixed by the model"
        )
        sizing = [f"shape: {shape}  # {note}", f"resize: {known.resize if known else 'stretch'}  # {RESIZES}"]
        if open_question:
            sizing = [f"# {line}" for line in (f"CONFIRM: {open_question}", *sizing)]
        lines += ["input:", f"  name: {_quoted(name)}", *(f"  {line}" for line in sizing)]
        origin = "an ONNX file does not say, so these are only the most common"
        if known:
            origin = "these are from " + (hints.origin if hints else "the export's own settings")
        interpolation = "opencv" if paddle.is_export(model_path) else known.interpolation if known else "pillow"
        lines += [
            f"  # CONFIRM the preprocessing against your training code: {origin}.",
            "  # preprocess: prep.py:load  # in place of the keys below: your function from a path to the input array",
            f"  interpolation: {interpolation}  # pillow, or opencv if you deploy with cv2.resize",
            f"  color: {known.color if known else 'rgb'}  # rgb or bgr",
        ]
        if dtype.kind == "f":
            colour = shape[3 if last else 1] == 3
            mean, std = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)) if colour else ((0,), (1,))
            lines += [
                f"  divide_by: {known.divide_by if known else 255:g}  # the model sees (pixel / divide_by - mean) / std"
            ]
            lines += [f"  mean: {list(known.mean if known else mean)}", f"  std: {list(known.std if known else std)}"]
    kind = (
        "a folder of images, or a list file"
        if pictures
        else "a folder of .npz files, each with one preprocessed array for each input"
    )
    lines += [
        "data:",
        f"  images: images  # FILL IN: {kind}; 100 or more are best",
        "  # masks: masks  # optional: a PNG of class numbers for each image",
        "  # ignore_index: 255",
        "  # mask_threshold: 128  # for soft or JPEG masks of two classes",
        f"  {'' if hints and hints.reduce_zero_label else '# '}reduce_zero_label: true  # 0 is ignored, 1 is class 0",
        f"  class_names: [{', '.join(map(_quoted, hints.class_names))}]"
        if hints and hints.class_names
        else "  # class_names: [sky, road]  # or a file with one on each line",
    ]
    shapes = [[dim.dim_value for dim in output.type.tensor_type.shape.dim] for output in model.graph.output]
    rows = any(len(s) == 1 or (len(s) in (2, 3) and max(s[-2:]) > 8 * min(s[-2:]) > 0) for s in shapes)
    if rows or (hints and hints.detects):
        lines += [
            "metric: similarity  # CONFIRM: the output does not look like a mask. Better: your class, as FILE.py:NAME",
            "max_loss: 0.05  # relative output error",
        ]
    else:
        lines += [
            "# max_miou_loss: 0.01  # absolute; the default is 0.01 with masks and 0.05 without",
            "# max_class_iou_loss: 0.05",
            "# metric: dice  # or your own class, as FILE.py:NAME; the budget is then max_loss",
        ]
    names = ", ".join(f"{_quoted(output.name)}: classes" for output in model.graph.output)
    lines += [
        f"# outputs: {{{names}}}  # or multilabel, values, keep (not scored) or drop (removed)",
        "# max_latency_ms: 8  # asks for the most accurate plan that is this fast",
        "# export: {input: uint8, output: labels}  # the model takes pixels and gives classes, which spares copies",
        "target: auto  # or tensorrt, or onnxruntime",
        "# precisions: [int8, fp16]  # what the search may use, beside FP32",
        '# pin: {"/head/*": fp32}  # `mpsearch inspect` lists the names',
        "# search: {trials: 40, minutes: 10, seed: 0}",
        f"output: {_quoted('results/' + model_path.stem)}",
    ]
    if not (path.parent / SCHEMA).exists():
        write_whole(path.parent / SCHEMA, schema())
    write_whole(path, "\n".join(lines) + "\n")
