"""Encodes and decodes the counter directory, and the packets that carry counters' values."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ....errors import ProtocolError
from ...model import Counter, CounterSample
from ..packets import MAX_BODY, Kind, ParseGuard, packet
from .strings import escape, identifier, pack_string, unescape, unpack_string

CounterGroup = Sequence[Counter]
"""One record of the directory: a counter, or the entries of a per-core counter."""

MAX_VALUE = (1 << 32) - 1
MAX_CAPTURED = (MAX_BODY - 16) // 6
"""So many values fit one packet."""


def fit_directory(groups: Iterable[CounterGroup]) -> list[CounterGroup]:
    """The groups that fit, earliest first. The protocol allows the directory only one packet."""
    fitting: list[CounterGroup] = []
    misses = 0
    for group in groups:
        if len(_directory_body([*fitting, group])) <= MAX_BODY:
            fitting.append(group)
        elif (misses := misses + 1) > 16:
            break
    return fitting


def encode_directory(groups: Sequence[CounterGroup]) -> bytes:
    return packet(Kind.COUNTER_DIRECTORY, _directory_body(groups))


def _directory_body(groups: Sequence[CounterGroup]) -> bytes:
    devices: dict[str, int] = {}
    sets: dict[str, int] = defaultdict(int)
    categories = defaultdict(list)
    for group in groups:
        first = group[0]
        categories[identifier(first.category)].append(group)
        if first.device is not None:
            devices[first.device] = max(devices.get(first.device, 0), len(group))
        if first.counter_set is not None:
            sets[identifier(first.counter_set)] += 1
    device_uids = {name: uid for uid, name in enumerate(devices, 1)}
    set_uids = {name: uid for uid, name in enumerate(sets, 1 + len(devices))}
    sections = (
        [_named(device_uids[name], cores, escape(name)) for name, cores in devices.items()],
        [_named(set_uids[name], count, name) for name, count in sets.items()],
        [
            _category(name, [_event(group, device_uids, set_uids) for group in members])
            for name, members in categories.items()
        ],
    )
    header = tables = b""
    table_at, record_at = 24, 24 + 4 * sum(map(len, sections))
    for records in sections:
        header += struct.pack("<II", len(records) << 16, table_at)
        tables += _pointers(records, record_at - table_at)
        table_at += 4 * len(records)
        record_at += sum(map(len, records))
    return header + tables + b"".join(record for records in sections for record in records)


def _pointers(records: list[bytes], first: int) -> bytes:
    table = b""
    for record in records:
        table += struct.pack("<I", first)
        first += len(record)
    return table


def _named(uid: int, count: int, name: str) -> bytes:
    return struct.pack("<II", uid << 16 | count, 8) + pack_string(name)


def _category(name: str, events: list[bytes]) -> bytes:
    text, table_bytes = pack_string(name), 4 * len(events)
    header = struct.pack("<3I", len(events) << 16, 12, 12 + table_bytes)
    return header + _pointers(events, table_bytes + len(text)) + text + b"".join(events)


def _event(group: CounterGroup, devices: dict[str, int], sets: dict[str, int]) -> bytes:
    first = group[0]
    name, description = pack_string(escape(first.name)), pack_string(escape(first.description))
    units = pack_string(identifier(first.units)) if first.units else b""
    device = 0 if first.device is None else devices[first.device]
    counter_set = 0 if first.counter_set is None else sets[identifier(first.counter_set)]
    words = group[-1].uid << 16 | first.uid, device << 16 | counter_set, first.absolute << 16
    offsets = 32, 32 + len(name), 32 + len(name) + len(description) if units else 0
    return struct.pack("<3Id3I", *words, first.multiplier, *offsets) + name + description + units


def decode_directory(body: bytes, order: str, escaped: bool) -> dict[int, Counter]:
    """A directory's counters, by uid. `escaped` says that layertap wrote its texts."""

    def words(at: int, count: int) -> tuple[int, ...]:
        return struct.unpack_from(f"{order}{count}I", body, at)

    def records(count_word: int, table: int) -> list[int]:
        return [table + offset for offset in words(table, count_word >> 16)]

    def text(at: int) -> str:
        found, _ = unpack_string(body, at, order)
        return unescape(found) if escaped else found

    def names(at: int) -> dict[int, str]:
        return {words(r, 1)[0] >> 16: text(r + words(r, 2)[1]) for r in records(*words(at, 2))}

    counters: dict[int, Counter] = {}
    with ParseGuard("counter directory"):
        devices, sets = names(0), names(8)
        for category_at in records(*words(16, 2)):
            count_word, table, category_name = words(category_at, 3)
            for at in records(count_word, category_at + table):
                uids, owners, kind, multiplier, name, description, units = struct.unpack_from(
                    order + "3Id3I", body, at
                )
                first, last = uids & 0xFFFF, uids >> 16
                facts = (
                    text(category_at + category_name),
                    text(at + name),
                    text(at + description),
                    text(at + units) if units else None,
                    kind >> 16 == 1,
                    multiplier,
                    devices.get(owners >> 16),
                )
                for uid in range(first, max(first, last) + 1):
                    if uid in counters or not math.isfinite(multiplier):
                        raise ProtocolError(f"counter {uid} is defined twice, or has no multiplier")
                    core = uid - first if last > first else None
                    counters[uid] = Counter(uid, *facts, core, sets.get(owners & 0xFFFF))
    return counters


def encode_capture(
    kind: Kind, time_ns: int, values: Iterable[tuple[int, int]], job: int | None = None
) -> bytes:
    """A packet of counter values, given as (uid, value). Only the per-job kinds name a `job`."""
    head = struct.pack("<Q", time_ns) + (b"" if job is None else struct.pack("<Q", job))
    pairs = (struct.pack("<HI", uid, max(0, min(value, MAX_VALUE))) for uid, value in values)
    return packet(kind, head + b"".join(pairs))


def decode_capture(
    kind: Kind, body: bytes, order: str, directory: dict[int, Counter]
) -> list[CounterSample]:
    """The samples in a capture packet, without those of counters that the directory lacks."""
    with ParseGuard("counter capture"):
        first_pair = 8 if kind == Kind.PERIODIC_CAPTURE else 16
        (time_ns,) = struct.unpack_from(f"{order}q{first_pair - 8}x", body)
        pairs = struct.iter_unpack(order + "HI", body[first_pair:])
        return [CounterSample(directory[uid], time_ns, n) for uid, n in pairs if uid in directory]
