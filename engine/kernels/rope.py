"""Rotary position embedding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.kernels.arrays import Floats
from engine.kernels.codegen.flow import loop, strides
from engine.kernels.codegen.kernel import Work, kernel
from engine.kernels.codegen.target import target
from engine.kernels.codegen.values import Pointer, Value
from engine.kernels.tape import Tape, streaming


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray[np.float64]  # radians a position, for each pair that turns; the rest of a head stays
    interleaved: bool  # pairs are neighbours, or else half the turning part apart
    magnitude: float = 1.0


def angles(tape: Tape, rope: Rope) -> Floats:
    """[token][cos, sin][pair] for the positions of a step. All layers with this rope share them."""
    if rope not in tape.memo:
        table = tape.memo[rope] = tape.buffer(f"angles {id(rope)}", (tape.rows, 2, len(rope.frequencies)))
        phases, steps = np.array([[np.pi / 2], [0]]), np.arange(tape.rows)[:, None, None]

        def reference(position: int, tokens: int) -> None:
            table[:tokens] = np.sin((position + steps[:tokens]) * rope.frequencies + phases) * rope.magnitude

        tape.add("rope", table, reference, [], streaming(table[0].size, 1, 3))
    shared: Floats = tape.memo[rope]
    return shared


@kernel
def turn_pairs(
    work: Work, x: Pointer, table: Pointer, heads: Value, *, size: int, pairs: int, interleaved: bool
) -> None:
    for token in work.my_tokens():
        for start, lanes in strides(pairs, target().lanes):
            cos, sin = (table.row(token) + start).load(lanes), (table.row(token) + pairs + start).load(lanes)
            for head in loop(0, heads):
                first = x.row(token) + head * size + (start * 2 if interleaved else start)
                if interleaved:
                    both = first.load(2 * lanes)
                    a, b = both.pick(range(0, 2 * lanes, 2)), both.pick(range(1, 2 * lanes, 2))
                    order = (lane // 2 + lane % 2 * lanes for lane in range(2 * lanes))
                    first.store((a * cos - b * sin).pick(order, a * sin + b * cos))
                else:
                    a, b = first.load(lanes), (first + pairs).load(lanes)
                    first.store(a * cos - b * sin)
                    (first + pairs).store(a * sin + b * cos)


def rotate(tape: Tape, x: Floats, heads: int, rope: Rope) -> Floats:
    out, table = x[...], angles(tape, rope)
    size, pairs = x.shape[1] // heads, len(rope.frequencies)
    firsts = slice(0, 2 * pairs, 2) if rope.interleaved else slice(0, pairs)
    seconds = slice(1, 2 * pairs, 2) if rope.interleaved else slice(pairs, 2 * pairs)

    def reference(_position: int, tokens: int) -> None:
        by_head, cos, sin = x[:tokens].reshape(tokens, heads, size), table[:tokens, :1], table[:tokens, 1:]
        a, b = by_head[..., firsts], by_head[..., seconds]
        by_head[..., firsts], by_head[..., seconds] = a * cos - b * sin, a * sin + b * cos

    job = tape.by_rows(turn_pairs(x, table, heads, size=size, pairs=pairs, interleaved=rope.interleaved), x)
    tape.add("rope", out, reference, [job], streaming(2 * pairs * heads, 2, 3))
    return out
