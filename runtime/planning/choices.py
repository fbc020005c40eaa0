"""Decides, before a plan is chosen, the branches that follow from a network's smallest inputs.

A sample rate or a flag such as `use_cache_branch` seldom changes between calls. So each outcome
gets plans of its own, in which the branch stands in for the If. Such an input is a *setting*, and
the network with one outcome fixed is a *form*.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ModelError
from ..graph import Layer, Tensor
from ..passes import OptimizedNetwork
from ..passes.folding import FoldBudget, fold, is_foldable
from ..passes.optimized import ControlFlowLayer
from .sequels import Sequel

MAX_CONDITIONS = 4
_MAX_BYTES = 64
"""A larger tensor is data, not a setting."""
_MAX_REMEMBERED = 64


class Choices:
    """The forms of one network, one for each outcome of its conditions. Thread-safe."""

    def __init__(self, network: OptimizedNetwork) -> None:
        self._network, graph, tensors = network, network.graph, network.tensors
        small = {x.name for x in graph.inputs if _is_setting(tensors[x.name])}
        deciding: list[Layer] = []
        conditions: dict[str, None] = {}
        for layer in graph.layers:
            if isinstance(layer, ControlFlowLayer):
                if layer.op == "If" and layer.inputs[0] in small:
                    conditions[layer.inputs[0]] = None
            elif (
                is_foldable(layer)
                and not layer.domain
                and all(x in small or tensors[x].value is not None for x in layer.reads)
                and all(_is_setting(tensors[name]) for name in layer.writes)
            ):
                deciding.append(layer)
                small.update(layer.writes)
        self._conditions = list(conditions)[:MAX_CONDITIONS]
        self._deciding = _needed_for(self._conditions, deciding)
        read = {*self._conditions, *(name for x in self._deciding for name in x.reads)}
        self.settings = {i: x.name for i, x in enumerate(graph.inputs) if x.name in read}
        """The inputs that decide a branch, by position."""
        self._by_bytes: dict[tuple[bytes, ...], Sequel | None] = {}
        self._by_outcome: dict[tuple[bool, ...], Sequel] = {}

    def form_for(self, values: Sequence[Any]) -> Sequel | None:
        """The form of the network for these inputs; None to decide its branches as it runs."""
        given = [values[position] for position in self.settings]
        if not all(isinstance(x, np.ndarray) and x.nbytes <= _MAX_BYTES for x in given):
            return None
        key = tuple([x.tobytes() for x in given])
        if (form := self._by_bytes.get(key)) is None:
            if len(self._by_bytes) >= _MAX_REMEMBERED:
                self._by_bytes = {}
            form = self._by_bytes[key] = self._decide(given)
        return form

    def _decide(self, given: Sequence[Any]) -> Sequel | None:
        typed = self._network.tensors
        names = (name for x in self._deciding for name in (*x.reads, *x.writes))
        tensors = {name: typed[name] for name in names}
        for name, value in zip(self.settings.values(), given, strict=True):
            if value.shape != typed[name].shape:
                return None
            tensors[name] = Tensor.constant(value)
        try:
            for layer in self._deciding:
                if (folded := fold(layer, tensors, FoldBudget())) is None:
                    return None
                tensors.update(folded)
        except ModelError:  # the layer will fail again, in a call that records it
            return None
        return self._form_of(tuple(bool(np.all(tensors[x].value)) for x in self._conditions))

    def likely_forms(self) -> list[Sequel | None]:
        """The forms to plan at load: with all conditions false, and with all true."""
        outcomes = ((x,) * len(self._conditions) for x in (False, True))
        return [*map(self._form_of, outcomes)] if self._conditions else [None]

    def _form_of(self, outcome: tuple[bool, ...]) -> Sequel:
        return self._by_outcome.get(outcome) or self._by_outcome.setdefault(
            outcome, self._new_form(outcome)
        )

    def _new_form(self, outcome: Sequence[bool]) -> Sequel:
        """The network in which each If that these conditions decide has a constant for one."""
        network, graph = self._network, self._network.graph
        taken = dict(zip(self._conditions, outcome, strict=True))
        constants = {f"\0{x}": Tensor.constant(np.array(x), per_plan=True) for x in (False, True)}
        layers = [
            x.clone(inputs=(f"\0{taken[x.inputs[0]]}",))
            if isinstance(x, ControlFlowLayer) and x.op == "If" and x.inputs[0] in taken
            else x
            for x in graph.layers
        ]
        form = replace(
            network,
            graph=replace(graph, layers=_needed_for((x.name for x in graph.outputs), layers)),
            tensors={**network.tensors, **constants},
        )
        return Sequel(form, frozenset(), tuple(graph.inputs), depth=0)


def _is_setting(tensor: Tensor) -> bool:
    return (
        tensor.is_static and tensor.nbytes <= _MAX_BYTES and np.dtype(tensor.dtype).kind in "biuf"
    )


def _needed_for(results: Iterable[str], layers: Sequence[Layer]) -> list[Layer]:
    needed, kept = set(results), []
    for layer in reversed(layers):
        if not needed.isdisjoint(layer.writes):
            needed.update(layer.reads)
            kept.append(layer)
    return kept[::-1]
