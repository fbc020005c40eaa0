"""The ways in which a program is made slow, each with the findings that are right for it.

A fault's `begin` is a generator. It runs between a scene's two phases, yields the slowed layer or
None, and cleans up after the second.
"""

import ctypes
import gc
import itertools
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..timing import beside
from .programs import spin

CPU_GROUPS = Path("/sys/fs/cgroup/cpu")
"""Of cgroup v1. The scenes with a quota need leave to make a group there."""


def _nothing(program):
    yield None


@dataclass(frozen=True)
class Fault:
    right: tuple[str, ...]
    """The findings, as `cause` or `cause:kind`, that must all be there. One of them is first."""
    begin: Callable[..., Iterator[str | None]] = _nothing
    load: dict = field(default_factory=dict)
    """The options of the program."""
    restart: dict | None = None
    """If given, the second phase is another process, with these options."""
    before_load: Callable[[], None] = lambda: None
    delays: bool = False
    """Whether it needs a program whose layers can be slowed."""
    stretch: float = 1
    """Lengthens the second phase, for a fault that strikes only about ten times a second."""


@contextmanager
def _busy_processes(count):
    busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


def _pick(program, least=0.01):
    """Return a layer with over the `least` share of the time, and its share."""
    shares = program.shares()
    name = program.random.choice(sorted(name for name in shares if shares[name] > least))
    return name, shares[name]


def _usual_s(program):
    """Return the processor time of a call so far."""
    return program.phases[0]["mean_s"] * program.phases[0]["cpu_share"]


def step(program):
    name, _ = _pick(program)
    program.delays[name] = lambda s: spin(0.3 * s)
    yield name


def slower(program):
    """Three times as slow, or more if a tap would otherwise not notice and take samples."""
    name, share = _pick(program)
    extra = 2 if program.scene.runtime != "torch" else max(2, 0.4 / share)
    program.delays[name] = lambda s: spin(extra * s)
    yield name


def creep(program):
    (name, _), start = _pick(program, 0.02), time.monotonic()
    program.delays[name] = lambda s: spin(s * (time.monotonic() - start) / program.scene.seconds)
    yield name


def stalls(program):
    (name, _), calls, usual_s = _pick(program), itertools.count(), _usual_s(program)
    program.delays[name] = lambda _: spin(6 * usual_s * (next(calls) % 12 == 0))
    yield name


def waits(program):
    """The layer asks a slow service, and waits for its answer."""
    (name, _), usual_s = _pick(program), program.phases[0]["mean_s"]
    ours, theirs = socket.socketpair()

    def answer():
        if theirs.recv(1):
            time.sleep(usual_s)
            theirs.send(b"!")

    with theirs, beside(answer), ours:
        program.delays[name] = lambda _: ours.send(b"?") and ours.recv(1)
        yield name


def other_exponent(program):
    program.more_inputs["exponent"] = np.array(2.5, np.float32)
    yield "power"


def all_slower(program):
    # A delay has a cost of its own, which would more than triple the very shortest layers.
    names = (name for name, share in program.shares().items() if share > 0.003)
    program.delays.update(dict.fromkeys(names, lambda s: spin(2 * s)))
    yield None


def larger(program):
    program.size = lambda: program.inputs.random.stop - 1
    yield None


def heavier_mix(program):
    sizes = program.inputs.random
    program.size = lambda: max(program.random.choices(sizes, k=6))
    yield None


def many_shapes(program):
    sizes = itertools.count(program.inputs.usual // 2)
    program.size = lambda: program.inputs.usual // 2 + next(sizes) % 80
    yield None


def _one_core():
    core = max(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


def neighbour(program):
    with _busy_processes(2 * len(os.sched_getaffinity(0)) - 1):
        yield None


def narrower(program):
    _one_core()
    yield None


def own_group(pid: int) -> Path:
    return CPU_GROUPS / f"layertap-incident-{pid}"


def _enter_group():
    (group := own_group(os.getpid())).mkdir()
    (group / "cgroup.procs").write_text(str(os.getpid()))


def quota(program):
    """Allows two fifths of the processor time that the program has had."""
    group, period_us = own_group(os.getpid()), program.random.choice([20_000, 100_000])
    quota_us = max(int(0.4 * period_us * program.phases[0]["cpu_share"]), 1000)
    (group / "cpu.cfs_period_us").write_text(str(period_us))
    (group / "cpu.cfs_quota_us").write_text(str(quota_us))
    yield None


def busy_thread(program):
    with beside(lambda: sum(range(1000))):
        yield None


def collections(program):
    with beside(lambda: (gc.collect(), time.sleep(0.06))):
        yield None


def second_caller(program):
    with beside(program.call):
        yield None


def converted(convert):
    def begin(program):
        program.prepare = lambda feed: {name: convert(x) for name, x in feed.items()}
        yield None

    return begin


def _with_nan(x):
    (x := x.copy()).flat[7] = np.nan
    return x


def forks(program):
    """A fork between calls, as for a snapshot, makes each page fault when it is next written."""
    libc = ctypes.PyDLL(None)

    def prepare(feed):
        if not (child := libc.fork()):
            libc._exit(0)
        os.waitpid(child, 0)
        return feed

    program.prepare = prepare
    yield None


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_memory():
    for option in _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD:
        ctypes.CDLL(None).mallopt(option, 32 << 20)


def trims(program):
    """The heap is given back to the kernel between calls."""
    trim = ctypes.CDLL(None).malloc_trim
    program.prepare = lambda feed: (trim(0), feed)[1]
    yield None


def both(first, second):
    def begin(program):
        with contextmanager(first)(program) as layer, contextmanager(second)(program):
            yield layer

    return begin


_LAYER, _SHAPE, _NEIGHBOUR = "layer_slower", "input_shape", "cpu_contention:neighbour"
_TWO = {"threads": 2}

FAULTS = {
    "healthy": Fault(()),
    "step": Fault((_LAYER,), step, delays=True),
    "slower": Fault((_LAYER,), slower, delays=True),
    "creep": Fault((_LAYER,), creep, delays=True),
    "stalls": Fault((_LAYER,), stalls, delays=True),
    "waits": Fault((f"{_LAYER}:waiting",), waits, delays=True),
    "exponent": Fault((_LAYER,), other_exponent, {"power": True}),
    "all_slower": Fault(("unexplained",), all_slower, delays=True),
    "larger": Fault((_SHAPE,), larger),
    "heavier_mix": Fault((_SHAPE,), heavier_mix),
    "replanning": Fault(("replanning",), many_shapes, {"backend": "static"}),
    "neighbour": Fault((_NEIGHBOUR,), neighbour, before_load=_one_core),
    "crowd": Fault((_NEIGHBOUR,), neighbour),
    "affinity": Fault(("cpu_contention:affinity",), narrower, _TWO),
    "quota": Fault(("cpu_contention:quota",), quota, before_load=_enter_group, stretch=2),
    "gil": Fault(("cpu_contention:gil",), busy_thread),
    "gc": Fault(("gc_pause",), collections, stretch=3),
    "queue": Fault(("lock_wait",), second_caller, {"threads": len(os.sched_getaffinity(0))}),
    "float64": Fault(("input_conversion",), converted(lambda x: x.astype(np.float64, order="F"))),
    "lists": Fault(("input_conversion",), converted(np.ndarray.tolist)),
    "nan": Fault(("input_values",), converted(_with_nan)),
    "forks": Fault(("memory_pressure",), forks),
    "trims": Fault(("memory_pressure",), trims, before_load=_keep_memory),
    "one_thread": Fault(("config_changed",), load=_TWO, restart={}),
    "no_winograd": Fault(("config_changed",), restart={"options": {"CpuAcc": {"winograd": False}}}),
    "unoptimised": Fault(("config_changed",), restart={"optimise": False}),
    "deeper": Fault(("model_changed",), restart={"depth": 6}),
    "retrained": Fault(("model_changed",), restart={"seed": 1}),
    "fallback": Fault(("backend_fallback",), restart={"backend": "declining"}),
    "slower+neighbour": Fault(
        (_LAYER, _NEIGHBOUR), both(slower, neighbour), before_load=_one_core, delays=True
    ),
    "larger+gc": Fault((_SHAPE, "gc_pause"), both(larger, collections), stretch=3),
}
