"""Runs a plan and then its sequels, and records them as one inference."""

from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import InputError
from ...pipe.model import RowTimes, facts, now_ns
from ...pipe.service.recording.call_recorder import CallRecorder
from ...pipe.service.recording.records import Resolver, resolved
from .cancellation import Cancellation
from .output_buffers import Walk
from .plan_memory import PlanMemories, PlanMemory
from .shared_state import SharedState

_MAX_RECORDERS = 16


class _RouteRecorder:
    """The recorder of the calls that take one series of plans."""

    def __init__(self, network: SharedState, legs: Sequence[PlanMemory]) -> None:
        self.route = network.plans.route([leg.cached for leg in legs])
        places = {
            name: (number, index)
            for number, leg in enumerate(legs)
            for index, name in enumerate(leg.cached.described.symbols)
        }
        self.places = [places[name] for name in self.route.described.symbols]
        """For each symbol, a leg that has it, and where."""
        self.sizes = memoryview(array("q", [0] * len(self.places)))
        self.recorder = network.service._call_recorder(
            self.route.described,
            [count for leg in legs for count in leg.cached.plan.row_groups],
            legs[0].cached.plan.sample_every > 1,
            self.sizes,
        )


RouteRecorders = dict[tuple[int, ...], _RouteRecorder]
"""One handle's, by the GUIDs of the legs' descriptions."""


class Route:
    """One inference's way through a plan and its sequels, each of which is a leg."""

    def __init__(
        self,
        network: SharedState,
        memories: PlanMemories,
        first: PlanMemory,
        into: Mapping[int, Any] | None,
        cancellation: Cancellation | None,
    ) -> None:
        self._network, self._memories, self._legs = network, memories, [first]
        self._into, self._cancellation = into, cancellation
        self.resume_ns = 0

    def walk(self, values: list[Any], timed: bool) -> list[Any]:
        """Run the legs, each chosen by the sizes that those before it have left."""
        signature, leg = self._network.signature, self._legs[0]
        began_ns = leg.cached.last_used
        found = {info.name: x for info, x in zip(signature.inputs, values, strict=True)}
        while True:
            plan = leg.cached.plan
            results = self._walk_of(leg)(values, timed)
            found |= plan.left_for_sequel(results, leg.sizes.registers)
            self.resume_ns += leg.executor.resume_ns
            if (sequel := plan.sequel) is None:
                break
            values = [self._on_host(found[info.name]) for info in sequel.declared]
            shapes, memories = sequel.shapes_of(values), self._memories
            leg = memories.ready_for(shapes, sequel) or memories.add(shapes, sequel, began_ns)
            leg.cached.last_used = leg.recorder.stamps[0] = now_ns()
            self._legs.append(leg)
        return self._delivered([found[name] for name in signature.output_names])

    def device_times(self) -> Resolver | None:
        """After a timed walk, what will give the rows' times; None if the stamps are all."""
        on_devices = any(x.stage.device for leg in self._legs for x in leg.cached.plan.stages)
        return self.row_times() if on_devices else None

    def row_times(self) -> Resolver:
        """After a timed walk, what will give the starts and ends of the legs' own rows."""
        return partial(_joined_times, [leg.executor.row_times() for leg in self._legs])

    @property
    def has_control_flow(self) -> bool:
        return any(leg.executor.has_control_flow for leg in self._legs)

    def recorder(self, recorders: RouteRecorders) -> CallRecorder:
        """The recorder of the legs that have run. It takes the call over from the first one's."""
        legs = self._legs
        key = tuple([leg.cached.described.guid for leg in legs])
        if (found := recorders.pop(key, None)) is None:
            started_ns = now_ns()
            found = _RouteRecorder(self._network, legs)
            self._memories.planning[facts.PLANNING] += now_ns() - started_ns
        recorders[key] = found
        if len(recorders) > _MAX_RECORDERS:
            del recorders[next(iter(recorders))]
        found.sizes[:] = array("q", [legs[leg].sizes.described[at] for leg, at in found.places])
        np.concatenate([leg.recorder.stamps for leg in legs], out=found.recorder.stamps)
        found.recorder.take_over(legs[0].recorder)
        return found.recorder

    def _walk_of(self, leg: PlanMemory) -> Walk:
        executor, cancellation = leg.executor, self._cancellation
        walk: Walk = executor.walk
        if self._into is not None:
            walk = partial(executor.walk_with_buffers, {}, self._network.signature.owner, None)
        return walk if cancellation is None else cancellation.guard(executor, walk)

    def _on_host(self, value: Any) -> Any:
        device = self._network.signature.owner(value)
        return device.to_host(value) if device else value

    def _delivered(self, results: list[Any]) -> list[Any]:
        """The results, copied into the caller's arrays where there are any."""
        signature = self._network.signature
        for position, given in (self._into or {}).items():
            signature.check_destination(position, given, results[position].shape)
            if not isinstance(given, np.ndarray):
                name = signature.output_names[position]
                raise InputError(f"output {name!r} is not made on the device of its array")
            np.copyto(given, results[position])
            results[position] = given
        return results


def _joined_times(parts: Sequence[Resolver]) -> RowTimes:
    times = [resolved(part) for part in parts]
    calls = [np.ones_like(x.own_ns, np.int64) if x.calls is None else x.calls for x in times]
    return RowTimes(
        np.concatenate([x.start_ns for x in times]),
        np.concatenate([x.own_ns for x in times]),
        np.concatenate(calls) if any(x.calls is not None for x in times) else None,
    )
