"""Fourier transforms, their windows, and the mel filter bank."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper

from ...graph import Layer
from ...graph.operands import axis_of
from ..layerwise import Workload
from .kernel import Array, Kernels, widened


def _numbers(x: Array) -> Any:
    """Real or complex values, from a last axis of one or two parts."""
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis has {x.shape[-1]} parts, and must have 1 or 2")
    x = widened(x)
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _parts(z: Array, dtype: np.dtype[Any]) -> Array:
    """The inverse of `_numbers`."""
    return np.ascontiguousarray(z)[..., None].view(z.real.dtype).astype(dtype, copy=False)


def _spectrum(z: Array, length: int | None, axis: int, one_sided: bool) -> Array:
    if one_sided and z.dtype.kind != "c":
        return np.fft.rfft(z, length, axis)
    y = np.fft.fft(z, length, axis)
    return y.take(range(y.shape[axis] // 2 + 1), axis) if one_sided else y


def _dft(layer: Layer) -> Workload:
    one_sided = bool(layer.attributes.get("onesided"))

    def run(x: Array, length: Array | None = None, axis: Array | None = None) -> Array:
        along = axis_of(-2 if axis is None else axis.item(), x.ndim)
        size = None if length is None else length.item()
        if layer.attributes.get("inverse"):
            return _parts(
                (np.fft.irfft if one_sided else np.fft.ifft)(_numbers(x), size, along), x.dtype
            )
        return _parts(_spectrum(_numbers(x), size, along, one_sided), x.dtype)

    return run


def _stft(layer: Layer) -> Workload:
    def run(x: Array, step: Array, window: Array | None = None, length: Array | None = None) -> Any:
        usual_size = x.shape[1] if window is None else len(window)
        size = usual_size if length is None else length.item()
        if step.item() < 1:
            raise ValueError(f"frame_step is {step.item()}, and must be positive")
        # In float32 a faint bin can cancel to 0 + 0j, and vocoders divide one part by the other.
        frames = sliding_window_view(_numbers(x.astype(np.float64)), size, 1)[:, :: step.item()]
        frames = frames if window is None else frames * widened(window)
        return _parts(_spectrum(frames, None, -1, layer.attributes.get("onesided", 1)), x.dtype)

    return run


def _output_type(layer: Layer) -> Any:
    return helper.tensor_dtype_to_np_dtype(
        layer.attributes.get("output_datatype", TensorProto.FLOAT)
    )


def _cosine_window(terms: tuple[float, ...], layer: Layer) -> Workload:
    def run(size: Array) -> Array:
        period = size.item() - (not layer.attributes.get("periodic", 1))
        angles = 2 * np.pi * np.arange(size.item()) / period
        y = sum(term * np.cos(i * angles) for i, term in enumerate(terms))
        return np.asarray(y).astype(_output_type(layer))

    return run


def _hamming(layer: Layer) -> Workload:
    get = layer.attributes.get
    terms = (get("alpha", 0.54), -get("beta", 0.46)) if layer.version >= 29 else (25 / 46, -21 / 46)
    return _cosine_window(terms, layer)


def _mel_weights(layer: Layer) -> Workload:
    def run(*operands: Array) -> Array:
        bands, length, rate, *hertz = (x.item() for x in operands)
        low, high = (2595 * np.log10(1 + edge / 700) for edge in hertz)
        mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
        edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
        left, centre, right = edges[:-2], edges[1:-1], edges[2:]
        bins = np.arange(length // 2 + 1)[:, None]
        rising, falling = (bins - left) / (centre - left), (right - bins) / (right - centre)
        y = np.where(bins == centre, 1, np.fmax(np.where(bins < centre, rising, falling), 0))
        return y.astype(_output_type(layer))

    return run


KERNELS: Kernels = {
    "BlackmanWindow": partial(_cosine_window, (0.42, -0.5, 0.08)),
    "DFT": _dft,
    "HammingWindow": _hamming,
    "HannWindow": partial(_cosine_window, (0.5, -0.5)),
    "MelWeightMatrix": _mel_weights,
    "STFT": _stft,
}
