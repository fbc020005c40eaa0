"""MediaPipe's transforms, which LiteRT lacks. The values follow from the definitions."""

import numpy as np
from flatbuffers import flexbuffers

from layertap.runtime import InferenceSession
from tests.support.tflite_models import Model


def run(op, *inputs, **options):
    model, builder = Model(), flexbuffers.Builder()
    with builder.Map():
        for name, value in options.items():
            builder.Key(name)
            (builder.TypedVectorFromElements if isinstance(value, list) else builder.Add)(value)
    fed = [model.input(np.shape(x)) for x in inputs]
    model.add(op, fed, model.output(()), custom=bytes(builder.Finish()))
    with InferenceSession(bytes(model), backends=["CpuAcc"], threads=1) as session:
        return session.run(None, {f"t{i}": np.float32(x) for i, x in enumerate(inputs)})[0]


def matrix(*rows):
    return np.r_[np.insert(rows, 2, 0, axis=1), np.eye(4)[2:]][None]


def test_a_crop_is_turned_to_two_landmarks_and_bounds_the_subset():
    landmarks = [[[10, 10, 7], [10, 18, 7], [14, 12, 7], [99, 99, 7]]]  # the first two point down
    found = run(
        "Landmarks2TransformMatrix",
        landmarks,
        left_rotation_idx=0,
        right_rotation_idx=1,
        target_rotation_radians=0.0,
        output_width=4,
        output_height=8,
        scale_x=1.0,
        scale_y=2.0,
        subset_idxs=[0, 1, 2],
    )
    np.testing.assert_allclose(found, matrix([0, -1, 16], [2, 0, 10]), atol=1e-5)


def test_landmarks_move_in_the_plane_and_keep_their_depth():
    found = run("TransformLandmarks", [[[1, 2, 3]]], matrix([0, -1, 16], [2, 0, 10]))
    np.testing.assert_allclose(found, [[[14, 12, 3]]])


def test_an_image_is_sampled_at_the_centres_of_pixels_and_is_zero_outside():
    image, halved = np.arange(1, 17).reshape(1, 4, 4, 1), matrix([2, 0, 0], [0, 2, 0])
    found = run("TransformTensorBilinear", image, halved, output_height=2, output_width=3)
    np.testing.assert_allclose(found[0, ..., 0], [[3.5, 5.5, 0], [11.5, 13.5, 0]], atol=1e-5)
