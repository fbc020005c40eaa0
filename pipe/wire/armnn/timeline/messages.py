"""The five timeline messages: their directory, the well-known labels, and a writer."""

import struct
from collections.abc import Iterator
from enum import IntEnum

from .....errors import ProtocolError
from ...packets import MAX_BODY, Kind, ParseGuard, packet
from ..strings import escape, pack_string, static_guid, unpack_string

LABEL, ENTITY, EVENT_CLASS, RELATIONSHIP, EVENT = range(5)
DECLARATIONS = (
    ("declareLabel", "declare label", "ps", "guid,value"),
    ("declareEntity", "declare entity", "p", "guid"),
    ("declareEventClass", "declare event class", "pp", "guid,nameGuid"),
    (
        "declareRelationship",
        "declare relationship",
        "Ipppp",
        "relationshipType,relationshipGuid,headGuid,tailGuid,attributeGuid",
    ),
    ("declareEvent", "declare event", "@tp", "timestamp,threadId,eventGuid"),
)
WELL_KNOWN = (
    "name", "type", "index", "backendId", "child", "execution_of", "processId", "layer",
    "workload", "network", "connection", "inference", "workload_execution",
)  # fmt: skip
START, END = "start_of_life", "end_of_life"
CLASS_TEXTS = {START: "ARMNN_PROFILING_SOL", END: "ARMNN_PROFILING_EOL"}
"""An event class's GUID is the hash of a text that is never sent."""

LABEL_PIECE = 4000
"""A longer value goes on under the attributes `name.1`, `name.2` and so on."""
LABEL_OVERHEAD = 128
REMEMBERED_LABEL_BYTES = 1 << 20
"""A writer repeats a label after so much other text, so that a reader need not keep them all."""


class Link(IntEnum):
    RETENTION = 0
    EXECUTION = 1
    LABEL = 3


def timeline_directory() -> bytes:
    """The packet that declares the messages. It is four bytes short, as Arm NN's readers expect."""
    body = struct.pack("<BBBI", 4, 8, 4, len(DECLARATIONS))
    for number, texts in enumerate(DECLARATIONS):
        body += struct.pack("<I", number) + b"".join(map(pack_string, texts))
    return packet(Kind.TIMELINE_DIRECTORY, body[:-4])


def decode_timeline_directory(body: bytes, order: str) -> tuple[int, set[int]]:
    """Returns the size of a thread id, and the ids of the messages declared."""
    with ParseGuard("timeline directory"):
        _, guid_bytes, thread_bytes, count = struct.unpack_from(order + "BBBI", body)
        if guid_bytes != 8 or thread_bytes not in (4, 8):
            raise ProtocolError(f"GUIDs of {guid_bytes} bytes with thread ids of {thread_bytes}")
        declared: set[int] = set()
        padded, at = body + bytes(4), 7
        for _ in range(count):
            declared.update(struct.unpack_from(order + "I", padded, at))
            at += 4
            for _ in range(4):
                _, at = unpack_string(padded, at, order)
        return thread_bytes, declared


class MessageWriter:
    """Packs messages into packets. `guids` names the relationships and events."""

    def __init__(self, guids: Iterator[int]) -> None:
        self._guids = guids
        self._packets, self._body = bytearray(), bytearray()
        self._labels = set(WELL_KNOWN)
        self._label_bytes = 0

    def take(self) -> bytes:
        """Return and clear the packets written so far."""
        self._end_packet()
        taken, self._packets = bytes(self._packets), bytearray()
        return taken

    def reserve(self, size: int) -> int:
        """Keep the next `size` bytes in one packet. Returns where they will be in `take()`."""
        if len(self._body) + size > MAX_BODY:
            self._end_packet()
        return len(self._packets) + 8 + len(self._body)

    def well_known(self) -> None:
        """Declare the labels and event classes that every timeline starts with."""
        for text in WELL_KNOWN:
            self._label(text)
        for name, text in CLASS_TEXTS.items():
            self._label(name)
            self._add(struct.pack("<Iqq", EVENT_CLASS, static_guid(text), static_guid(name)))

    def entity(self, guid: int, kind: str | None = None) -> None:
        self._add(struct.pack("<Iq", ENTITY, guid))
        if kind is not None:
            self.tag(guid, "type", kind)

    def tag(self, guid: int, attribute: str, value: object) -> None:
        """Attach a value to an entity as a label, in pieces if it is long. None writes nothing."""
        text = "" if value is None else escape(str(value))
        for index, at in enumerate(range(0, len(text), LABEL_PIECE)):
            key = self._label_guid(f"{attribute}.{index}" if index else attribute)
            self._relate(Link.LABEL, guid, self._label_guid(text[at : at + LABEL_PIECE]), key)

    def link(self, head: int, attribute: str, tail: int) -> None:
        self._relate(Link.RETENTION, head, tail, static_guid(attribute))

    def event(self, guid: int, name: str, time_ns: int, thread_id: int) -> None:
        event = next(self._guids)
        self._add(struct.pack("<IqIq", EVENT, time_ns, thread_id & 0xFFFF_FFFF, event))
        self._relate(Link.EXECUTION, guid, event, static_guid(CLASS_TEXTS[name]))

    def _label_guid(self, text: str) -> int:
        """The GUID of a label, which is declared first unless that was done recently."""
        if text not in self._labels:
            self._label_bytes += len(text) + LABEL_OVERHEAD
            if self._label_bytes > REMEMBERED_LABEL_BYTES:
                self._labels, self._label_bytes = set(WELL_KNOWN), 0
            self._labels.add(text)
            self._label(text)
        return static_guid(text)

    def _label(self, text: str) -> None:
        self._add(struct.pack("<Iq", LABEL, static_guid(text)) + pack_string(text))

    def _relate(self, link: Link, head: int, tail: int, attribute: int) -> None:
        guid = next(self._guids)
        self._add(struct.pack("<II4q", RELATIONSHIP, link, guid, head, tail, attribute))

    def _add(self, message: bytes) -> None:
        if len(self._body) + len(message) > MAX_BODY:
            self._end_packet()
        self._body += message

    def _end_packet(self) -> None:
        if self._body:
            self._packets += packet(Kind.TIMELINE, bytes(self._body))
            self._body.clear()
