"""The public surface as lines of text. `python -m tests.support.surface` prints them."""

import dataclasses
import enum
import importlib
import inspect

import typer

MODULES = (
    "errors",
    "exporters",
    "pipe",
    "pipe.model",
    "runtime",
    "runtime.backends",
    "runtime.ort",
    "taps",
)


def _parameters(name, function):
    """A line for each, so that adding an optional one at the end changes no line."""
    parameters = [
        x
        for x in inspect.signature(function).parameters.values()
        if x.name != "self" and x.name[0] != "_"
    ]
    required = [x.name for x in parameters if x.default is x.empty and "VAR" not in x.kind.name]
    yield f"{name}({', '.join(required)})"
    for position, x in enumerate(parameters):
        if x.default is not x.empty:
            where = "keyword" if x.kind is x.KEYWORD_ONLY else position
            plain = isinstance(x.default, bool | int | float | str | tuple | enum.Enum | None)
            yield f"{name} {where}: {x.name}={x.default if plain else '...'}"


def _members(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
        return
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name}" for member in kind)
        return
    if inspect.isfunction(kind.__init__) and kind.__name__ not in MADE_FOR_THE_USER:
        yield from _parameters(name, kind.__init__)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{x.name}" for x in dataclasses.fields(kind) if x.name[0] != "_")
    for attribute, value in inspect.getmembers(kind):
        if attribute[0] != "_" and inspect.isfunction(value):
            yield from _parameters(f"{name}.{attribute}", value)
        elif attribute[0] != "_":
            yield f"{name}.{attribute}"


MADE_FOR_THE_USER = {
    "Capture",
    "CounterHandle",
    "OptimizedNetwork",
    "Profiler",
    "Recorder",
    "WorkingMemHandle",
}


OFFERED_BY_THE_SERVICE = ("Accounting", "CounterHandle", "Recorder")
"""What `ProfilingService`'s methods return, and the manual describes."""


def _python():
    service = importlib.import_module("layertap.pipe.service")
    for attribute in OFFERED_BY_THE_SERVICE:
        yield from _members(f"{service.__name__}.{attribute}", getattr(service, attribute))
    for module in (importlib.import_module(f"layertap.{name}") for name in MODULES):
        for attribute in module.__all__:
            name, value = f"{module.__name__}.{attribute}", getattr(module, attribute)
            yield name
            if inspect.isclass(value):
                yield from _members(name, value)
            elif inspect.isfunction(value):
                yield from _parameters(name, value)


def _command_line():
    from layertap.cli.main import build_app

    for name, command in typer.main.get_command(build_app()).commands.items():
        yield f"layertap {name}"
        for parameter in command.params:
            flags = [flag for flag in parameter.opts if flag.startswith("-")]
            yield from (f"layertap {name} {flag}" for flag in flags)


def _telemetry():
    from layertap.exporters.metrics.catalogue import FAMILIES
    from layertap.exporters.report.live import LiveViews

    for family in FAMILIES:
        yield f"metric {family.name} ({family.kind.value}, {family.unit})"
        yield from (f"metric {family.name} label {label}" for label in family.labels)
    yield from (f"route {path}" for path in LiveViews().routes())


def surface():
    return sorted({*_python(), *_command_line(), *_telemetry()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
