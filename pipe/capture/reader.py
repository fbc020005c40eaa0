"""Reads any capture as batches: ours, Arm NN's own, or the stream that gatord forwards."""

import logging
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path

from ...errors import CaptureError, ProtocolError
from ..fixed_shapes import FixedShapes
from ..model import Batch, Process
from ..wire.decoder import SCANNER_THRESHOLD_BYTES, Decoder
from ..wire.packets import byte_order
from .format import FRAME, OPENING, SIGNATURE, SUFFIX, VERSION
from .source import CHUNK_BYTES, Source

log = logging.getLogger(__name__)

GATORD_SIGNATURE = b"ARMNN_V1\n"
MAX_STREAMS = 4096
"""Processes that one file may have running at once."""
_MISTAKEN_FOR_CAPTURES = {
    rb"version https://git-lfs": "a Git LFS pointer",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page",
    rb"(?s)....TFL3": "a TFLite model",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model",
    rb"\s*[\[{]": "JSON",
    rb"\0\0\x01\0\0\0\0\0": "a profiler's commands, the incoming half of a capture",
}

Reader = Callable[[Source], Generator[Batch, None, bool]]
"""Yields batches, and returns whether the file was cut short."""


def read_capture(path: str | os.PathLike[str], *, symbolic_plans: bool = False) -> Iterator[Batch]:
    """The batches of a file, or of a folder's files as one history, in bounded memory.

    A file that was cut short gives its whole inferences, and logs a warning. Unless
    `symbolic_plans`, a plan over symbols comes as one plan for each set of sizes that it ran with.
    """
    batches = _read_batches(Path(path).expanduser())
    yield from batches if symbolic_plans else map(FixedShapes().convert, batches)


def _read_batches(path: Path) -> Iterator[Batch]:
    running: dict[str, Process] = {}
    for file in _captures_in(path) if path.is_dir() else [path]:
        for batch in _read_file(file, optional=file != path):
            running[batch.process.runtime_id] = batch.process
            if batch.last:
                del running[batch.process.runtime_id]
            yield batch
    for process in running.values():
        yield Batch(process, last=True)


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


def _read_file(path: Path, optional: bool) -> Iterator[Batch]:
    """Yield one file's batches.

    An `optional` file may be missing or empty: a running collector deletes old files, and may not
    have written to its newest.
    """
    try:
        with path.open("rb") as file:
            source = Source(file)
            if optional and SIGNATURE.startswith(source.peek(OPENING.size)[:-1]):
                return
            cut_short = yield from _reader_for(source.peek(64))(source)
    except OSError as error:
        if not (optional and isinstance(error, FileNotFoundError)):
            raise CaptureError(f"{path}: {error.strerror or error}") from None
    except (CaptureError, ProtocolError) as error:
        damaged = "it is damaged " if isinstance(error, ProtocolError) else ""
        raise CaptureError(f"{path}: {damaged}{error}") from None
    else:
        if cut_short or source.truncated:
            log.warning("%s was cut short: only its whole inferences were read", path)


def _reader_for(start: bytes) -> Reader:
    """The reader for a file that starts with these bytes. Raises if it is not a capture."""
    if start.startswith(SIGNATURE):
        return _read_frames
    with suppress(ProtocolError):
        byte_order(start.removeprefix(GATORD_SIGNATURE))
        return _read_packets
    for pattern, what in _MISTAKEN_FOR_CAPTURES.items():
        if re.match(pattern, start):
            raise CaptureError(f"it is not a capture, but looks like {what}")
    raise CaptureError("it is not a capture" if start else "the file is empty")


def _read_packets(source: Source) -> Generator[Batch, None, bool]:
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
    return decoder.inside_packet


def _read_frames(source: Source) -> Generator[Batch, None, bool]:
    """Read our own format, whose frames interleave the streams of many processes."""
    if len(opening := source.read(OPENING.size)) < OPENING.size:
        return True
    if (version := OPENING.unpack(opening)[1]) != VERSION:
        raise CaptureError(f"its format is version {version}, and this layertap reads {VERSION}")
    decoders: dict[int, Decoder] = {}
    while header := source.read(FRAME.size):
        if len(header) < FRAME.size or not any(header):  # a power cut can leave zeros
            return True
        number, size = FRAME.unpack(header)
        decoder = decoders.pop(number) if number in decoders else Decoder()
        decoders[number] = decoder  # now the most recent
        if len(decoders) > MAX_STREAMS:
            del decoders[next(iter(decoders))]
        decoder.offset = source.offset
        while size and (data := source.read(min(size, CHUNK_BYTES))):
            size -= len(data)
            yield from decoder.feed(data)
        if size:
            yield from decoder.finish(salvage=True)
            return True
        if decoder.inside_packet:
            raise ProtocolError(f"at byte {decoder.offset}: a packet runs past its frame")
        if decoder.has_ended:
            del decoders[number]
    return False
