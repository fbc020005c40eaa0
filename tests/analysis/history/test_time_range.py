import time

import pytest

from layertap.analysis.history.time_range import TimeRange
from layertap.errors import CaptureError, ConfigurationError
from tests.support import batches
from tests.support.incidents import history_of

EPOCH_NS = batches.ANCHOR.unix_ns


@pytest.mark.parametrize(
    "text",
    ["2027-01-15T08:00Z", "2027-01-15 09:00:00+01:00", " 2027-01-15 08:00:00 UTC", "1800000000"],
)
def test_a_moment_is_read_as_people_write_it(text):
    span = TimeRange.parse(text, None)
    assert span.since_ns == EPOCH_NS
    assert TimeRange.parse(**span.as_query()) == span


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5h ago", "now-90min", "5400s"])
def test_an_age_counts_back_from_now(text):
    assert time.time() - TimeRange.parse(text, "now").since_ns / 1e9 == pytest.approx(5400, abs=60)


@pytest.mark.parametrize("ends", [("soon", None), ("", None), (None, "25:00"), ("1m", "2m")])
def test_nonsense_is_refused(ends):
    with pytest.raises(ConfigurationError):
        TimeRange.parse(*ends)


def test_a_range_selects_the_same_inferences_from_batches_and_from_a_snapshot():
    batch = batches.batch(batches.inferences(batches.plan(), 0, 100, start_ns=0, gap_ns=10**9))
    span = TimeRange(EPOCH_NS + 20 * 10**9, EPOCH_NS + 30 * 10**9)
    snapshots = history_of([span.of_batch(batch)]).snapshot(), history_of([batch]).snapshot()
    for snapshot in snapshots[0], snapshots[1].during(span):
        assert snapshot.networks[0].samples.column("position").tolist() == list(range(20, 30))
    with pytest.raises(CaptureError, match="has none"):
        span.of_batch(batches.batch(*batch.inferences, anchor=None))
