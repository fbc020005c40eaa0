"""Walks timeline messages, and passes what they say to the structure or to the assembler."""

import struct

from .....errors import ProtocolError
from ..strings import unpack_string
from .assembler import Assembler, put_bounded
from .messages import (
    END,
    ENTITY,
    EVENT,
    EVENT_CLASS,
    LABEL,
    LABEL_OVERHEAD,
    RELATIONSHIP,
    REMEMBERED_LABEL_BYTES,
    START,
    WELL_KNOWN,
    Link,
    decode_timeline_directory,
)
from .structure import StructureReader

_PINNED = frozenset((*WELL_KNOWN, START, END))
_RETENTION, _EXECUTION, _LABEL = Link.RETENTION.value, Link.EXECUTION.value, Link.LABEL.value


class Labels:
    """Maps the GUIDs of a stream's labels to their texts, in bounded memory.

    GUIDs are learnt, never computed: the hash differs between C++ libraries. The well-known labels
    are kept for good, and the others for longer than any writer counts on.
    """

    def __init__(self) -> None:
        self.guids: dict[str, int] = {}
        self._recent: dict[int, str] = {}
        self._older: dict[int, str] = {}
        self._bytes = 0

    def learn(self, guid: int, text: str) -> None:
        self._bytes += len(text) + LABEL_OVERHEAD
        if self._bytes > 2 * REMEMBERED_LABEL_BYTES:
            self._older, self._bytes = self._recent, 0
            self._recent = {guid: text for text, guid in self.guids.items()}
        self._recent[guid] = text
        if text in _PINNED:
            self.guids[text] = guid

    def text(self, guid: int) -> str | None:
        found = self._recent.get(guid)
        return self._older.get(guid) if found is None else found


class TimelineReader:
    """Parses timeline messages one by one.

    A reference to something unknown is skipped, since Arm NN loses packets silently.
    """

    def __init__(self, order: str, structure: StructureReader, assembler: Assembler) -> None:
        self._order, self._structure, self._assembler = order, structure, assembler
        self._labels = Labels()
        self._classes: dict[int, str] = {}
        self._events: dict[int, tuple[int, int]] = {}
        self._declared: set[int] = set()
        self._pattern: tuple[int, ...] | None = None
        self._word = struct.Struct(order + "I").unpack_from
        self._pair = struct.Struct(order + "qq").unpack_from
        self._relationship = struct.Struct(order + "I8xqqq").unpack_from
        self._event = struct.Struct(order + "qIq")

    def directory(self, body: bytes) -> None:
        thread_bytes, self._declared = decode_timeline_directory(body, self._order)
        self._event = struct.Struct(self._order + ("qIq" if thread_bytes == 4 else "qqq"))
        self._pattern = None

    def pattern_guids(self) -> tuple[int, ...] | None:
        """The GUIDs that the scanner matches.

        None until all are declared, or if it cannot read this stream's format.
        """
        self._pattern = self._pattern or self._find_pattern()
        return self._pattern

    def _find_pattern(self) -> tuple[int, ...] | None:
        classes = {name: guid for guid, name in self._classes.items()}
        known = {**self._labels.guids, START: classes.get(START), END: classes.get(END)}
        texts = "type", "inference", "workload_execution", "child", "execution_of", START, END
        guids = tuple(guid for text in texts if (guid := known.get(text)) is not None)
        usable = self._declared and self._event.format == "<qIq" and len(guids) == len(texts)
        return guids if usable else None

    def read(self, data: bytes, at: int, end: int) -> None:
        """Parse the messages in `data[at:end]`.

        Those before the directory are skipped, as the size of a thread id is unknown.
        """
        while at < end and self._declared:
            (message,) = self._word(data, at)
            if message == RELATIONSHIP:
                self._relate(*self._relationship(data, at + 4))
                at += 40
            elif message == EVENT:
                time_ns, thread, guid = self._event.unpack_from(data, at + 4)
                put_bounded(self._events, guid, (time_ns, thread))
                at += 4 + self._event.size
            elif message == ENTITY:
                at += 12
            elif message == LABEL:
                guid, _ = self._pair(data, at + 4)
                text, at = unpack_string(data, at + 12, self._order, end)
                self._labels.learn(guid, text)
            elif message == EVENT_CLASS:
                guid, name = self._pair(data, at + 4)
                put_bounded(self._classes, guid, self._labels.text(name) or "")
                at += 20
            elif message in self._declared:
                return  # of a later version: it has no length, so the rest of the packet is lost
            else:
                raise ProtocolError(f"timeline message {message} was never declared")
        if at > end:
            raise ProtocolError("a timeline message runs past the end of its packet")

    def _relate(self, link: int, head: int, tail: int, attribute_guid: int) -> None:
        if link == _EXECUTION:
            event, name = self._events.pop(tail, None), self._classes.get(attribute_guid)
            if event and name and not self._assembler.event(head, name, *event) and name == END:
                self._structure.end(head)
        elif (attribute := self._labels.text(attribute_guid)) is None:
            return
        elif link == _RETENTION:
            if not self._assembler.link(head, attribute, tail):
                self._structure.link(head, attribute, tail)
        elif link == _LABEL:
            value = self._labels.text(tail)
            if value is not None and not self._assembler.tag(head, attribute, value):
                self._structure.tag(head, attribute, value)
