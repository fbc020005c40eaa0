"""Backends that let a test see, or hold up, what the runtime does."""

import threading

from layertap.runtime import Graph
from layertap.runtime.backends import Backend, BackendContext, LayerwiseFactory

HOOKS = [name for name in vars(BackendContext) if not name.startswith("_")]


class Spy(Backend):
    """Runs Neg. It logs its hooks, refuses those in `refusing`, and calls `during` as it runs."""

    name = "Spy"

    def __init__(self, settings=None):
        super().__init__(settings)
        self.calls, self.refusing, self.during = [], set(), lambda: None

    def note(self, call, network_id):
        self.calls.append((call, network_id))
        if call in self.refusing:
            raise RuntimeError("not now")

    def decline(self, layer, tensors):
        return None if layer.op == "Neg" else "only Neg"

    def create_context(self):
        context = BackendContext()
        for hook in HOOKS:
            setattr(context, hook, lambda network_id, hook=hook: self.note(hook, network_id))
        return context

    def create_workload_factory(self, network_id):
        spy = self

        class Factory(LayerwiseFactory):
            def create_workload(self, layer, tensors):
                spy.note("create_workload", network_id)
                return lambda x: (spy.during(), -x)[1]

            def close(self):
                spy.note("close", network_id)

        return Factory()


def negation(size=4):
    graph = Graph("negation")
    graph.add_output(graph.add_layer("Neg", graph.add_input("x", [size]), name="neg"), "y")
    return graph


class Gate:
    """As a Spy's `during`, holds each inference until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self):
        self.reached.set()
        assert self.opened.wait(60)
