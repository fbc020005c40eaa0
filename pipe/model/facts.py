"""Facts: the named columns that describe an inference, and the table of those that we measure.

Ring, wire, capture and exporters carry any `Fact` without knowing it, so a new one needs only a
declaration and a place that measures it.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from ...errors import ConfigurationError

COMBINATIONS = ("sum", "mean", "max")
MAX_FACTS = 256
"""The facts of one inference, its sizes included."""
MAX_NOTED_FACTS = 224
"""Those that its source may give. The rest of the room is for the service's own."""
SIZE_PREFIX = "size."
MAX_SYMBOL_LENGTH = 200

_NAME = re.compile(
    rf"[a-z][a-z0-9_]{{0,63}}|{re.escape(SIZE_PREFIX)}.{{1,{MAX_SYMBOL_LENGTH}}}", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class Fact:
    """A whole number, never negative, that a source may measure for an inference.

    The name alone identifies it. `combine` says how the values of many inferences make one
    figure: "sum", "mean" or "max".
    """

    name: str
    unit: str = field(default="", compare=False)
    """As OpenTelemetry writes units: "ns", "By", "{fault}"."""
    combine: str = field(default="sum", compare=False)
    description: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ConfigurationError(
                f"a fact's name is up to 64 of a-z, 0-9 and _, from a letter on: {self.name!r:.80}"
            )
        if self.combine not in COMBINATIONS:
            raise ConfigurationError(f"fact {self.name!r} must combine by sum, mean or max")
        if len(self.unit) > 32 or len(self.description) > 1024:
            raise ConfigurationError(f"the unit or description of fact {self.name!r} is too long")


@lru_cache(maxsize=1024)
def size_fact(symbol: str) -> Fact:
    """The fact that carries the value of one of a plan's symbols."""
    return Fact(SIZE_PREFIX + symbol, "", "mean", "The value of a free size.")


# fmt: off
WAIT = Fact("wait_ns", "ns", "sum",
    "Time that the caller waited for its turn, before the inference.")
CPU = Fact("cpu_ns", "ns", "sum",
    "Processor time of the calling thread.")
SAMPLED = Fact("sampled", "{inference}", "sum",
    "1 if sampling chose the inference to have its layers timed, which may have slowed it.")

INPUTS = Fact("inputs_ns", "ns", "sum",
    "Time spent checking, converting and copying the inputs.")
PLANNING = Fact("planning_ns", "ns", "sum",
    "Time spent making a plan and its working memory, compiling included.")
COMPILING = Fact("compiling_ns", "ns", "sum",
    "The part of planning that was spent compiling kernels, or loading them from a cache.")
PACKING = Fact("packing_ns", "ns", "sum",
    "The part of planning that was spent packing weights and tables.")
TUNING = Fact("tuning_ns", "ns", "sum",
    "The part of planning that was spent tuning kernels.")
RESUME = Fact("resume_ns", "ns", "sum",
    "Time spent getting the GIL back after native code.")

PREFILL_TOKENS = Fact("prefill_tokens", "{token}", "sum",
    "Tokens that a generator read as a prompt; 0 in its other calls.")
DECODE_TOKENS = Fact("decode_tokens", "{token}", "sum",
    "Tokens that a generator read one a sequence, going on from a cache; 0 in its other calls.")
ABNORMAL_VALUES = Fact("abnormal_values", "{value}", "sum",
    "Values in the inputs that are NaN, infinite or subnormal.")

RUN_QUEUE = Fact("run_queue_ns", "ns", "sum",
    "Time that the calling thread was ready to run but had no processor.")
VOLUNTARY_SWITCHES = Fact("voluntary_switches", "{switch}", "sum",
    "Times that the calling thread gave up its processor to wait.")
INVOLUNTARY_SWITCHES = Fact("involuntary_switches", "{switch}", "sum",
    "Times that the kernel took the processor from the calling thread.")
MINOR_FAULTS = Fact("minor_faults", "{fault}", "sum",
    "Page faults of the calling thread that needed no disk.")
MAJOR_FAULTS = Fact("major_faults", "{fault}", "sum",
    "Page faults of the calling thread that read from disk.")
ALLOWED_CPUS = Fact("allowed_cpus", "{cpu}", "mean",
    "Processors in the calling thread's affinity mask.")
GC = Fact("gc_ns", "ns", "sum",
    "Time that Python's garbage collector ran, on any thread.")
THROTTLED = Fact("throttled_ns", "ns", "sum",
    "Time that the process's control group was stopped for exceeding its CPU quota.")
STEAL = Fact("steal_ns", "ns", "sum",
    "Time that the hypervisor withheld a busy processor.")

GPU_MEMORY = Fact("gpu_memory_bytes", "By", "max",
    "Memory of the GPU that holds this runtime's weights and working memory.")
GPU_FREE_MEMORY = Fact("gpu_free_memory_bytes", "By", "mean",
    "Memory of the GPU that no process uses.")
GPU_CLOCK = Fact("gpu_clock_hz", "Hz", "mean",
    "Clock of the GPU's multiprocessors.")
GPU_POWER_THROTTLED = Fact("gpu_power_throttled", "{inference}", "sum",
    "1 if the GPU had lowered its clock to stay within its power limit.")
GPU_THERMAL_THROTTLED = Fact("gpu_thermal_throttled", "{inference}", "sum",
    "1 if the GPU had lowered its clock because it was too hot.")
# fmt: on

OVERHEAD = {"inputs": INPUTS, "planning": PLANNING, "resume": RESUME}
"""The measured parts of the time outside layers. What is left of that time is called "other"."""
