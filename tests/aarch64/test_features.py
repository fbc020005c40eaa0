"""What only an AArch64 processor can show. `make test-aarch64` runs it under qemu-user."""

import platform
from pathlib import Path

import pytest

from layertap.runtime.backends.cpu_acc.jit.isa import host_has, host_instruction_set


@pytest.mark.skipif(platform.machine() != "aarch64", reason="this is not an AArch64 processor")
def test_the_byte_instructions_are_found_so_that_their_tests_do_not_emulate_them():
    listed = Path("/proc/cpuinfo").read_text().split()
    assert host_instruction_set().name.startswith("neon")
    assert (host_has("dotprod"), host_has("i8mm")) == ("asimddp" in listed, "i8mm" in listed)
