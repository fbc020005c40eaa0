"""What a release offers, every later release offers too."""

from tests.support.outside import ROOT
from tests.support.surface import surface

PROMISED = set((ROOT / "tests/public_surface.txt").read_text().splitlines())


def test_nothing_public_has_gone_or_changed():
    assert sorted(PROMISED.difference(surface())) == []


def test_nothing_has_become_public_by_accident():
    """To promise more: python -m tests.support.surface > tests/public_surface.txt"""
    assert sorted(set(surface()) - PROMISED) == []
