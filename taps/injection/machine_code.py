"""Gives a tap small native functions, without bringing a compiler into the program.

A Python callback would wait for the GIL inside the runtime, and would swallow a Ctrl-C. So these
functions are LLVM IR, which a child process compiles with layertap's own llvmlite.
"""

import ctypes
import json
import mmap
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from typing import TypeVar

from . import environment
from .proofs import TIMEOUT_S, CompilerError, child_environment, remembered

_T = TypeVar("_T")
_ALIGNMENT = 16
_COMPILER = """
import json, sys
import llvmlite.binding as llvm
llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
machine = llvm.Target.from_default_triple().create_target_machine(reloc="pic", codemodel="small")
compiled = {}
for name, source in json.load(sys.stdin).items():
    image = machine.emit_object(llvm.parse_assembly(source))
    parsed = llvm.ObjectFileRef.from_data(image)
    sections = {section.name(): section.data() for section in parsed.sections()}
    if b".rela.text" in sections:
        sys.exit(f"{name} would need a linker on this processor")
    compiled[name] = sections[b".text"].hex()
print("\\n" + json.dumps(compiled))
"""


def load(sources: Mapping[str, str], state: int = 0) -> dict[str, int]:
    """The address of each function. A source defines one, and refers to no other symbol.

    The eight bytes before each function hold `state`, for one that no argument leads to its data.
    """
    key = platform.machine(), _COMPILER, sorted(sources.items())
    compiled = json.loads(remembered("code", key, lambda: (_compile(sources), True)))
    image, offsets = b"", {}
    for name, code in compiled.items():
        image += bytes(-len(image) % _ALIGNMENT) + state.to_bytes(_ALIGNMENT // 2, "little") * 2
        offsets[name] = len(image)
        image += bytes.fromhex(code)
    memory = keep_forever(mmap.mmap(-1, len(image), mmap.MAP_PRIVATE))
    memory.write(image)
    start, libc = ctypes.addressof(ctypes.c_char.from_buffer(memory)), ctypes.CDLL(None)
    if libc.mprotect(ctypes.c_void_p(start), len(image), mmap.PROT_READ | mmap.PROT_EXEC):
        raise PermissionError("this system lets no process make code in memory")
    return {name: start + offset for name, offset in offsets.items()}


def keep_forever(value: _T) -> _T:
    """Keep an object past Python's shutdown, during which a runtime may still use its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _compile(sources: Mapping[str, str]) -> str:
    python = os.environ.get(environment.PYTHON_VARIABLE) or sys.executable
    done = subprocess.run(
        [python, "-P", "-c", _COMPILER], input=json.dumps(dict(sources)), capture_output=True,
        text=True, errors="replace", env=child_environment(), timeout=TIMEOUT_S,
    )  # fmt: skip
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise CompilerError(f"timing layers needs llvmlite in {python}: {reason}")
    return done.stdout.splitlines()[-1]
