"""The experiment file. Its docstrings become the JSON Schema that editors show."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from mpsearch.config.plan import PRECISIONS, Precision
from mpsearch.config.registry import METRICS, RUNTIMES
from mpsearch.config.yamlfile import Settings
from mpsearch.errors import InputError

ONE_RUNTIME_ONLY = ("precision_api",)  # the keys of `target` that a plan leaves behind when it is built on another
INSIST = "data.insist: true"
PICTURE_KEYS = {"color", "interpolation", "divide_by", "mean", "std"}
MASK_METRICS = ("miou", "dice")
MAX_NAMES_BYTES = 2**20
MAX_SECONDS = 1_000_000  # well within what a wait can be given on any system


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def resolved(value: Any, base: Path = Path()) -> Path:
    if not isinstance(value, str | Path) or not str(value):
        raise ValueError("must be a path")
    if "://" in str(value):  # not quoted, since it may hold a password
        raise ValueError("must be a path on this machine, and not a URL. A database's URL belongs under `storage`.")
    try:
        path = Path(str(value).replace("\\", "/")).expanduser()
    except RuntimeError:
        raise ValueError(
            f"{value} starts with the home folder of a user who does not exist. Write ~/ for your own, or ./ in front."
        ) from None
    try:
        with suppress(FileNotFoundError, NotADirectoryError):  # whoever reads it says what is missing
            (base / path).stat()
    except OSError as error:
        raise ValueError(f"{str(value)[:200]} cannot be opened: {error.strerror}. Check the path.") from None
    return (base / path).resolve()


def _path(value: Any, info: ValidationInfo) -> Path:
    return resolved(value, info.context["base"] if info.context else Path())


def path_argument(value: Any, name: str) -> Path:
    try:
        return resolved(Path(value))
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def _model(value: Any, info: ValidationInfo) -> Any:
    return value if hasattr(value, "SerializeToString") else _path(value, info)


def _images(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, list) and any(isinstance(item, str) for first in value[:1] for item in _listed(first)):
        raise ValueError("must be one folder or list file")
    is_dataset = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    given_as_objects = (is_dataset or isinstance(value, Iterable)) and not isinstance(value, str | Mapping)
    return value if given_as_objects else _path(value, info)


def _masks(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, Mapping):
        return {output: _images(masks, info) for output, masks in value.items()}
    return _images(value, info)


def _code(value: Any, info: ValidationInfo, expected: str = "a function as FILE.py:FUNCTION") -> Any:
    if callable(value) or hasattr(value, "measure"):
        return value
    file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not file.endswith(".py"):
        raise ValueError(f"must be {expected}")
    return f"{_path(file, info)}:{name.strip()}"


def _metric(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str) and value.lower() in METRICS:
        return value.lower()
    return _code(value, info, f"{', '.join(METRICS)}, or your own class or function as FILE.py:NAME")


def _names(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | Path):
        return value
    path = _path(value, info)
    if not path.is_file() or path.stat().st_size > MAX_NAMES_BYTES:
        raise ValueError(f"{path} is not a file of at most 1 MiB. Name one with a class on each line, or give a list.")
    try:
        names = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not names:
        raise ValueError(f"{path} is empty. Write a class on each line.")
    return names


def _shape(value: Any) -> Any:
    return dict.fromkeys(("min", "opt", "max"), value) if isinstance(value, list | tuple) else value


def _target(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _runtime(value: Any) -> Any:
    if _lower(value) not in ("auto", *RUNTIMES):
        raise ValueError(f"must be one of {', '.join(['auto', *RUNTIMES])}")
    return _lower(value)


AnyCase = BeforeValidator(_lower)
AnyPrecision = Annotated[Precision, AnyCase]
FilePath = Annotated[Path, PlainValidator(_path, json_schema_input_type=str)]
Images = Annotated[Any, PlainValidator(_images, json_schema_input_type=str)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Byte = Annotated[int, Field(ge=0, le=255)]
Label = Annotated[int, Field(ge=0, le=65535)]
OutputKind = Literal["classes", "multilabel", "values", "keep", "drop"]
TargetName = Annotated[str, PlainValidator(_runtime), WithJsonSchema({"enum": ["auto", *RUNTIMES], "type": "string"})]


class ShapeRange(Settings):
    min: tuple[PositiveInt, ...]
    opt: tuple[PositiveInt, ...]
    max: tuple[PositiveInt, ...]


class Input(Settings):
    name: str | None = None
    """The model's input. Optional when it has only one."""
    shape: Annotated[ShapeRange, BeforeValidator(_shape, json_schema_input_type=list[int] | ShapeRange)] | None = None
    """Needed for dynamic inputs. One shape fixes the exported model; min, opt and max keep it dynamic."""
    values: Annotated[ShapeRange, BeforeValidator(_shape, json_schema_input_type=list[int] | ShapeRange)] | None = None
    """For an input that holds a shape: the sizes that an engine must accept. The default is those in the data."""
    color: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    resize: Annotated[Literal["stretch", "letterbox", "pad", "crop", "tile"], AnyCase] = "stretch"
    """letterbox and pad keep the ratio and add bars, crop cuts off what is over, and tile cuts windows unscaled."""
    interpolation: Annotated[Literal["pillow", "opencv"], AnyCase] = "pillow"
    """Pillow's bilinear resizing, or cv2.resize's. A Paddle export's default is opencv."""
    preprocess: Annotated[Any, PlainValidator(_code, json_schema_input_type=str)] = None
    """FILE.py:FUNCTION, which turns a file's path into the input array, or a dict of them, in place of these keys."""
    divide_by: PositiveFloat = 255
    """The model sees (pixel / divide_by - mean) / std."""
    mean: Annotated[tuple[float, ...], BeforeValidator(_listed, json_schema_input_type=float | list[float])] = (0,)
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_listed, json_schema_input_type=float | list[float])] = (
        1,
    )

    @model_validator(mode="after")
    def _one_way_to_the_model(self) -> "Input":
        if self.preprocess and (replaced := sorted(self.model_fields_set & PICTURE_KEYS)):
            raise ValueError(f"preprocess does all the preprocessing, so {replaced[0]} would be ignored. Remove it.")
        if self.resize == "tile" and self.preprocess:
            raise ValueError("resize: tile cannot go with preprocess. Remove one of the two.")
        if self.resize == "tile" and self.shape and self.shape.min[1:] != self.shape.max[1:]:
            raise ValueError("resize: tile needs one size of window. Let only the batch vary in shape.")
        return self

    @model_validator(mode="after")
    def _same_units(self) -> "Input":
        top = 255 / self.divide_by
        if 0.5 < top < 4 and max((*self.mean, *self.std)) > 4 * top:
            raise ValueError(
                f"mean {list(self.mean)} and std {list(self.std)} are in 0-255 units, but divide_by: "
                f"{self.divide_by:g} brings pixels to 0-{top:g} first. Set divide_by: 1, or divide them by 255."
            )
        if top > 100 and all(0 < value < 1 for value in (*self.mean, *self.std)):
            raise ValueError(f"mean and std are in 0-1 units, but divide_by is {self.divide_by:g}. Set divide_by: 255.")
        return self


class Data(Settings):
    images: Images
    """A folder of images or .npz files, searched recursively, or a list file of `image [mask]` lines."""
    masks: Annotated[Any, PlainValidator(_masks, json_schema_input_type=str | dict[str, str])] = None
    """A folder of masks, or one folder per output name. For a metric class, a folder of labels of any type."""
    calibration: Images = None
    """Images to calibrate on. Otherwise they are drawn from `images`."""
    ignore_index: Annotated[int, Field(ge=-1, le=65535)] = 255
    label_map: dict[Label | Literal["other"], Label] = Field(default_factory=dict)
    """Mask value to class. The key `other` stands for every value not listed."""
    palette: tuple[tuple[Byte, Byte, Byte], ...] = ()
    """For colour masks: the RGB colour of each mask value, in order."""
    class_names: Annotated[tuple[str, ...], BeforeValidator(_names, json_schema_input_type=str | list[str])] = ()
    """In the model's order, or a file with one on each line."""
    reduce_zero_label: bool = False
    """Mask value 0 is ignored and the others are one less, as in mmsegmentation. It comes before label_map."""
    mask_threshold: PositiveFloat | None = None
    """For soft or JPEG masks of two classes: from this value on, a pixel is class 1."""
    insist: bool = False
    """Go on although another preprocessing or numbering of classes fits the masks far better, or although a mask has
    another aspect ratio than its image."""

    @model_validator(mode="after")
    def _one_way_to_classes(self) -> "Data":
        if self.mask_threshold and (self.label_map or self.palette or self.reduce_zero_label):
            raise ValueError(
                "mask_threshold gives the classes by itself. Remove label_map, palette, reduce_zero_label."
            )
        return self


class Target(Settings):
    name: TargetName = "auto"
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """ONNX Runtime's threads while timing."""
    workspace_mb: Annotated[int, Field(ge=1, le=2**30)] | None = None
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    plugins: Annotated[tuple[FilePath, ...], BeforeValidator(_listed)] = ()
    build_timeout: Annotated[float, Field(gt=0, le=MAX_SECONDS)] = 1800
    """Seconds after which a build or a measurement counts as hung."""
    precision_api: Annotated[Literal["graph", "layer"], AnyCase] = "graph"
    """`layer` sets precisions through ILayer.precision, which TensorRT 8 and 10 have."""

    @property
    def build_settings(self) -> dict[str, Any]:
        """Those that change what is built."""
        return self.model_dump(include={"workspace_mb", "optimization_level", "precision_api"})

    @model_validator(mode="after")
    def _layer_api_exists(self) -> "Target":
        if self.precision_api == "layer" and self.name != "tensorrt":
            raise ValueError("precision_api: layer is for TensorRT 8 and 10. Set target.name: tensorrt as well.")
        return self


class Calibration(Settings):
    method: Annotated[Literal["error", "minmax", "percentile", "entropy"], AnyCase] = "error"
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.99
    images: Annotated[int, Field(ge=1, le=1_000_000)] = 64
    """How many images to calibrate on, at most."""
    equalize: bool = True
    """Even out the ranges of a tensor's channels by rescaling the weights around it."""
    correct_weights: bool = True
    """Round weights so that their errors cancel, and move what is left into the bias."""
    exact_pixels: bool = True
    """Let an INT8 layer read 8-bit pictures without rounding them again."""
    tensorrt_cache: FilePath | None = None
    """A TensorRT calibration cache, whose scales are used as they are."""


class Search(Settings):
    trials: PositiveInt = 40
    minutes: PositiveFloat | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    sampler: Annotated[Literal["guided", "tpe", "nsga2"], AnyCase] = "guided"
    rewrite: bool = True
    """Replace operators by equal ones that run faster."""


class Export(Settings):
    input: Annotated[Literal["source", "uint8"], AnyCase] = "source"
    """uint8 takes [batch, height, width, channels] pixels, and normalizes them in the model."""
    output: Annotated[Literal["source", "labels"], AnyCase] = "source"
    """labels gives [batch, height, width] classes at the input's size."""


class Experiment(Settings):
    model: Annotated[Any, PlainValidator(_model, json_schema_input_type=str)]
    """An ONNX file or a Paddle inference folder. Paths are relative to this file."""
    input: Annotated[tuple[Input, ...], BeforeValidator(_listed, json_schema_input_type=Input | list[Input])] = ()
    outputs: dict[str, Annotated[OutputKind, AnyCase]] = Field(default_factory=dict)
    """What each output is: classes, multilabel, values (compared as numbers), keep (not scored) or drop (removed)."""
    data: Data
    metric: Annotated[Any, PlainValidator(_metric, json_schema_input_type=str)] = "miou"
    """miou, dice, similarity, or your own class or function as FILE.py:NAME."""
    max_miou_loss: Fraction | None = None
    """Absolute. The default is 0.01 with masks and 0.05 without."""
    max_class_iou_loss: Fraction | None = None
    max_loss: Annotated[float, Field(ge=0)] | None = None
    """The budget for a metric other than miou, and for outputs that are values. The default is 0.05, and
    0.01 for dice with masks."""
    max_latency_ms: PositiveFloat | None = None
    """Asks for the most accurate plan that is this fast. A loss budget then holds only if it is given."""
    export: Export = Export()
    """What the exported model takes and gives. The default is the source's own inputs and outputs."""
    target: Annotated[Target, BeforeValidator(_target, json_schema_input_type=TargetName | Target)] = Target()
    precisions: Annotated[tuple[AnyPrecision, ...], BeforeValidator(_listed)] = PRECISIONS
    """What the search may use. FP32 is always allowed."""
    pin: dict[str, AnyPrecision] = Field(default_factory=dict)
    """Layers set by hand, by name or glob."""
    calibration: Calibration = Calibration()
    search: Search = Search()
    storage: SecretStr | None = None
    """A postgresql:// URL, to share the study between machines."""
    study: Annotated[str, Field(max_length=512)] | None = None
    """The shared study's name. The default is the model's file name."""
    output: FilePath | None = None
    """The run's folder. The default is results/ and the experiment file's name, beside it."""

    @property
    def preprocess(self) -> Any:
        return next((entry.preprocess for entry in self.input if entry.preprocess), None)

    @property
    def files(self) -> list[Path]:
        """The files and folders that it names as inputs."""
        named = (self.model, self.data.images, self.data.calibration, self.calibration.tensorrt_cache)
        return [path for path in (*named, *self.target.plugins) if isinstance(path, Path)]

    @model_validator(mode="after")
    def _one_budget(self) -> "Experiment":
        if self.metric == "miou" and self.max_loss is not None and "values" not in self.outputs.values():
            raise ValueError(
                "max_loss is for other metrics, and outputs that are values. For masks, set max_miou_loss."
            )
        if self.metric == "similarity" and {"classes", "multilabel"} & set(self.outputs.values()):
            raise ValueError(
                "metric: similarity compares all outputs as values. Remove it to score those with classes."
            )
        if self.metric != "miou" and self.max_miou_loss is not None:
            raise ValueError("max_miou_loss needs metric: miou. For this metric, set max_loss.")
        if self.metric not in MASK_METRICS and self.max_class_iou_loss is not None:
            raise ValueError("max_class_iou_loss needs metric: miou or dice. For this metric, set max_loss.")
        if self.metric == "similarity" and self.data.masks is not None:
            raise ValueError("data.masks is not used by metric: similarity. Remove one of the two.")
        if self.metric == "similarity" and self.export.output == "labels":
            raise ValueError("metric: similarity compares values, and export.output: labels leaves none. Remove one.")
        if self.preprocess and self.export.input == "uint8":
            raise ValueError(
                "export.input: uint8 moves the preprocessing into the model, which cannot hold input.preprocess. "
                "Give input.mean and input.std instead."
            )
        if sum(entry.preprocess is not None for entry in self.input) > 1:
            raise ValueError("input.preprocess is given twice. Give one function that returns a dict of all inputs.")
        return self
