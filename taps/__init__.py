"""Profiles programs that run on onnxruntime, PyTorch, OpenVINO or LiteRT, without changing them.

- `injection/`: how the taps get into a process, and the proof that a tap works on a build.
- `recording/`: what all taps share: the queue of calls, the sampling budget, and the plans.
- `onnx_runtime/`, `pytorch/`, `open_vino/`, `litert/`: a tap each.
- `profiles/`: readers of the profile files that runtimes write themselves.

Every process under `layertap record` imports this package, so importing it loads nothing heavy.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..pipe import ProfilingOptions, ProfilingService

__all__ = ["install"]


def install(
    options: "ProfilingOptions | None" = None, *, budget: float | None = None
) -> "ProfilingService":
    """Tap this process's runtimes, whether they are imported already or later.

    `budget` is the share of a model's time that timing its layers may cost. It defaults to
    `LAYERTAP_BUDGET`, or 0.01. Returns the running service, which closes itself at exit. Another
    call closes it, and starts one with the new options.
    """
    from .injection import environment, import_hook
    from .recording.tap_service import tap_service

    selected = environment.selected_taps()
    service = tap_service.start(options, budget)
    import_hook.watch(selected)
    return service
