"""Reads any capture as batches: ours, Arm NN's own, or the stream that gatord forwards."""

import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...errors import CaptureError, ProtocolError
from ..fixed_shapes import FixedShapes
from ..model import Batch, Process
from ..wire.decoder import SCANNER_THRESHOLD_BYTES, Decoder
from ..wire.packets import byte_order
from .format import OPENING, SIGNATURE, SUFFIX, VERSION
from .frames import Damage, find_header
from .source import Source
from .stream_reader import read_streams
from .version_1 import read_version_1

log = logging.getLogger(__name__)

GATORD_SIGNATURE = b"ARMNN_V1\n"
SEARCHED_BYTES = 1 << 20
"""How far into a file whose opening is damaged the first frame is looked for."""
_MISTAKEN_FOR_CAPTURES = {
    rb"version https://git-lfs": "a Git LFS pointer",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page",
    rb"(?s)....TFL3": "a TFLite model",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model",
    rb"\s*[\[{]": "JSON",
    rb"\0\0\x01\0\0\0\0\0": "a profiler's commands, the incoming half of a capture",
}

Reader = Callable[[Source, Damage], Iterator[Batch]]
"""Yields a file's batches, and notes what was wrong with it."""


def read_capture(path: str | os.PathLike[str], *, symbolic_plans: bool = False) -> Iterator[Batch]:
    """The batches of a file, or of a folder's files as one history, in bounded memory.

    A file that is damaged or cut short gives its whole inferences, and logs a warning. Unless
    `symbolic_plans`, a plan over symbols comes as one plan for each set of sizes that it ran with.
    """
    batches = _read_batches(Path(path).expanduser())
    yield from batches if symbolic_plans else map(FixedShapes().convert, batches)


def read_merged(path: Path) -> Iterator[Batch]:
    """Like `read_capture` with plans over symbols, but far faster if the batches are small.

    Those come merged, and without their counter samples.
    """
    return _read_batches(path.expanduser(), merged=True)


def _read_batches(path: Path, merged: bool = False) -> Iterator[Batch]:
    running: dict[str, Process] = {}
    for batch in _read_folder(path, merged) if path.is_dir() else _read_file(path, False, merged):
        running[batch.process.runtime_id] = batch.process
        if batch.last:
            del running[batch.process.runtime_id]
        yield batch
    for process in running.values():
        yield Batch(process, last=True)


def _read_folder(folder: Path, merged: bool) -> Iterator[Batch]:
    """Yield the batches of every file. One that cannot be read is an error only if none can."""
    errors, empty = [], True
    for file in _captures_in(folder):
        try:
            for batch in _read_file(file, optional=True, merged=merged):
                empty = False
                yield batch
        except CaptureError as error:
            errors.append(error)
    if errors and empty:
        raise errors[0]
    for each in errors:
        log.warning("%s; the rest of that file was left out", each)


def _captures_in(folder: Path) -> list[Path]:
    try:
        files = [path for path in folder.iterdir() if path.is_file() and _is_capture(path)]
    except OSError as error:
        raise CaptureError(f"{folder}: {error.strerror}") from None
    if not files:
        raise CaptureError(f"{folder}: the folder holds no capture")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name))


def _is_capture(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    if SUFFIX in path.suffixes:
        return True
    with suppress(OSError, CaptureError), path.open("rb") as file:
        return bool(_reader_for(Source(file).peek(64)))
    return False


def _read_file(path: Path, optional: bool, merged: bool) -> Iterator[Batch]:
    """Yield one file's batches.

    An `optional` file may be missing or empty: a running collector deletes old files, and may not
    have written to its newest.
    """
    damage, empty = Damage(), True
    try:
        with path.open("rb") as file:
            source = Source(file)
            if optional and SIGNATURE.startswith(source.peek(OPENING.size)[:-1]):
                return
            if (read := _choose_reader(source)) is read_streams:
                read = partial(read_streams, merged=merged)
            for batch in read(source, damage):
                empty = False
                yield batch
    except OSError as error:
        if not (optional and isinstance(error, FileNotFoundError)):
            raise CaptureError(f"{path}: {error.strerror or error}") from None
    except (CaptureError, ProtocolError) as error:
        damaged = "it is damaged " if isinstance(error, ProtocolError) else ""
        raise CaptureError(f"{path}: {damaged}{error}") from None
    else:
        if damage.first_offset is not None:
            where = f"damaged from byte {damage.first_offset} on"
            if empty:
                raise CaptureError(f"{path}: it is {where}, and nothing in it can be read")
            log.warning(
                "%s is %s: %d bytes were passed over, and at least %d inferences are lost",
                *(path, where, damage.skipped_bytes, damage.inferences),
            )
        if damage.cut_short or source.truncated:
            log.warning("%s was cut short: only its whole inferences were read", path)


def _choose_reader(source: Source) -> Reader:
    """The reader for a file, by its opening or else, should that be damaged, by its frames."""
    try:
        return _reader_for(source.peek(64))
    except CaptureError:
        if find_header(source.peek(SEARCHED_BYTES)) < 0:
            raise
    return read_streams


def _reader_for(start: bytes) -> Reader:
    """The reader for a file that starts with these bytes. Raises if it is not a capture."""
    if start.startswith(SIGNATURE):
        version = OPENING.unpack_from(start)[1] if len(start) >= OPENING.size else VERSION
        if version not in (1, VERSION):
            raise CaptureError(f"its format is version {version}; this layertap reads 1 and 2")
        return read_streams if version == VERSION else read_version_1
    with suppress(ProtocolError):
        byte_order(start.removeprefix(GATORD_SIGNATURE))
        return _read_packets
    for pattern, what in _MISTAKEN_FOR_CAPTURES.items():
        if re.match(pattern, start):
            raise CaptureError(f"it is not a capture, but looks like {what}")
    raise CaptureError("it is not a capture" if start else "the file is empty")


def _read_packets(source: Source, damage: Damage) -> Iterator[Batch]:
    """Read a bare stream of packets, as Arm NN and gatord write."""
    if source.peek(len(GATORD_SIGNATURE)) == GATORD_SIGNATURE:
        source.read(len(GATORD_SIGNATURE))
    decoder = Decoder(stream_id=f"{zlib.crc32(source.peek(1 << 16)):08x}")
    decoder.offset = source.offset
    while data := source.read():
        yield from decoder.feed(data)
        if source.offset > SCANNER_THRESHOLD_BYTES and not decoder.is_compact:
            from ..wire.armnn.timeline.scanner import scan

            decoder.scanner = scan
    if decoder.metadata is None:
        raise CaptureError("it was cut short before its first packet ended")
    yield from decoder.finish(salvage=True)
    damage.cut_short = decoder.inside_packet
