"""Rotary position embedding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.flow import loop, strides
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.maths import sine
from llmtop.engine.kernels.codegen.target import target
from llmtop.engine.kernels.codegen.values import I32, Pointer, Value
from llmtop.engine.kernels.tape import Tape, streaming

QUARTER_TURN = 1 << 30  # in the unit of `sine`, which gives the cosine this much later


@dataclass(frozen=True, eq=False)
class Rope:
    """The settings of a rotary position embedding."""

    frequencies: NDArray[np.float64]  # radians a position, for each pair that turns; the rest of a head stays
    interleaved: bool  # pairs are neighbours, or else half the turning part apart
    magnitude: float = 1.0
    growth: float = 0.0  # the magnitude is multiplied by 1 + growth × ln(1 + position // growth_period)
    growth_period: int = 0


@kernel
def fill_angles(work: Work, turns: Pointer, magnitudes: Pointer, period: Value, table: Pointer, *, pairs: int) -> None:
    """Write the cosine and sine of each pair's angle at each of the step's positions.

    `turns` are frequencies as 64-bit fractions of a turn. Their products wrap, so a far position is as exact as a near
    one.
    """
    for token in work.my_tokens():
        position = work.position + token
        for start, lanes in strides(pairs, target().lanes):
            phase = (((turns + start).load(lanes) * position) >> 32).to(I32)
            (table.row(token) + start).store(sine(phase + QUARTER_TURN) * magnitudes[position // period])
            (table.row(token) + pairs + start).store(sine(phase) * magnitudes[position // period])


def angles(tape: Tape, rope: Rope) -> Floats:
    """Give the table [token][cos, sin][pair] for a step's positions. All layers with this rope share it."""
    if rope not in tape.memo:
        table = tape.memo[rope] = tape.buffer(f"angles {len(tape.memo)}", (tape.rows, 2, len(rope.frequencies)))
        period = rope.growth_period or tape.plan.context
        magnitudes = rope.magnitude * (1 + rope.growth * np.log1p(np.arange(tape.plan.context // period + 1)))

        def reference(position: int, tokens: int) -> None:
            positions = np.arange(position, position + tokens)[:, None, None]
            table[:tokens] = np.sin(positions * rope.frequencies + [[np.pi / 2], [0]]) * magnitudes[positions // period]

        # A whole turn is 2⁶⁴. The last doubling is a shift, because a float that large does not fit an int64.
        turns = (rope.frequencies / (2 * np.pi) % 1 * 2**63).astype(np.int64) << 1
        job = fill_angles(turns, magnitudes.astype(np.float32), period, table, pairs=len(turns))
        tape.add("rope", table, reference, [tape.by_rows(job, table)], streaming(table[0].size, arrays=1, flops_each=3))
    shared: Floats = tape.memo[rope]
    return shared


@kernel
def turn_pairs(
    work: Work, x: Pointer, table: Pointer, heads: Value, *, size: int, pairs: int, interleaved: bool
) -> None:
    """Rotate each pair (a, b) of each head by its angle in `table`."""
    for token in work.my_tokens():
        for start, lanes in strides(pairs, target().lanes):
            cos = (table.row(token) + start).load(lanes)
            sin = (table.row(token) + pairs + start).load(lanes)
            for head in loop(0, heads):
                first = x.row(token) + head * size + (start * 2 if interleaved else start)
                if interleaved:
                    both = first.load(2 * lanes)
                    a = both.pick(range(0, 2 * lanes, 2))
                    b = both.pick(range(1, 2 * lanes, 2))
                    order = (lane // 2 + lane % 2 * lanes for lane in range(2 * lanes))
                    first.store((a * cos - b * sin).pick(order, a * sin + b * cos))
                else:
                    a, b = first.load(lanes), (first + pairs).load(lanes)
                    first.store(a * cos - b * sin)
                    (first + pairs).store(a * sin + b * cos)


def rotate(tape: Tape, x: Floats, heads: int, rope: Rope) -> Floats:
    """Apply rope to each head of `x`, in place."""
    out = x[...]
    table = angles(tape, rope)
    size = x.shape[1] // heads
    pairs = len(rope.frequencies)
    firsts = slice(0, 2 * pairs, 2) if rope.interleaved else slice(0, pairs)
    seconds = slice(1, 2 * pairs, 2) if rope.interleaved else slice(pairs, 2 * pairs)

    def reference(_position: int, tokens: int) -> None:
        by_head = x[:tokens].reshape(tokens, heads, size)
        cos = table[:tokens, :1]
        sin = table[:tokens, 1:]
        a, b = by_head[..., firsts].copy(), by_head[..., seconds].copy()  # both are overwritten
        by_head[..., firsts] = a * cos - b * sin
        by_head[..., seconds] = a * sin + b * cos

    job = tape.by_rows(turn_pairs(x, table, heads, size=size, pairs=pairs, interleaved=rope.interleaved), x)
    tape.add("rope", out, reference, [job], streaming(2 * pairs * heads, arrays=2, flops_each=3))
    return out
