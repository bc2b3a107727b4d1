"""Where a run of 32 quants keeps its bits, and how to fetch those of several runs into one vector of bytes."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from engine.inference.kernels import avx2
from engine.inference.kernels.codegen.target import from_half, target
from engine.inference.kernels.codegen.values import I1, I8, I16, I32, Pointer, Value, join, vector, where

RUN = 32


class Bits(NamedTuple):
    """Of each of 32 bytes, `size` bits at `shift`, moved to bit `to`."""

    offset: int
    shift: int = 0
    size: int = 8
    to: int = 0


class Nibbles(NamedTuple):
    """16 bytes: their low halves are quants 0 to 15, their high halves 16 to 31."""

    offset: int


class FifthBits(NamedTuple):
    """4 bytes, with a bit for each quant."""

    offset: int


Field = Bits | Nibbles | FifthBits


def fetch(blocks: Sequence[Pointer], fields: Sequence[Field]) -> Value:
    """One field of each of one or two runs."""
    sources = [block + field.offset for block, field in zip(blocks, fields, strict=True)]
    match fields[0]:
        case Nibbles():
            twice = reduce(join, (join(packed, packed) for packed in (source.load(16) for source in sources)))
            return (twice.view(I32) >> [0, 0, 0, 0, 4, 4, 4, 4] * len(sources)).view(I8) & 15
        case FifthBits() if target().is_avx2:
            return avx2.fifth_bits(sources[0])
        case FifthBits():
            bits = vector([source.view(I32).load() for source in sources]).view(I1)
            return where(bits, bits.unsigned(I8).like(16), 0)
        case Bits(_, _, size, to):
            # x86 cannot shift bytes. The mask removes what crosses over from a neighbour.
            words = reduce(join, (source.load(RUN) for source in sources)).view(I32)
            moves = [field.shift - to for field in fields if isinstance(field, Bits) for _ in range(RUN // 4)]
            moved = words >> [max(0, move) for move in moves] << [max(0, -move) for move in moves]
            return moved.view(I8) & ((1 << size) - 1) << to


def halves_at(blocks: Sequence[Pointer], offset: int, block_bytes: int) -> Value:
    """One float16 of each of some neighbouring blocks."""
    if target().is_avx2 and len(blocks) == 8:
        return from_half(avx2.eight_words([block + offset for block in blocks]))
    if target().lanes < 16 or len(blocks) < 8:
        return from_half(vector([(block + offset).view(I16).load() for block in blocks]))
    # AVX-512 picks words out of two whole vectors in one instruction.
    stride, words = block_bytes // 2, (blocks[0] + offset).view(I16)
    count = 8 if 7 * stride < 64 else 4
    length = min(64, count * stride - offset // 2)
    starts = [words + first * stride for first in range(0, 8, count)]
    places = [place if place < 32 else place + 64 - length for place in range(0, count * stride, stride)]
    return from_half(reduce(join, (start.load(32).pick(places, (start + (length - 32)).load(32)) for start in starts)))


def half_at(block: Pointer, offset: int) -> Value:
    return halves_at([block], offset, 0).lane(0)
