"""Seeded layer times from a noisy machine, and the histories that they make."""

import numpy as np

from layertap.analysis.explain import explain
from layertap.analysis.history.sink import History
from layertap.pipe.capture.writer import CaptureFile
from tests.support import batches

NAMES = [f"layer{i}" for i in range(16)]
USUAL_NS = np.geomspace(3_000, 120_000, 16)[np.random.default_rng(0).permutation(16)]
HOSTILE = [
    "<script>window.hit=1</script>",
    "<!--<img src=x onerror=window.hit=1>",
    "=1+1",
    "[bold]",
    "\x1b]0;title\x07\x1b[2J",
    "${data} $script",
]
"""Names that would act on a page, a spreadsheet or a terminal if they could."""
HEAVIEST, MIDDLING = (int(np.argsort(USUAL_NS)[rank]) for rank in (-1, 8))


def noisy(seed, count=2000, usual_ns=USUAL_NS):
    """Jitter, rare stalls, and long spells in which a neighbour slows each layer differently."""
    random = np.random.default_rng(seed)
    shape = count, len(usual_ns)
    spells = np.cumsum(random.random(count) < 6 / count)
    load = random.choice([0, 0, 0.1, 0.25], spells.max() + 1)[spells]
    sensitivity = random.uniform(0.3, 1.8, shape[1])
    times_ns = usual_ns * np.exp(load[:, None] * sensitivity + random.normal(0, 0.04, shape))
    return times_ns + (random.random(shape) < usual_ns / 2e8) * random.exponential(1e6, shape)


def preempted(times_ns, seed, slice_ns=3e6):
    """The stalls of a core that is shared with one busy process, for each layer."""
    phase = np.random.default_rng(seed).uniform(0, slice_ns)
    slices = (phase + np.cumsum(times_ns)) // slice_ns
    return np.diff(slices, prepend=slices[0]).reshape(times_ns.shape) * slice_ns


def in_turn(*parts, new_processes=False):
    """Batches for `parts`, each (plan, layer times) or (plan, layer times, columns), in order."""
    start_ns, sequences = 10**9, {}
    for number, (plan, times_ns, *columns) in enumerate(parts):
        process = batches.process(100 + number * new_processes)
        key = process.pid, plan.network.guid
        first = sequences.get(key, 0)
        runs = batches.inferences(plan, times_ns, first=first, start_ns=start_ns, **dict(*columns))
        start_ns, sequences[key] = int(runs.end_ns[-1]) + 1000, first + len(runs)
        yield batches.batch(runs, process=process)


def history_of(stream, query=None):
    history = History(query)
    for batch in stream:
        history.write(batch)
    return history


def recorded(path, stream):
    """Write batches as a capture, and give its path."""
    capture = CaptureFile(path)
    for batch in stream:
        capture.write(batch)
    capture.close()
    return path


def findings_in(*parts, **options):
    (network,) = history_of(in_turn(*parts, **options)).snapshot().networks
    return sorted(explain(network), key=lambda finding: -finding.delta_ns)


def blamed(findings):
    return [finding.layer for finding in findings if finding.layer]
