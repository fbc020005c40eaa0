"""Resize's geometry, which the backends share so that they pick the same pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .layer import Layer
from .operands import axes_of, known_elements
from .sizes import is_symbolic, smaller
from .tensor import Shape, Tensors

Array = NDArray[Any]

COORDINATES: dict[str, Callable[..., Any]] = {
    "half_pixel": lambda i, scale, old, new, _: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new, many: ((i + 0.5) / scale - 0.5) * many,
    "half_pixel_symmetric": lambda i, scale, old, new, _: (
        (i + 0.5 - new / 2) / scale + (old - 1) / 2
    ),
    "tf_half_pixel_for_nn": lambda i, scale, old, new, _: (i + 0.5) / scale,
    "align_corners": lambda i, scale, old, new, many: i * (old - 1) / (new - many),
    "asymmetric": lambda i, scale, old, new, _: i / scale,
}
"""Where output `i` lies along the input. They are worked in float32, as the scales are.

`many` is 1 if there are several outputs, else 0. The operands are arrays, or a kernel's values.
"""

_FLOAT32_WHOLE = 1 << 24
"""float32 holds every whole number up to this."""

TIE = 1e-6
"""A place this near to half-way between two pixels counts as half-way, as in onnxruntime."""

ROUNDINGS = {
    "round_prefer_floor": ("ceil", -0.5 - TIE),
    "round_prefer_ceil": ("floor", 0.5 + TIE),
    "floor": ("floor", 0),
    "ceil": ("ceil", 0),
}
"""Each is a function, and what is first added to the place."""


@dataclass(frozen=True, slots=True)
class ResizedAxis:
    """One axis of a Resize, from `old` to `new` positions. `crop` is its region of interest."""

    layer: Layer
    old: int
    new: int
    factor: float | None
    """None for the ratio of the sizes."""
    crop: tuple[float, float] = (0, 1)

    @property
    def scale(self) -> float:
        if self.factor is not None:
            return self.factor
        return self.new / self.old if self.old else 1

    @property
    def is_unchanged(self) -> bool:
        return self.factor in (1, None) and self.old == self.new and self.crop == (0, 1)

    def places(self) -> Array:
        """Where each output lies along the input."""
        how = self.layer.attributes.get("coordinate_transformation_mode", "half_pixel")
        steps, (start, end) = np.arange(self.new, dtype=np.float32), map(np.float32, self.crop)
        if how != "tf_crop_and_resize":
            sizes = self.old, self.new, self.new > 1
            places = _choice(COORDINATES, how)(steps, np.float32(self.scale), *sizes)
        elif self.new > 1:
            last = self.old - 1
            places = start * last + steps * (end - start) * last / (self.new - 1)
        else:
            places = steps + (start + end) * (self.old - 1) / 2
        return np.asarray(places, np.float64)

    def nearest(self) -> NDArray[np.int64]:
        """The input that each output copies."""
        rounding = self.layer.attributes.get("nearest_mode", "round_prefer_floor")
        function, shift = _choice(ROUNDINGS, rounding)
        picks = getattr(np, function)(self.places() + shift)
        return np.asarray(picks.clip(0, self.old - 1), np.int64)

    def taps(self) -> tuple[NDArray[np.int64], Array]:
        """The inputs that each output mixes, and their weights: both [new, taps]."""
        get, places = self.layer.attributes.get, self.places()[:, None]
        radius = _choice({"linear": 1, "cubic": 2}, get("mode"))
        squeeze = min(1, self.scale) if get("antialias") else 1
        reach = int(np.ceil(radius / squeeze))
        picks = np.floor(places) + np.arange(1 - reach, reach + 1)
        distances = abs(picks - places) * squeeze
        if radius == 1:
            shares = np.maximum(1 - distances, 0)
        else:
            shares = cubic_weights(distances, get("cubic_coeff_a", -0.75))
        if get("exclude_outside"):
            shares *= (picks >= 0) & (picks < self.old)
        if get("exclude_outside") or squeeze < 1:
            totals = shares.sum(axis=1, keepdims=True)
            shares /= np.where(totals, totals, 1)
        return picks.clip(0, self.old - 1).astype(np.int64), shares


def cubic_weights(d: Array, a: float = -0.75) -> Array:
    """Keys' cubic convolution kernel, at distances `d`."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def resized_axes(
    layer: Layer, shape: Shape, roi: Array | None, scales: Array | None, sizes: Array | None
) -> list[ResizedAxis]:
    """Every axis of a Resize, from its operands. Raises ValueError if they make no sense."""
    get = layer.attributes.get
    axes = axes_of(get("axes") or range(len(shape)), len(shape))
    old = [shape[axis] for axis in axes]
    given = sizes if scales is None or not scales.size else scales
    if given is None or given.size != len(axes):
        raise ValueError(f"it needs scales or sizes for {len(axes)} axes")
    if given is scales:
        factors = given.ravel().tolist()
        if not all(0 < factor < np.inf for factor in factors):
            raise ValueError(f"the scales {factors} are not all positive")
        new = list(map(_scaled, old, factors))
    else:
        new = given.ravel().tolist()
        if any(after < 0 or (after and not n) for n, after in zip(old, new, strict=True)):
            raise ValueError(f"sizes {old} cannot become {new}")
        factors = [None] * len(old)
        if (policy := get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            factors = [after / n if n else 1 for n, after in zip(old, new, strict=True)]
            factors = [_choice({"not_larger": min, "not_smaller": max}, policy)(factors)] * len(old)
            new = [int(n * factors[0] + 0.5) for n in old]
    crops = [(0.0, 1.0)] * len(axes)
    if roi is not None and get("coordinate_transformation_mode") == "tf_crop_and_resize":
        crops = [(start, end) for start, end in roi.reshape(2, len(axes)).T.tolist()]
    result = [ResizedAxis(layer, size, size, 1) for size in shape]
    for axis, after, factor, crop in zip(axes, new, factors, crops, strict=True):
        result[axis] = ResizedAxis(layer, shape[axis], after, factor, crop)
    return result


def known_axes(layer: Layer, tensors: Tensors) -> list[ResizedAxis] | None:
    """Every axis of a Resize, without cropping; None if its scales or sizes are not known."""
    scales = tensors[layer.inputs[2]].value if layer.input(2) else None
    sizes = known_elements(tensors[layer.inputs[3]]) if layer.input(3) else None
    if (layer.input(2) and scales is None) or (layer.input(3) and sizes is None):
        return None
    return resized_axes(layer, tensors[layer.inputs[0]].dims, None, scales, sizes)


def _scaled(size: int, factor: float) -> int:
    """The product in float32, rounded down."""
    above, below = float(np.float32(factor)).as_integer_ratio()
    most = min(_FLOAT32_WHOLE, _FLOAT32_WHOLE * below // above) // 2
    if not (is_symbolic([size]) and size < most):
        return int(np.float32(size) * np.float32(factor))
    # float32 rounds the product up to a whole number if that is within half a unit in its last
    # place. That half starts at 1, and doubles with each further bit that the product needs.
    half_unit, limit = 0, _FLOAT32_WHOLE
    while limit < most * above:
        is_past = smaller(size // -(-limit // above), 1)
        half_unit, limit = half_unit + is_past * max(limit // _FLOAT32_WHOLE // 2, 1), 2 * limit
    return (size * above + half_unit) // below


def _choice(table: dict[str, Any], name: Any) -> Any:
    if name not in table:
        raise ValueError(f"there is no mode {name!r}")
    return table[name]
