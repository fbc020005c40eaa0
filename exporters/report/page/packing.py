"""Packs matrices of times and costs into text, at two bytes a figure. `samples.js` reads them."""

import base64
from typing import Any

import numpy as np

from ....analysis.history.samples import Floats

_STEPS_PER_DOUBLING = 1024
"""A figure is kept as a logarithm, to within 0.04%. Code 0 stands for none."""


def pack(matrix: Floats) -> dict[str, Any]:
    """Pack [rows, columns] of figures from 0 up, with NaN for none. Equal rows are stored once."""
    steps = np.log2(1 + matrix.clip(0), dtype=np.float32) * _STEPS_PER_DOUBLING
    codes = np.nan_to_num(np.rint(steps) + 1, nan=0).clip(0, 0xFFFF).astype("<u2", order="C")
    distinct: dict[bytes, int] = {}
    places = [distinct.setdefault(row.tobytes(), len(distinct)) for row in codes]
    text = base64.b64encode(b"".join(distinct)).decode()
    return {"width": matrix.shape[1], "places": places, "codes": text}
