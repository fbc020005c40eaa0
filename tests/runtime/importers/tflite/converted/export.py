"""Writes the models beside this file with TensorFlow's converter.

python export.py FOLDER, with tensorflow and tf-keras installed
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

STEPS, FEATURES = 5, 6


def converted(function, *shapes, owner=None):
    specs = [tf.TensorSpec(shape, tf.float32, f"x{i}") for i, shape in enumerate(shapes)]
    concrete = tf.function(function).get_concrete_function(*specs)
    return tf.lite.TFLiteConverter.from_concrete_functions([concrete], owner or tf.Module())


def sequence_model(library, *layers, features=FEATURES):
    model = library.Sequential([library.Input((STEPS, features), batch_size=2), *layers])
    if library is keras:
        return tf.lite.TFLiteConverter.from_keras_model(model)
    model.save(folder := tempfile.mkdtemp())
    return tf.lite.TFLiteConverter.from_saved_model(folder)


def quantised(converter, *shape):
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if shape:
        rng = np.random.default_rng(0)
        converter.representative_dataset = lambda: (
            [rng.standard_normal(shape, np.float32)] for _ in range(50)
        )
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter


def recurrent():
    old, new = tf_keras.layers, keras.layers
    yield "lstm", sequence_model(tf_keras, old.LSTM(8, return_sequences=True), old.LSTM(4))
    yield "lstm_both_ways", sequence_model(tf_keras, old.Bidirectional(old.LSTM(4)))
    yield "lstm_hybrid", quantised(sequence_model(tf_keras, old.LSTM(32), features=32))
    eight_bits = sequence_model(tf_keras, old.LSTM(8, return_sequences=True))
    yield "lstm_int8", quantised(eight_bits, 2, STEPS, FEATURES)
    yield "lstm_stateful", sequence_model(tf_keras, old.LSTM(4, stateful=True))
    yield "gru_loop", sequence_model(tf_keras, old.GRU(4, return_sequences=True))
    yield "lstm_loop", sequence_model(keras, new.LSTM(4, return_sequences=True), new.SimpleRNN(3))


class Average(tf.Module):
    """Keeps the last few inputs and a count from one call to the next, as streaming models do."""

    def __init__(self):
        self.window, self.count = tf.Variable(tf.ones((3, 4))), tf.Variable(10)

    def add(self, x):
        self.window.assign(tf.concat([self.window[1:], x], 0))
        if tf.reduce_sum(x) > 0:
            self.count.assign_add(1)
        return tf.reduce_mean(self.window, 0), self.count + 0


def branch(x):
    kernel = np.random.default_rng(0).standard_normal((3, 3, 2, 2), np.float32)
    x = tf.nn.conv2d(x, kernel, 1, "SAME")
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.nn.conv2d(x, kernel, 1, "SAME"), lambda: -x)


def nested(x):
    """Grows a tensor until its values say to stop, with a branch inside the loop."""

    def step(rows):
        last = rows[-1:]
        new = tf.cond(last[0, 0] > 0, lambda: last * 2, lambda: 1 - last)
        return [tf.concat([rows, new], 0)]

    shapes = [tf.TensorShape([None, 3])]
    return tf.while_loop(lambda rows: rows[-1, 0] < 50, step, [x], shape_invariants=shapes)[0]


def suppress(boxes, scores):
    corners = tf.concat([boxes[:, :2], boxes[:, :2] + 2 + abs(boxes[:, 2:])], 1)
    kept = tf.image.non_max_suppression(corners, scores, 12, 0.3, -0.5)
    padded, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=corners, scores=scores, max_output_size=25, iou_threshold=0.3, score_threshold=0.0,
        pad_to_max_output_size=True,
    )  # fmt: skip
    return tf.gather(corners, kept), padded, count, tf.where(boxes > 1)


def models():
    yield from recurrent()
    average = Average()
    yield "variables", converted(average.add, (1, 4), owner=average)
    yield "branch", converted(branch, (1, 5, 5, 2))
    yield "nested", converted(nested, (1, 3))
    yield "suppression", converted(suppress, (30, 4), (30,))


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
    for name, converter in models():
        Path(sys.argv[1], f"{name}.tflite").write_bytes(converter.convert())
