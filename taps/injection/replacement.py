"""Makes `import onnxruntime` give our runtime's module of the same shape."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from ...errors import one_line
from . import environment

NAME = "onnxruntime"
_SWAP = __name__.rsplit(".", 3)[0] + ".runtime.ort.swap"
"""Named by a string, as the taps must work where the runtime's dependencies are missing."""


class _Replacer:
    """The finder and the loader of `onnxruntime`, for its first import."""

    def __init__(self, on_replaced: Callable[[], object]) -> None:
        self._on_replaced = on_replaced

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != NAME:
            return None
        try:
            _borrow_packages()
            import_module(_SWAP)
        except Exception as error:
            environment.tell_launcher(
                f"--runtime layertap needs layertap's dependencies in {sys.prefix}, so the program "
                f"kept onnxruntime: {one_line(error)}"
            )
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python. `exec_module` replaces what that makes."""

    def exec_module(self, module: ModuleType) -> None:
        environment.tell_launcher(environment.IMPORTED + NAME)
        sys.meta_path.remove(self)  # the OnnxRuntime backend may import the real one
        self._on_replaced()
        import_module(_SWAP).stand_in()


def packages_to_lend() -> str:
    """The launcher's value for `LAYERTAP_PACKAGES`."""
    folders = [folder for folder in sys.path if folder.endswith("-packages")]
    return os.pathsep.join([str(sys.implementation.cache_tag), *folders])


def _borrow_packages() -> None:
    """Put the launcher's packages after the program's own, if they suit this Python."""
    tag, *folders = os.environ.get(environment.PACKAGES_VARIABLE, "").split(os.pathsep)
    if tag == sys.implementation.cache_tag:
        sys.path += [folder for folder in folders if folder not in sys.path]


def replace_onnxruntime(on_replaced: Callable[[], object]) -> None:
    """From now on, importing onnxruntime gives `layertap.runtime.ort`, if that can be imported."""
    if not any(isinstance(finder, _Replacer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Replacer(on_replaced))
