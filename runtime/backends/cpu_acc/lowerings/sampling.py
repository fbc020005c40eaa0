"""GridSample and RoiAlign."""

import math

from ....graph import Layer, Tensors
from ....limits import MAX_REGION_SAMPLES
from ..jit import FLOAT32, INT64
from ..kernels.sampling import grid_sample, roi_align
from ..program import Program
from ..view import View, channels_last
from .images import image
from .rule import Lowering
from .strided import dense, with_dense_rows


def _dense_image(program: Program, name: str) -> View:
    return program.output(name, channels_last(len(program.tensors[name].dims)), dense=True)


def _grid_sample(program: Program, layer: Layer) -> None:
    x, get = with_dense_rows(program, image(program, layer.inputs[0])), layer.attributes.get
    grid, rank, channels = dense(program, program.view(layer.inputs[1])), x.rank - 2, x.shape[-1]
    points = math.prod(grid.shape[1:-1])
    program.call(
        grid_sample,
        x.shape[0] * points,
        x.shape[0] * points * (20 + channels // 2),
        x=x,
        image_stride=x.strides[0],
        axes=[word for axis in range(rank, 0, -1) for word in (x.shape[axis], x.strides[axis])],
        channels=channels,
        zeros=program.zeros(channels),
        grid=grid,
        points=points,
        out=_dense_image(program, layer.outputs[0]),
        rank=rank,
        mode=get("mode", "linear"),
        padding=get("padding_mode", "zeros"),
        corners=bool(get("align_corners")),
        lanes=1 if channels < 3 else program.isa.lanes,
    )


def _check_grid_sample(layer: Layer, tensors: Tensors) -> str | None:
    (x, grid), get = (tensors[name].dims for name in layer.inputs), layer.attributes.get
    modes = {4: ("nearest", "linear", "cubic"), 5: ("nearest", "linear")}.get(len(x), ())
    if get("mode", "linear") not in modes:
        return "it has no kernel for this mode and rank"
    if get("padding_mode", "zeros") not in ("zeros", "border", "reflection"):
        return "it does not know this padding"
    fits = (len(grid), grid[0], grid[-1]) == (len(x), x[0], len(x) - 2)
    fits &= tensors[layer.outputs[0]].dims == (*x[:2], *grid[1:-1])
    return None if fits else f"a grid of {grid} does not suit an input of {x}"


def _roi_align(program: Program, layer: Layer) -> None:
    x, get = with_dense_rows(program, image(program, layer.inputs[0])), layer.attributes.get
    rois, indices = (dense(program, program.view(name)) for name in layer.inputs[1:])
    out = _dense_image(program, layer.outputs[0])
    program.call(
        roi_align,
        out.shape[0] * out.shape[2],
        out.size * 2,
        x=x,
        shape=list(x.shape),
        strides=list(x.strides),
        zeros=program.zeros(x.shape[-1]),
        rois=rois,
        indices=indices,
        bins=list(out.shape[2:]),
        ratio=get("sampling_ratio", 0),
        scale=get("spatial_scale", 1.0),
        out=out,
        centred=get("coordinate_transformation_mode", "half_pixel") == "half_pixel",
        largest=get("mode") == "max",
    )
    program.may_fail(
        f"an image's index is out of range, or a bin needs over {MAX_REGION_SAMPLES} samples a side"
    )


def _check_roi_align(layer: Layer, tensors: Tensors) -> str | None:
    x, rois, indices, out = (tensors[name] for name in (*layer.inputs, *layer.outputs))
    if (x.dtype, rois.dtype, indices.dtype) != (FLOAT32, FLOAT32, INT64):
        return f"it has no RoiAlign kernel for {x.dtype}"
    fits = x.rank == 4 and rois.dims == (*indices.dims, 4) == (out.dims[0], 4)
    return None if fits else f"regions of {rois.dims} do not suit indices of {indices.dims}"


LOWERINGS = {
    "GridSample": Lowering(_grid_sample, check=_check_grid_sample),
    "RoiAlign": Lowering(_roi_align, {FLOAT32, INT64}, check=_check_roi_align),
}
