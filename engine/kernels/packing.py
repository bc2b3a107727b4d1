"""Prepares a matmul's input once for all matrices that read it.

For block formats the input is rounded to bytes with a scale for each group, as llama.cpp does. A packed row holds:

    values  [width]  int8
    scales  [group]  float32
    sums    [group]  float32: the sum of the group's rounded values, which the weights' minimums multiply

Float formats read their input as it is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.kernels.arrays import CACHE_LINE, Floats, round_up
from llmtop.engine.kernels.codegen.flow import loop
from llmtop.engine.kernels.codegen.kernel import Job, Work, kernel
from llmtop.engine.kernels.codegen.maths import fold, maximum, nearest
from llmtop.engine.kernels.codegen.target import FLOAT_MAGNITUDE, LARGEST_ACTIVATION
from llmtop.engine.kernels.codegen.values import F32, I8, I32, Pointer, where
from llmtop.engine.kernels.formats import BLOCK_FORMATS
from llmtop.engine.kernels.tape import Tape

SMALLEST_SCALE = 1e-37  # The reciprocal of a smaller one could overflow.


@dataclass(frozen=True)
class PackedRow:
    """The parts of one packed input, as a kernel sees them."""

    values: Pointer
    width: int
    group: int

    @property
    def scales(self) -> Pointer:
        return (self.values + self.width).view(F32)

    @property
    def sums(self) -> Pointer:
        return self.scales + self.width // self.group


@kernel
def pack_input(work: Work, x: Pointer, out: Pointer, *, width: int, group: int, each: int) -> None:
    """Round `each` rows of `x` for every token."""
    for row in loop(*work.share(work.tokens * each)):
        destination = PackedRow(out.row(row), width, group)
        for block in loop(0, width // group):
            floats = (x.row(row) + block * group).load(group)
            # Compared as integers, NaN is the largest magnitude, so it reaches the output through the scale.
            scale = fold(floats.view(I32) & FLOAT_MAGNITUDE, maximum).view(F32) / LARGEST_ACTIVATION
            rounded = nearest(floats * where(scale > SMALLEST_SCALE, 1 / scale, 0))
            (destination.values + block * group).store(rounded.to(I8))
            destination.scales[block] = scale
            destination.sums[block] = fold(rounded).to(F32) * scale


def packed(tape: Tape, x: Floats, kind: str, each: int = 1) -> tuple[NDArray[Any], list[Job]]:
    """Give `x` as weights of this kind read it, and the job that packs it unless an earlier matmul has done so.

    A row of `x` holds `each` inputs side by side. The result has a row for every input.
    """
    width = x.shape[1] // each
    inputs = x.reshape(-1, width) if each > 1 else x
    if kind not in BLOCK_FORMATS:
        return inputs, []

    group = BLOCK_FORMATS[kind].group
    key = "packed", width, group
    if key in tape.memo:
        source, result = tape.memo[key]
        if source is x:
            return result, []

    # Rows are whole cache lines, so that no two threads write to the same one.
    row_bytes = round_up(width + 2 * 4 * (width // group), CACHE_LINE)
    result = tape.buffer(str(key), (len(inputs), row_bytes), np.int8)
    tape.memo[key] = x, result
    job = pack_input(inputs, result, width=width, group=group, each=each)
    return result, [tape.by_rows(job, x)]
