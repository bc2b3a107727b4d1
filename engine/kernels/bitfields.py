"""Says where quants keep their bits in a block, and fetches them into a vector with one byte for each quant.

A quant is the small integer that stands for a weight, and a *run* is 32 quants in a row. A format describes a run as a
list of *fields*, each of which holds some bits of all 32. For example, run 3 of a Q5_K block has two fields:

    field                                     reads bytes   takes bits   gives
    Bits(offset=80, shift=4, size=4)          80 to 111     xxxx....     0000xxxx
    Bits(offset=16, shift=3, size=1, to=4)    16 to 47      ....y...     000y0000

`fetch` emits the loads, shifts and masks for one field. The fields ORed together give the quants, here 000yxxxx.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from llmtop.engine.kernels import avx2
from llmtop.engine.kernels.codegen.target import from_half, target
from llmtop.engine.kernels.codegen.values import I1, I8, I16, I32, Pointer, Value, join, vector, where

RUN = 32  # quants
AVX512_WORDS = 32  # 16-bit words in a vector


class Bits(NamedTuple):
    """A field of 32 bytes, one for each quant. It takes `size` bits from bit `shift` up, and moves them to bit `to`."""

    offset: int
    shift: int = 0
    size: int = 8
    to: int = 0


class Nibbles(NamedTuple):
    """A field of 16 bytes. Their low halves are quants 0 to 15, and their high halves are quants 16 to 31."""

    offset: int


class FifthBits(NamedTuple):
    """A field of 4 bytes. Its bit i is the fifth bit of quant i, which is worth 16."""

    offset: int


Field = Bits | Nibbles | FifthBits


def fetch(blocks: Sequence[Pointer], fields: Sequence[Field]) -> Value:
    """Load the same kind of field of one or two runs, as a vector with a byte for each quant."""
    sources = [block + field.offset for block, field in zip(blocks, fields, strict=True)]
    match fields[0]:
        case Nibbles():
            # The 16 bytes are taken twice, and the second copy is shifted down by a nibble.
            twice = reduce(join, (join(packed, packed) for packed in (source.load(RUN // 2) for source in sources)))
            shifts = [0, 0, 0, 0, 4, 4, 4, 4] * len(sources)  # one for each 32-bit word
            return (twice.view(I32) >> shifts).view(I8) & 0x0F
        case FifthBits() if target().is_avx2:
            return avx2.fifth_bits(sources[0])
        case FifthBits():
            bits = vector([source.view(I32).load() for source in sources]).view(I1)
            return where(bits, bits.unsigned(I8).like(16), 0)
        case Bits(_, _, size, to):
            # x86 cannot shift bytes. The mask removes what crosses over from a neighbour.
            words = reduce(join, (source.load(RUN) for source in sources)).view(I32)
            moves = [field.shift - to for field in fields if isinstance(field, Bits) for _ in range(RUN // 4)]
            right_shifts = [max(0, move) for move in moves]
            left_shifts = [max(0, -move) for move in moves]
            mask = ((1 << size) - 1) << to
            return (words >> right_shifts << left_shifts).view(I8) & mask


def halves_at(blocks: Sequence[Pointer], offset: int, block_bytes: int) -> Value:
    """Load the float16 at `offset` in each of up to eight neighbouring blocks, as a vector of float32."""
    if len(blocks) == 8 and target().is_avx2:
        return from_half(avx2.eight_words([block + offset for block in blocks]))
    if len(blocks) == 8 and target().lanes >= 16:
        return from_half(eight_words_by_permuting(blocks[0], offset, block_bytes))
    return from_half(vector([(block + offset).view(I16).load() for block in blocks]))


def eight_words_by_permuting(first_block: Pointer, offset: int, block_bytes: int) -> Value:
    """Gather a 16-bit word from each of eight blocks. AVX-512 picks words out of two vectors in one instruction.

    The two vectors cover a window of memory. They overlap if the window is short, so nothing past the blocks is read.
    """
    words = (first_block + offset).view(I16)
    stride = block_bytes // 2
    longest_window = 2 * AVX512_WORDS
    blocks_in_window = 8 if 7 * stride < longest_window else 4
    window = min(longest_window, blocks_in_window * stride - offset // 2)
    overlap = longest_window - window
    places = range(0, blocks_in_window * stride, stride)
    lanes = [place if place < AVX512_WORDS else place + overlap for place in places]

    starts = [words + block * stride for block in range(0, 8, blocks_in_window)]
    picked = []
    for start in starts:
        front = start.load(AVX512_WORDS)
        back = (start + (window - AVX512_WORDS)).load(AVX512_WORDS)
        picked.append(front.pick(lanes, back))
    return reduce(join, picked)


def half_at(block: Pointer, offset: int) -> Value:
    """Load the float16 at `offset` in a block, as float32."""
    return halves_at([block], offset, 0).lane(0)
