"""A decision tree from a product's shape to a configuration, for shapes that were never tuned."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .....errors import ConfigurationError
from ..devices import Device
from ..tiles import MODES, Config, Problem
from .file_format import (
    ArmFileError,
    checked_field,
    error_text,
    read_versioned_json,
    write_versioned_json,
)

MAX_DEPTH = 32

FEATURES: dict[str, Callable[[Problem], int]] = {
    "outputs": lambda p: p.batch * p.m * p.n,
    "k": lambda p: p.k,
    "n": lambda p: p.n,
    "m": lambda p: p.m,
    "flops": lambda p: p.flops,
    "taps": lambda p: p.taps,
    "batch": lambda p: p.batch,
    "residual": lambda p: p.residual,
    "n_padding_percent": lambda p: 100 * (-p.n % 64) // (p.n + -p.n % 64),
}
_SHIPPED = {"H100": "h100.json"}
"""The shipped heuristics files, keyed by a part of the device's name."""


@dataclass(frozen=True, slots=True)
class Branch:
    """An inner node of a decision tree, which tests `feature <= at_most`."""

    feature: str
    at_most: int
    then: "Tree"
    otherwise: "Tree"


Tree = Branch | Config


@dataclass(frozen=True)
class Heuristics:
    """Decision trees that choose a configuration: one for each of `tiles.MODES`.

    They are learned on one device and usable on any.
    """

    device: str
    trees: dict[str, Tree]

    def choose(self, problem: Problem) -> Config | None:
        node = self.trees.get(problem.mode)
        while isinstance(node, Branch):
            node = node.then if FEATURES[node.feature](problem) <= node.at_most else node.otherwise
        return node and node.with_capped_splits(problem)

    @classmethod
    def shipped(cls, device: Device) -> Self | None:
        """Load the heuristics that layertap ships for this device, if there are any."""
        name = next((name for part, name in _SHIPPED.items() if part in device.name), None)
        return cls.load(Path(__file__).with_name(name)) if name else None

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            document = read_versioned_json(path, "heuristics")
            listed = checked_field(document, "trees", dict)
            trees = {mode: _parse_tree(listed[mode], 0) for mode in MODES if mode in listed}
            if not trees:
                raise ValueError("it holds no tree")
            return cls(checked_field(document, "device", str), trees)
        except ArmFileError:
            raise
        except (OSError, ValueError) as error:
            raise ConfigurationError(
                f"the heuristics file {path} cannot be used: {error_text(error)}"
            ) from None

    def save(self, path: Path) -> None:
        trees = {mode: _tree_to_json(self.trees[mode]) for mode in MODES if mode in self.trees}
        try:
            write_versioned_json(path, "heuristics", {"device": self.device, "trees": trees})
        except OSError as error:
            raise ConfigurationError(f"cannot write {path}: {error_text(error)}") from None


def _parse_tree(record: Any, depth: int) -> Tree:
    if isinstance(record, str):
        return Config.parse(record)
    if depth == MAX_DEPTH:
        raise ValueError(f"a tree is deeper than {MAX_DEPTH}")
    if (feature := checked_field(record, "if", str)) not in FEATURES:
        raise ValueError(f"{feature[:80]!r} is not a feature of a product")
    sides = (_parse_tree(record.get(side), depth + 1) for side in ("then", "else"))
    return Branch(feature, checked_field(record, "at_most", int), *sides)


def _tree_to_json(tree: Tree) -> Any:
    if isinstance(tree, Config):
        return str(tree)
    sides = {"then": _tree_to_json(tree.then), "else": _tree_to_json(tree.otherwise)}
    return {"if": tree.feature, "at_most": tree.at_most, **sides}
