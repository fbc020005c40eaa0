"""Works out a plan's sizes for new input shapes, and writes them into a runner's tables."""

import numpy as np

from ....graph.sizes.symbols import Op
from ....graph.sizes.tape import INSTRUCTION_WORDS
from ..jit import Code, Int, Words, routine, where

REGISTERS, NEEDED, CAPACITY, PATCHES, PATCH_COUNT, TABLES, TABLE_COUNT = range(7)
"""The words that `resize` is given. NEEDED is the register with the size of the arena."""

_FLOAT64, _TOO_LARGE = np.dtype("float64"), 2.0**62


@routine
def evaluate(k: Code, instructions: Words, count: Int, registers: Words) -> None:
    """Run a tape. Give 0, or 1 if a guard fails or a size overflows."""
    for index in k.range(0, count):
        words = instructions.after(index * INSTRUCTION_WORDS)
        op, a, b, c = words[0], *(registers[words[i]] for i in (2, 3, 4))
        result = k.variable(a * b + c)
        for is_sum in k.branches(op.equals(Op.MULTIPLY_ADD)):
            if is_sum:
                reach = abs(a.to(_FLOAT64) * b.to(_FLOAT64)) + abs(c.to(_FLOAT64))
                k.fail_if(reach > _TOO_LARGE)
                continue
            k.fail_if(op.equals(Op.NOT_NEGATIVE) & (a < 0))
            k.fail_if(op.equals(Op.EQUAL) & a.differs(b))
            k.fail_if(op.equals(Op.UNEQUAL) & a.equals(b))
            result.value = where(op.equals(Op.MINIMUM), a.at_most(b), a.at_least(b))
            with k.when(op.equals(Op.DIVIDE)):
                k.fail_if(b <= 0)
                result.value = a // b - where(a % b < 0, k.constant(1), 0)
        registers[words[1]] = result.value


@routine
def resize(k: Code, state: Words) -> None:
    """Apply the patches and fill the tables. Give 0, or 1 if the arena is too small.

    A patch is [address, base, two registers], and stores the sum of the last three. A table is
    given as [routine, table, words...]: see `tables`.
    """
    registers = Words(k, state[REGISTERS])
    k.fail_if(registers[state[NEEDED]] > state[CAPACITY])
    for index in k.range(0, state[PATCH_COUNT]):
        patch = Words(k, state[PATCHES]).after(index * 4)
        Words(k, patch[0])[0] = patch[1] + registers[patch[2]] + registers[patch[3]]
    for index in k.range(0, state[TABLE_COUNT]):
        entry = Words(k, Words(k, state[TABLES])[index])
        k.call(entry[0], entry[1], entry.after(2))
