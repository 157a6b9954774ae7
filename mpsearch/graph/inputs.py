"""The model's inputs, matched with what the experiment says about them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from numpy.typing import DTypeLike

from mpsearch.config.experiment import Input, ShapeRange
from mpsearch.errors import InputError

MAX_ELEMENTS = 2**29  # sixteen 4K frames, with room to spare
MAX_BANDS = 16  # a last dimension this long is a width
Shape = tuple[int, ...]


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: np.dtype
    shape: ShapeRange
    settings: Input
    source: "ModelInput | None" = None  # what the user's model takes, if the export takes pixels instead

    @property
    def channels_last(self) -> bool:
        shape = self.shape.opt
        if self.source:
            return True
        if len(shape) < 2 or shape[1] in (1, 3):
            return False
        return shape[-1] in (1, 3) or shape[-1] < min(shape[1], MAX_BANDS)

    @property
    def image(self) -> tuple[int, int, int] | None:
        """Channels, height and width, if this input can take pictures."""
        if len(self.shape.opt) != 4:
            return None
        _, a, b, c = self.shape.opt
        return (c, a, b) if self.channels_last else (a, b, c)

    @property
    def extent(self) -> Shape:
        """The sizes of what is neither batch nor channels: height and width, after a volume's depth."""
        shape = self.shape.opt
        if len(shape) < 4:
            return shape[-2:]
        return shape[1:-1] if self.channels_last else shape[2:]

    def at(self, shape: Shape) -> "ModelInput":
        return replace(self, shape=ShapeRange(min=shape, opt=shape, max=shape))


def declared(model: onnx.ModelProto) -> dict[str, tuple[np.dtype, tuple[int | None, ...] | None]]:
    """Each real input's type and dimensions, with None for what is dynamic. Old exporters list weights as inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    found = {}
    for value in model.graph.input:
        if value.name not in weights:
            tensor = value.type.tensor_type
            if not tensor.elem_type:
                raise InputError(f"The model's input '{value.name}' is not a tensor. Export it with tensor inputs.")
            dims = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            found[value.name] = (dtype, dims if tensor.HasField("shape") else None)
    return found


def listing(model: onnx.ModelProto) -> str:
    shown = [
        f"'{name}' {dtype} [{'any shape' if dims is None else ', '.join(str(dim or '?') for dim in dims)}]"
        for name, (dtype, dims) in declared(model).items()
    ]
    return f"The model's inputs: {'; '.join(shown)}."


def resolve_inputs(
    model: onnx.ModelProto, given: Sequence[Input], fallback: Input | None = None, seen: Mapping[str, Shape] = {}
) -> tuple[ModelInput, ...]:
    """`fallback` fills in what the user left out, and `seen` holds the shapes of ready-made arrays."""
    real = declared(model)
    by_name = {}
    for entry in given:
        if entry.name is None and len(real) != 1 and entry.model_fields_set != {"preprocess"}:
            raise InputError(f"input needs a name, since the model has several. {listing(model)}")
        if entry.name is not None and entry.name not in real:
            raise InputError(f"input.name is '{entry.name}', which the model does not have. {listing(model)}")
        if entry.name or len(real) == 1:
            by_name[entry.name or next(iter(real))] = entry
    inputs = []
    for name, (dtype, dims) in real.items():
        settings = by_name.get(name, Input())
        if fallback:
            settings = fallback.model_copy(update={key: getattr(settings, key) for key in settings.model_fields_set})
        try:
            own_shape = name in by_name and by_name[name].shape is not None
            fixed = dims is not None and None not in dims and not own_shape
            shape = _shape(dims, None if fixed else settings.shape, seen.get(name))
        except ValueError as error:
            raise InputError(f"input.shape for '{name}' {error} {listing(model)}") from None
        inputs.append(ModelInput(name, dtype, shape, settings))
    if not inputs:
        raise InputError("The model has no inputs. Export it again.")
    return tuple(inputs)


def _shape(dims: tuple[int | None, ...] | None, shape: ShapeRange | None, seen: Shape | None) -> ShapeRange:
    if shape is None:
        if dims is not None and None not in dims[1:]:
            seen = tuple(dim or 1 for dim in dims)
        elif seen is None:
            raise ValueError("is needed, since that input is dynamic. Give one shape, or min, opt and max.")
        elif dims is not None:
            seen = (dims[0] or 1, *seen[1 - len(dims) :])
        shape = ShapeRange(min=seen, opt=seen, max=seen)
    for sizes in (shape.opt, shape.min, shape.max):
        if len(sizes) != len(shape.opt if dims is None else dims):
            raise ValueError(f"has {len(sizes)} dimensions in {list(sizes)}, which is the wrong number.")
        if any(dim not in (None, size) for dim, size in zip(dims or (), sizes, strict=False)):
            raise ValueError(f"is {list(sizes)}, which changes a dimension that the model fixes.")
    for axis, (low, middle, high) in enumerate(zip(shape.min, shape.opt, shape.max, strict=True)):
        if not low <= middle <= high:
            raise ValueError(f"needs min <= opt <= max, but dimension {axis} has {low}, {middle}, {high}.")
    if math.prod(shape.max) > MAX_ELEMENTS:
        raise ValueError(
            f"{list(shape.max)} is past the limit of {MAX_ELEMENTS:,} values. Use a smaller batch or size."
        )
    return shape


def batch_size(inputs: Sequence[ModelInput]) -> int:
    return max(inputs, key=lambda entry: len(entry.shape.opt)).shape.opt[0]


def one_image(outputs: Mapping[str, np.ndarray], row: int, batch: int) -> dict[str, np.ndarray]:
    """One row of a batch's outputs, as a batch of one."""
    return {name: v[row : row + 1] if batch > 1 and v.shape[:1] == (batch,) else v for name, v in outputs.items()}


def batch_values(inputs: Sequence[ModelInput]) -> int:
    return sum(math.prod(entry.shape.opt) for entry in inputs)


def image_pixels(inputs: Sequence[ModelInput]) -> int:
    """Of one sample, counting three values to a pixel."""
    return max(1, batch_values(inputs) // (3 * batch_size(inputs)))


def ends(inputs: Sequence[ModelInput]) -> dict[str, dict[str, Shape]]:
    """The shapes of all inputs at opt and, where they differ from it, at min and max."""
    at = {end: {entry.name: getattr(entry.shape, end) for entry in inputs} for end in ("opt", "min", "max")}
    return {end: shapes for end, shapes in at.items() if end == "opt" or shapes != at["opt"]}


def random_values(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """For timing a model where there are no images."""
    return np.random.default_rng(0).random(tuple(shape)).astype(dtype)


def random_feed(inputs: Sequence[ModelInput]) -> dict[str, np.ndarray]:
    return {
        entry.name: np.array(entry.settings.values.opt, entry.dtype)
        if entry.settings.values
        else random_values(entry.shape.opt, entry.dtype)
        for entry in inputs
    }


def resample(feed: Mapping[str, np.ndarray], shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
    """A real batch stretched to other shapes, by nearest neighbour."""
    stretched = dict(feed)
    for name, shape in shapes.items():
        for axis, (old, new) in enumerate(zip(feed[name].shape, shape, strict=True)):
            if old != new:
                stretched[name] = stretched[name].take(np.arange(new) * old // new, axis)
    return stretched
