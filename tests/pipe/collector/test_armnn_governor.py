"""What a program on Arm NN is asked for, by how it behaves."""

import struct

import pytest

from layertap.errors import ConfigurationError
from layertap.pipe import Collector
from layertap.pipe.collector import counter_selection
from layertap.pipe.collector.conversation import Conversation
from layertap.pipe.wire.armnn.commands import CommandReader
from layertap.pipe.wire.packets import Kind, packet
from tests.support.armnn_streams import Timeline
from tests.support.pipe import Kept, joined, packets

UNLOADS, INFERENCES = 1, 4
ON, OFF = [Kind.ACTIVATE], [Kind.DEACTIVATE]


class Program:
    """Arm NN's end of a conversation. Each method returns the switches that it caused."""

    def __init__(self, mode="auto", layers=3):
        self.timeline, self.kept, self.time_ns = Timeline(), Kept(), 0
        self.conversation = Conversation(local=False, armnn=mode)
        self.network = self.timeline.load(self.timeline.define(*map(str, range(layers + 2))))
        opening = packets(self.timeline.opening)
        self._timeline_opening = joined(opening[2:])
        self.greeting = self.send(joined(opening[:2])) + self.count(0)

    def send(self, data):
        self.kept.batches += self.conversation.feed(data)
        replies, self.conversation.replies = self.conversation.replies, b""
        self.commands = list(CommandReader().feed(replies))
        return [command.kind for command in self.commands if command.kind in ON + OFF]

    def count(self, *values, counter=INFERENCES):
        switches = []
        for value in values:
            self.time_ns += 10_000_000
            body = struct.pack("<QHI", self.time_ns, counter, value)
            switches += self.send(packet(Kind.PERIODIC_CAPTURE, body))
        return switches

    def describe(self):
        return self.send(self._timeline_opening + self.timeline.report(self.network))

    def infer(self, count):
        """Inferences that follow each other within microseconds."""
        return self.send(
            b"".join(x for _ in range(count) for x in self.timeline.infer(self.network))
        )


def test_the_timeline_starts_after_calm_inferences_and_stops_for_good_at_a_burst():
    program = Program()
    assert program.greeting + program.count(0, 0, 1, 0, 0) == []
    assert program.count(1) == ON
    assert [command.uids for command in program.commands] == [(), ()]  # no capture meanwhile
    assert program.describe() + program.infer(3) == []
    assert program.infer(3) == OFF
    assert program.count(9, 1, 0, 1, 0, 1) == []
    assert (program.kept.count, program.kept.dropped) == (6, {"timeline_off": 8})


def test_a_program_that_has_burst_is_never_timed():
    program = Program()
    assert program.count(1, 5, 0, 1, 0, 1, 0, 1) == []
    assert program.kept.dropped == {"timeline_off": 9}


def test_too_many_layers_or_unloads_stop_the_timeline():
    large, reloading = Program(layers=160), Program()
    assert large.count(1, 1) + large.describe() == ON + OFF
    assert reloading.count(1, 1) + reloading.count(1, 1, counter=UNLOADS) == ON
    assert reloading.count(1, counter=UNLOADS) == OFF


@pytest.mark.parametrize(
    ("mode", "asked", "answer"), [("auto", [], []), ("timeline", ON, []), ("counters", [], OFF)]
)
def test_a_program_s_own_timeline_is_overruled_only_by_counters_only(mode, asked, answer):
    program = Program(mode)
    assert (program.greeting, program.describe()) == (asked, answer)
    assert program.infer(20) + program.count(1, 1, 500) == []


def test_a_selection_that_brings_no_capture_is_repeated_a_few_times(monkeypatch):
    program = Program()
    monkeypatch.setattr(counter_selection, "SILENCE_S", -1)
    for _ in range(10):
        program.conversation.queue_replies()
    assert [word for word, _ in packets(program.conversation.replies)] == [
        Kind.PERIODIC_SELECTION
    ] * 3


def test_an_unknown_mode_is_refused():
    with pytest.raises(ConfigurationError, match="auto, timeline or counters"):
        Collector(armnn="fast")
