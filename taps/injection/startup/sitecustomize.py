"""Starts the taps as Python starts, and then runs the `sitecustomize` that this one hides.

Any Python may import it, so it keeps to old syntax. It puts nothing on `sys.path`: of layertap's
own environment, the program gets only the package itself.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def import_layertap(module):  # type: (str) -> object
    """Import a module of the layertap that this file is part of.

    If the program has another layertap, ours is loaded beside it under a private name.
    """
    from importlib import import_module, util

    origin, name = os.path.join(_PACKAGE, "__init__.py"), "layertap"
    found = util.find_spec(name)
    if not (found and found.origin and os.path.samefile(found.origin, origin)):
        name = "_layertap_record" if found and found.origin else name
        spec = util.spec_from_file_location(name, origin, submodule_search_locations=[_PACKAGE])
        assert spec and spec.loader
        sys.modules[name] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return import_module(name + "." + module)


def start_taps():  # type: () -> None
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise RuntimeError("the taps need Python 3.11 or later")
        import_layertap("taps.injection.import_hook").start()  # type: ignore[attr-defined]
    except Exception as error:
        try:
            with open(os.path.join(os.environ["LAYERTAP_NOTES"], "startup"), "w") as note:
                note.write(sys.executable + " was not tapped: " + str(error))
        except (KeyError, EnvironmentError):  # noqa: UP024
            pass


def _run_hidden_module():  # type: () -> None
    """Import `sitecustomize` again without this folder, and leave `sys.path` as without us."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    start_taps()
    _run_hidden_module()
