"""Finds a program's models: the modules that are called from outside any other module's call."""

import inspect
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any

import torch
from torch import nn

from ..injection.environment import tell_launcher, tell_of_error
from ..injection.interruptions import pass_on_interruption
from ..recording.calls import Signature, TappedModel
from ..recording.tap_service import tap_service
from .arguments import Keywords, call_key, describe
from .cuda import CudaDevice
from .modules import name_by_caller, original_of
from .sample import ModuleTree

MAX_MODELS = 512
"""So many that are alive at once are recorded."""
_HOST_DEVICES = "cpu", "meta"

_cuda_device = cache(CudaDevice)


class TappedModule(TappedModel):
    """A model, with what its calls and samples need."""

    def __init__(self, module: nn.Module, why_no_layers: str | None) -> None:
        settings = {
            "runtime": f"torch {torch.__version__}",
            "threads": torch.get_num_threads(),
            "training": getattr(module, "training", False),
        }
        super().__init__(name_by_caller(module), settings, why_no_layers=why_no_layers)
        self.tree = ModuleTree(self.name)
        self.parameters = _positional_parameters(original_of(module))
        self._place: object = None
        self._weight_devices: set[torch.device] = set()

    def signature(
        self, module: nn.Module, arguments: tuple[Any, ...], keywords: Keywords
    ) -> Signature:
        """The signature of a call."""
        try:
            if known := self.signatures.get(key := call_key(arguments, keywords)):
                return known
            inputs, tensors, facts = describe(self.parameters, arguments, keywords)
            self.follow_weights(module)
            device = self._device_of(tensors)
            kind = device, *(tensor.dtype for tensor in tensors), *map(bool, facts.values())
            signature = self.add_signature(key, inputs, kind, facts)
        except Exception as error:  # as for a nested tensor, which has no shape
            pass_on_interruption(error)
            signature, device = self.unknown, self._device_of(())
        signature.device = device
        return signature

    def follow_weights(self, module: nn.Module) -> bool:
        """Find out where the weights are. Returns whether they have moved."""
        first = next(module.parameters(), None)
        place = None if first is None else first.device
        if place == self._place:
            return False
        self._place, self._weight_devices = place, {x.device for x in module.parameters()}
        self.forget_signatures()
        return True

    def _device_of(self, tensors: Iterable[torch.Tensor]) -> CudaDevice | None:
        """The CUDA device whose events time a call. Layers are given up if no clock fits it."""
        used = self._weight_devices | {tensor.device for tensor in tensors}
        devices = sorted((x for x in used if x.type not in _HOST_DEVICES), key=str)
        if len(devices) == 1 and devices[0].type == "cuda" and torch.version.cuda:
            return _cuda_device(devices[0].index)
        if devices and not self.why_no_layers:
            where = " and ".join(map(str, devices))
            self.why_no_layers = f"on {where}, the tap sees only the time to enqueue the work"
            tell_launcher(f"{self.name}: {self.why_no_layers}")
        return None


class Models:
    """The models of this process, by the `id` of their modules."""

    def __init__(self, why_no_layers: str | None) -> None:
        self.by_id: dict[int, TappedModule] = {}
        self._by_class: dict[type, TappedModule] = {}
        self._identities: set[Hashable] = set()
        self._why_no_layers = why_no_layers
        self._lock = threading.Lock()

    def find(self, module: nn.Module) -> TappedModule | None:
        """A module's model, which is recorded if it is new; None if this call is no model's."""
        if known := self.by_id.get(id(module)):
            return known
        # A copy for one of DataParallel's threads, or a part that `backward` runs again.
        if vars(module).get("_is_replica") or torch._C._current_graph_task_id() >= 0:
            return None
        # Waiting is limited, as a fork may have copied the lock while another thread held it.
        if not self._lock.acquire(timeout=1):
            self._lock = threading.Lock()
            return None
        try:
            return self.by_id.get(id(module)) or self._add(module)
        except Exception as error:
            tell_of_error("a PyTorch module was not recorded", error)
            return None
        finally:
            self._lock.release()

    def _add(self, module: nn.Module) -> TappedModule | None:
        kind = type(module)
        # Such a module is often made for one call, as in `nn.Softmax(1)(x)`, so its class counts.
        is_function = kind.__module__.startswith("torch.nn.") and not (
            module._modules or module._parameters
        )
        if is_function and kind in self._by_class:
            return self._by_class[kind]
        if len(self.by_id) >= MAX_MODELS:
            tell_launcher(f"only {MAX_MODELS} PyTorch models were recorded at a time")
            return None
        model = TappedModule(module, self._why_no_layers)
        if is_function:
            model.name = model.tree.root_name = kind.__name__
            self._by_class[kind] = model
            tap_service.add(model, kind, kind.__module__)
            return model
        # A model takes over the name of one like it that is gone.
        like = model.name, sum(1 for _ in module.modules())
        identity = next(x for n in itertools.count() if (x := (like, n)) not in self._identities)
        weakref.finalize(module, self._forget, id(module), identity).atexit = False
        self._identities.add(identity)
        tap_service.add(model, module, identity)
        self.by_id[id(module)] = model
        return model

    def _forget(self, key: int, identity: Hashable) -> None:
        self.by_id.pop(key, None)
        self._identities.discard(identity)


def _positional_parameters(module: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (AttributeError, TypeError, ValueError):  # TorchScript's have no signature
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
