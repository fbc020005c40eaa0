"""What a release offers, every later release offers too."""

import json

from layertap.pipe.capture import format as capture
from layertap.runtime.backends.gpu_acc.tuning import file_format
from tests.support.outside import ROOT
from tests.support.surface import surface

PROMISED = set((ROOT / "tests/public_surface.txt").read_text().splitlines())


def test_nothing_public_has_gone_or_changed():
    assert sorted(PROMISED.difference(surface())) == []


def test_nothing_has_become_public_by_accident():
    """To promise more: python -m tests.support.surface > tests/public_surface.txt"""
    assert sorted(set(surface()) - PROMISED) == []


def test_each_version_of_a_stored_format_has_its_sample():
    captures = (path.read_bytes() for path in ROOT.glob("tests/pipe/recordings/version-*.ltap"))
    versions = {capture.OPENING.unpack_from(content)[1] for content in captures}
    assert versions == set(range(1, capture.VERSION + 1))
    for kind in ("tuning", "heuristics"):
        files = ROOT.glob(f"tests/runtime/backends/gpu_acc/tuning/{kind}-v*.json")
        versions = {json.loads(path.read_text())["version"] for path in files}
        assert versions == set(range(1, file_format.VERSION + 1))
