"""Samples as JSON, so that `diff` can take a side from a running collector."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ...pipe.model import Fallback, Process
from .samples import RECORD, Row, Samples, Setup, Source


def to_json(samples: Samples) -> dict[str, Any]:
    return {
        "records": samples.records.tolist(),
        "setups": {i: asdict(setup) for i, setup in samples.setups.items()},
        "sources": {i: asdict(source) for i, source in samples.sources.items()},
        "matrices": {i: matrix.astype(np.int64).tolist() for i, matrix in samples.matrices.items()},
    }


def from_json(document: dict[str, Any]) -> Samples:
    return Samples(
        np.array([tuple(record) for record in document["records"]], RECORD),
        {int(i): _setup(**setup) for i, setup in document["setups"].items()},
        {
            int(i): Source(Process(**source["process"]), source["wall_clock"])
            for i, source in document["sources"].items()
        },
        {int(i): np.array(matrix, np.float32) for i, matrix in document["matrices"].items()},
    )


def _setup(weights_hash: str | None, input_shapes: list[Any], rows: list[Any]) -> Setup:
    shapes = tuple((name, tuple(shape)) for name, shape in input_shapes)
    return Setup(weights_hash, shapes, tuple(_row(**row) for row in rows))


def _row(sources: list[str], fallbacks: list[dict[str, str]], **plain: Any) -> Row:
    return Row(sources=tuple(sources), fallbacks=tuple(Fallback(**f) for f in fallbacks), **plain)
