"""Prepares a matmul's input once for all matrices that read it.

For block formats the input is rounded to bytes with a scale for each group, as llama.cpp does. Tokens are interleaved
in tiles so that one vector holds the same inputs of many tokens. With a tile of one, that is plain order:

    values  [tile number][width / 4][token in tile][4]   int8, or [tile number][width][token in tile] float32
    scales  [tile number][group][token in tile]
    sums    the same shape: the sum of the group's rounded values, which the weights' minimums multiply
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.kernels.arrays import Floats
from engine.kernels.codegen.flow import loop
from engine.kernels.codegen.kernel import Job, Work, kernel
from engine.kernels.codegen.maths import ceil_div, fold, maximum, minimum, nearest
from engine.kernels.codegen.values import F32, I8, I32, Pointer, where
from engine.kernels.tape import CHUNKS_PER_THREAD, Tape


class Packed(NamedTuple):
    values: NDArray[Any]
    scales: Floats
    sums: Floats


@kernel
def pack_input(
    work: Work,
    x: Pointer,
    values: Pointer,
    scales: Pointer,
    sums: Pointer,
    *,
    width: int,
    group: int,
    tile: int,
    each: int,
) -> None:
    rows = work.tokens * each
    first, end = work.share(ceil_div(rows, tile))  # whole tiles, so that no two threads write to one cache line
    for token in loop(first * tile, minimum(end * tile, rows)):
        source, number, lane = x.row(token), token // tile, token % tile
        if not group:
            for column in loop(0, width):
                values.row(number)[column * tile + lane] = source[column]
            continue
        for block in loop(0, width // group):
            floats = (source + block * group).load(group)
            # Compared as integers, NaN is the largest magnitude, so it reaches the output through the scale.
            scale = fold(floats.view(I32) & 0x7FFFFFFF, maximum).view(F32) / 127
            rounded = nearest(floats * where(scale > 1e-37, 1 / scale, 0))
            fours = rounded.to(I8).view(I32)
            destination = values.row(number).view(I32) + block * (group // 4 * tile)
            if tile == 1:
                destination.store(fours)
            else:
                for four in range(group // 4):
                    destination[lane + four * tile] = fours.lane(four)
            scales.row(number)[block * tile + lane] = scale
            sums.row(number)[block * tile + lane] = fold(rounded).to(F32) * scale


def packed(tape: Tape, x: Floats, group: int, tile: int, each: int = 1) -> tuple[Packed, list[Job]]:
    """`x` in packed form, and the job that packs it unless an earlier matmul has. A group of 0 keeps floats.

    A row of `x` holds `each` inputs side by side.
    """
    width = x.shape[1] // each
    inputs = x.reshape(-1, width) if each > 1 else x
    if not group and tile == 1:
        return Packed(inputs, inputs, inputs), []
    key = "packed", width, group, tile
    if key in tape.memo and tape.memo[key][0] is x:
        return tape.memo[key][1], []
    tiles = -(-len(inputs) // tile)
    groups = width // (group or width)
    result = Packed(
        tape.buffer(f"{key} values", (tiles, width * tile), np.int8 if group else np.float32),
        *(tape.buffer(f"{key} {name}", (tiles, groups * tile)) for name in ("scales", "sums")),
    )
    tape.memo[key] = x, result
    job = pack_input(inputs, *result, width=width, group=group, tile=tile, each=each)
    return result, [job.split(min(len(x), tiles, CHUNKS_PER_THREAD * tape.plan.threads))]
