"""Makes a model's inputs from the command line: from files, or drawn at random."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, one_line
from ...pipe.tokens import is_cache
from ...runtime import TensorInfo
from ...runtime.graph import Shape, Tensor
from ...runtime.graph.shape_inference import check_size
from ...text import listed

log = logging.getLogger(__name__)

SEED = 0


def feeds_for(
    inputs: Sequence[TensorInfo], files: Sequence[str], shapes: Sequence[str]
) -> dict[str, NDArray[Any]]:
    """An array for every input, from the `--input` files or else at random.

    A symbolic dimension takes its size from another input that has the same symbol, or else is 1.
    """
    infos = {info.name: info for info in inputs}
    feeds: dict[str, NDArray[Any]] = {}
    for option in files:
        feeds |= _load_arrays(*_split_option(option, infos, "--input"), infos)
    chosen = {name: array.shape for name, array in feeds.items()}
    for option in shapes:
        name, text = _split_option(option, infos, "--shape")
        name, shape = name or _only_input(infos, "--shape NAME=1x128"), _parse_shape(text)
        if chosen.setdefault(name, shape) != shape:
            raise InputError(f"--shape {option}: {name!r} is given as {list(chosen[name])} too")
    symbols = {
        symbol: size
        for name, shape in chosen.items()
        for symbol, size in zip(infos[name].shape or (), shape, strict=False)
        if isinstance(symbol, str)
    }
    symbols = _decoder_sizes(inputs, symbols) | symbols
    random = np.random.default_rng(SEED)
    for name, info in infos.items():
        if name not in feeds:
            shape = chosen[name] if name in chosen else _default_shape(info, symbols)
            feeds[name] = _random_array(info, shape, random)
    return feeds


def _split_option(option: str, infos: dict[str, TensorInfo], flag: str) -> tuple[str | None, str]:
    """Split NAME=VALUE, where either half may contain `=`. The name is None for VALUE alone."""
    for name in sorted(infos, key=len, reverse=True):
        if option.startswith(f"{name}="):
            return name, option[len(name) + 1 :]
    if "=" in option and not Path(option).exists():
        raise InputError(
            f"{flag}: there is no input {option.partition('=')[0]!r}; {_list_inputs(infos)}"
        )
    return None, option


def _list_inputs(infos: dict[str, TensorInfo]) -> str:
    return f"the inputs are: {listed([repr(name) for name in infos], most=8) or 'none'}"


def _only_input(infos: dict[str, TensorInfo], form: str) -> str:
    if len(infos) != 1:
        raise InputError(f"say which input is meant, as in {form}; {_list_inputs(infos)}")
    return next(iter(infos))


def _load_arrays(
    name: str | None, file: str, infos: dict[str, TensorInfo]
) -> dict[str, NDArray[Any]]:
    """Load a .npy or .npz file, and match its arrays to the model's inputs."""
    try:
        with Path(file).expanduser().open("rb") as stream:
            if not stream.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is neither a .npy nor a .npz file")
            stream.seek(0)
            loaded = np.load(stream)
            stored = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if not all(isinstance(array, np.ndarray) for array in stored.values()):
            raise ValueError("it is an archive of other things than .npy files")
    except Exception as error:  # numpy, zipfile and each decompressor have errors of their own
        cause = getattr(error, "strerror", None) or one_line(error)
        raise InputError(f"{file}: cannot be read: {cause}") from error
    if name is not None and name in stored:
        return {name: stored[name]}
    if name is None and (named := stored.keys() & infos.keys()):
        unused, missing = stored.keys() - named, infos.keys() - named
        if unused and missing:  # a name may be misspelt
            log.warning("%s: no input is named %s", file, listed(sorted(map(repr, unused))))
        return {key: stored[key] for key in named}
    if len(stored) != 1:
        raise InputError(
            f"{file}: it holds {listed(list(stored)) or 'nothing'}; {_list_inputs(infos)}"
        )
    return {name or _only_input(infos, "--input NAME=FILE"): next(iter(stored.values()))}


def _parse_shape(text: str) -> Shape:
    sizes = re.split(r"\s*[xX,*\N{MULTIPLICATION SIGN}]\s*", text.strip(" []()").rstrip(","))
    if not all(size.isascii() and size.isdigit() and len(size) < 19 for size in sizes):
        raise InputError(f"--shape: {text!r} is not a shape such as 1x3x224x224")
    return tuple(map(int, sizes))


def _decoder_sizes(inputs: Sequence[TensorInfo], known: dict[str, int]) -> dict[str, int]:
    """The free sizes of a decoder, whose mask is as long as its cache and its new tokens."""
    shapes = {info.name: info.shape or () for info in inputs}
    past = next((x[-2] for name, x in shapes.items() if is_cache(name) and len(x) > 2), None)
    tokens, total = (shapes.get(name, ())[1:2] for name in ("input_ids", "attention_mask"))
    if not (isinstance(past, str) and tokens and total and isinstance(total[0], str)):
        return {}
    new = tokens[0] if isinstance(tokens[0], int) else known.get(tokens[0] or "", 1)
    if total == tokens:  # one name for both leaves no room for a cache
        return {past: 0}
    if total[0] in known:
        return {past: max(known[total[0]] - new, 0)}
    return {total[0]: known.get(past, 1) + new}


def _default_shape(info: TensorInfo, symbols: dict[str, int]) -> Shape:
    if info.shape is None:
        raise InputError(f"the model gives no shape for {info.name!r}; use --shape or --input")
    return tuple(n if isinstance(n, int) else symbols.get(n or "", 1) for n in info.shape)


def _random_array(info: TensorInfo, shape: Shape, random: np.random.Generator) -> NDArray[Any]:
    dtype = info.dtype
    if dtype is None or dtype.hasobject:
        raise InputError(f"input {info.name!r} is a {info.type}, which cannot be drawn at random")
    check_size(info.name, Tensor(shape, dtype))
    if dtype.kind not in "biu":
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    if dtype.itemsize == 1 and dtype.kind != "b":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    if "mask" in info.name.lower():  # a random one could hide every token
        return np.ones(shape, dtype)
    return random.integers(0, 2, shape).astype(dtype)  # valid as an index into any table
