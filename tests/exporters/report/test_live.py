"""A collector's views leave nothing for the garbage collector, which cannot see arrays' sizes."""

import gc
import weakref

import pytest

from layertap.analysis.history.sink import History
from layertap.exporters.report import live
from tests.support.batches import every_feature


@pytest.mark.parametrize("route", ["/", "/page.json", "/report.json", "/explain.json"])
def test_an_outdated_view_frees_its_samples_at_once(route, monkeypatch, request):
    monkeypatch.setattr(live, "REUSE_FACTOR", 0)
    history, copies = History(), []
    snapshot = history.snapshot

    def watched():
        taken = snapshot()
        copies.append([weakref.ref(x.samples.column("position").base) for x in taken.networks])
        return taken

    history.snapshot, views = watched, live.LiveViews(history)
    for batch in every_feature():
        views.write(batch)
    request.addfinalizer(gc.enable)
    gc.disable()
    for _ in range(2):
        views.routes()[route]({})
    assert {copy() is None for copy in copies[0]} == {True}
    views.forget_stale_views()
    assert {copy() is None for copy in copies[1]} == {True}
