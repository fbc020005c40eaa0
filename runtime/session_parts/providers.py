"""Translates onnxruntime's execution providers to backends and their options."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ConfigurationError

log = logging.getLogger(__name__)

Providers = Sequence[str | tuple[str, Any]]
"""Names, each alone or with its options."""

CPU = "CPUExecutionProvider"
ON_THE_CPU = tuple(
    f"{name}ExecutionProvider" for name in ("CPU", "Dnnl", "OpenVINO", "Xnnpack", "ACL", "ArmNN")
)
ON_A_GPU = tuple(
    f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "ROCM", "MIGraphX", "Dml")
)
_REMOTE = "AzureExecutionProvider"
"""Programs ask for it only because onnxruntime lists it as available."""


def with_options(providers: Providers | None, options: Any) -> dict[str, dict[str, str]]:
    """The providers that a backend stands for, in order, with their options. The CPU is last."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if not (options and listed):
        options = [None] * len(listed)
    if isinstance(options, Mapping) or len(options) != len(listed):
        raise ConfigurationError("provider_options must be a list, with a dict for each provider")
    chosen: dict[str, dict[str, str]] = {}
    for provider, given in zip(listed, options, strict=True):
        name, own = (provider, given) if isinstance(provider, str) else provider
        name = f"{name.removesuffix('ExecutionProvider')}ExecutionProvider"
        if name in ON_THE_CPU or name in ON_A_GPU:
            chosen.setdefault(name, {str(key): str(value) for key, value in (own or {}).items()})
        elif name != _REMOTE:
            log.warning("no backend stands for the provider %r, so it is passed over", name)
    chosen.setdefault(CPU, {})
    return chosen


def backends_for(providers: Mapping[str, object]) -> list[str]:
    """The order of preference that these providers stand for."""
    each = (("GpuAcc",) if name in ON_A_GPU else ("CpuAcc", "CpuRef") for name in providers)
    return list(dict.fromkeys(backend for backends in each for backend in backends))


def with_device(
    providers: Mapping[str, Mapping[str, str]], backend_options: Mapping[str, Mapping[str, Any]]
) -> Mapping[str, Mapping[str, Any]]:
    """`backend_options` with the GPU that the first GPU provider's `device_id` picks.

    A device that the options name themselves is kept.
    """
    gpus = (options for name, options in providers.items() if name in ON_A_GPU)
    device_id = next(gpus, {}).get("device_id", "0")
    if not device_id.isdecimal():
        raise ConfigurationError(f"device_id must be a whole number from 0, not {device_id!r:.40}")
    if not int(device_id):
        return backend_options
    key = next((name for name in backend_options if name.casefold() == "gpuacc"), "GpuAcc")
    return {**backend_options, key: {"device": f"gpu:{device_id}", **backend_options.get(key, {})}}


def in_use(
    providers: Mapping[str, dict[str, str]], backends: Sequence[str]
) -> dict[str, dict[str, str]]:
    """The providers that the available `backends` serve. As in onnxruntime, the CPU always is."""
    if "GpuAcc" not in backends:
        return {name: options for name, options in providers.items() if name not in ON_A_GPU}
    return dict(providers if providers.keys() & ON_A_GPU else {ON_A_GPU[0]: {}, **providers})
