"""Scripts that write benchmark models with the frameworks that users export from.

The frameworks are large and are no dependency, so each script runs by itself, in any environment
that has what its docstring names.
"""

from pathlib import Path


def exported(script: str, file: str, folder: Path) -> Path:
    """The path of a file that `script` writes. Exits with the command to run if it is missing."""
    path, source = Path(folder, file), Path(__file__).with_name(f"{script}.py")
    if not path.exists():
        raise SystemExit(f"{path} is missing; write it with `python {source} {folder}`")
    return path
