"""Adds up layers by operator, module or backend, with a model's repeated blocks folded together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Layer = Mapping[str, Any]
"""A layer as the JSON of `run`, `report` and `top` has it."""

NO_OP, NO_MODULE = "(unknown op)", "(no module)"
MAX_DEPTH = 32
"""A longer module path keeps the rest of its parts in the last one."""

_VIEW_OPS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Transpose", "Slice"}
_VIEW_OPS |= {"Split", "Expand"}
_FREE_SHARE = 0.0005
"""One of `_VIEW_OPS` that takes less of the time than this has moved no data to speak of."""

_Path = tuple[str, ...]


def folded_paths(layers: Iterable[Layer]) -> dict[str, _Path]:
    """Map each module to the parts of its path, with `*` for the number of a repeated block.

    Numbered siblings are repeats if they have a child's name, or an operator of their own, in
    common. So `layers.0.mlp` and `layers.1.mlp` fold, but a sequence of a Conv and a Relu does not.
    """
    ops: dict[str, set[str | None]] = defaultdict(set)
    for layer in layers:
        if module := layer.get("module"):
            ops[module].add(layer["op"])
    paths = {module: module.split(".", MAX_DEPTH - 1) for module in ops}
    for depth in range(max(map(len, paths.values()), default=0)):
        numbered = {m: p for m, p in paths.items() if len(p) > depth and p[depth].isdecimal()}
        owners: dict[tuple[_Path, str], set[str]] = defaultdict(set)
        for module, path in numbered.items():
            for content in path[depth + 1 : depth + 2] or [f"op {op}" for op in ops[module]]:
                owners[tuple(path[:depth]), content].add(path[depth])
        repeats = {(above, n) for (above, _), ns in owners.items() if len(ns) > 1 for n in ns}
        for path in numbered.values():
            if (tuple(path[:depth]), path[depth]) in repeats:
                path[depth] = "*"
    return {module: tuple(path) for module, path in paths.items()}


def group_names(layers: Sequence[Layer], by: str) -> list[str]:
    """Return the name of each layer's group. `by` is `op`, `module` or `backend`."""
    if by == "module":
        paths = folded_paths(layers)
        return [".".join(paths.get(layer.get("module") or "", [NO_MODULE])) for layer in layers]
    return [layer[by] or NO_OP for layer in layers]


def groups(layers: Sequence[Layer], by: str) -> list[dict[str, Any]]:
    """Return the groups as JSON, the costliest first. Every layer is in the `total_ns` of one.

    The modules around a layer's own are listed too: each has a `subtotal_ns` with those inside it.
    """
    totals_ns: Counter[str] = Counter()
    subtotals_ns: Counter[str] = Counter()
    names = group_names(layers, by)
    for name, layer in zip(names, layers, strict=True):
        totals_ns[name] += layer["total_ns"] or 0
    for name, total_ns in totals_ns.items():
        subtotals_ns.update(dict.fromkeys(enclosing(name) if by == "module" else [name], total_ns))
    sizes = Counter(names)
    found = (
        {"name": name, "total_ns": totals_ns[name], "subtotal_ns": ns, "layers": sizes[name]}
        for name, ns in subtotals_ns.items()
    )
    return sorted(found, key=lambda group: -totals_ns[str(group["name"])])


def enclosing(module: str) -> list[str]:
    """Return the paths from the outermost module down to this one: `a`, `a.b`, `a.b.c`."""
    parts = module.split(".", MAX_DEPTH - 1)
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def free_views(layers: Sequence[Layer]) -> set[int]:
    """Return the ids of the layers that only give a tensor another shape, if there are several."""
    most_ns = _FREE_SHARE * sum(layer["total_ns"] or 0 for layer in layers)
    views = (x for x in layers if x["op"] in _VIEW_OPS and not x["fallbacks"])
    free = {id(layer) for layer in views if (layer["total_ns"] or 0) < most_ns}
    return free if len(free) > 1 else set()


def with_groups(report: dict[str, Any], by: str) -> dict[str, Any]:
    """Return the JSON of `run` or `report` with `groups` in each network, and in its phases."""

    def grouped(network: dict[str, Any]) -> dict[str, Any]:
        phases = {name: grouped(phase) for name, phase in network.get("phases", {}).items()}
        return network | {"groups": groups(network["layers"], by), "phases": phases}

    return report | {"networks": list(map(grouped, report["networks"]))}
