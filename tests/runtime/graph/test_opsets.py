"""Old spellings of operators give what onnxruntime gives."""

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from tests.support.networks import assert_close, floats, parsed, rows_when_checked

CONSTANTS = {
    "scales": np.float32([1, 1, 2, 1.5]),
    "smaller": np.float32([1, 1, 0.6, 0.6]),
    "two": floats(2),
    "nothing": np.float32([]),
    "sizes": [2, 4, 5, 3],
    "four": floats(4) ** 2,
    "indices": np.zeros((1, 4, 4, 6), np.int64),
    "updates": floats(1, 4, 4, 6),
    "grid": np.tanh(floats(2, 3, 3, 2)),
    "boxes": np.float32([[0.5, 0.5, 3, 3]]),
    "first": [0],
}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 3.0]> (x)"),
        (7, "y = BatchNormalization <spatial = 1> (x, four, four, four, four)"),
        (7, "y = Dropout <ratio = 0.5> (x)"),
        (7, "y = Clip <min = -0.5> (x)"),
        (7, "y = Pad <pads = [0,0,1,2,0,0,2,0], value = 3.0> (x)"),
        (9, 'y = Upsample <mode = "linear"> (x, scales)'),
        (9, "y = Slice <starts = [1, -3], ends = [3, 100], axes = [1, 3]> (x)"),
        (9, "y, i = TopK <k = 2> (x)"),
        (9, "y = Scatter (x, indices, updates)"),
        (10, "y = Resize (x, scales)"),
        (10, "y = RoiAlign <output_height = 2, output_width = 2> (x, boxes, first)"),
        (11, 'y = Resize <mode = "linear"> (x, nothing, nothing, sizes)'),
        (11, "y = Softmax (x)"),
        (11, "y = LogSoftmax <axis = 2> (x)"),
        (11, "y = Hardmax <axis = 3> (x)"),
        (
            11,
            "s = ReduceSum <axes=[1]> (x) t = Squeeze <axes=[1]> (s) y = Unsqueeze <axes=[-1]> (t)",
        ),
        (11, "a, y = Split <axis = 1, split = [1, 3]> (x)"),
        (10, "y = Resize (x, smaller)"),
        (
            11,
            'y = Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn", '
            'nearest_mode = "floor"> (x, nothing, scales)',
        ),
        (11, "y = CumSum (x, first)"),
        (18, "y = GroupNormalization <num_groups = 2> (x, two, two)"),
        (13, "a, y = Split <axis = 3> (x)"),
        (13, "y = ReduceMax <axes = [-1, 1]> (x)"),
        (16, 'y = GridSample <mode = "bicubic"> (x, grid)'),
    ],
)
def test_old_spelling(opset, body):
    model = parsed(f"g (float[n,4,4,6] x) => (float[?,?,?,?] y) {{ {body} }}", opset, **CONSTANTS)
    assert rows_when_checked(model, {"x": floats(2, 4, 4, 6)})


def test_an_stft_of_a_real_signal_with_no_last_axis():
    text = "g (float[n,40] x) => (float[?,?,?,?] y) { y = STFT (x, step, window) }"
    assert rows_when_checked(parsed(text, step=4, window=floats(8)), {"x": floats(2, 40)})


X, ROW = floats(2, 4, 4, 4), floats(4, seed=1)
CHANNELS = ROW[:, None, None]


@pytest.mark.parametrize(
    ("opset", "body", "wanted"),
    [
        (6, "y = PRelu (x, row)", np.where(X < 0, X * CHANNELS, X)),
        (6, "y = Add <broadcast = 1, axis = 1> (x, row)", X + CHANNELS),
        (6, "y = Mul <broadcast = 1> (x, row)", X * ROW),
        (6, "y = Dropout <is_test = 1> (x)", X),
        (4, "y = Reshape <shape = [0, 1, -1, 8]> (x)", X.reshape(2, 1, 8, 8)),
        (1, "y = Concat (x, x)", np.concatenate([X, X], 1)),
        (1, "y = Relu <consumed_inputs = [0]> (x)", X.clip(0)),
        (
            1,
            "y = Upsample <height_scale = 2.0, width_scale = 1.0> (x)",
            X.repeat(2, 2),
        ),
    ],
)
def test_an_early_opset_keeps_its_own_broadcasting(opset, body, wanted):
    """onnxruntime has no kernels for these."""
    model = parsed(f"g (float[n,4,4,4] x) => (float[?,?,?,?] y) {{ {body} }}", opset, row=ROW)
    with InferenceSession(model, threads=1) as session:
        assert_close(session.run(None, {"x": X}), [wanted])
