"""Formats with blocks of 256 weights, whose groups have quantized scales."""

from engine.inference.kernels.bitfields import RUN, Bits, Field, half_at
from engine.inference.kernels.codegen.target import from_half
from engine.inference.kernels.codegen.values import F32, I8, I16, I32, Pointer, Value, vector
from engine.inference.kernels.formats.block import BlockFormat, Scales


class Q4_K(BlockFormat):
    """float16 factors for scales and minimums, 8 six-bit scales and minimums in 12 bytes, 4 × 32 bytes of nibbles."""

    top = 15

    def run(self, number: int) -> list[Field]:
        return [Bits(16 + RUN * (number // 2), 4 * (number % 2), 4)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        (block,) = blocks
        words = (block + 4).view(I32)

        def six_bits(first_four: Value, last_nibbles: Value) -> Value:
            # The last four keep their top two bits in the spare bits of the first four.
            last_four = last_nibbles & 0x0F0F0F0F | first_four >> 2 & 0x30303030
            return vector([first_four & 0x3F3F3F3F, last_four]).view(I8).unsigned(I32).to(F32)

        factors = from_half(block.view(I16).load(2))
        return six_bits(words[0], words[2]) * factors.lane(0), six_bits(words[1], words[2] >> 4) * -factors.lane(1)


class Q5_K(Q4_K):
    """As Q4_K, with 32 bytes of fifth bits before the nibbles."""

    top = 31

    def run(self, number: int) -> list[Field]:
        return [Bits(48 + RUN * (number // 2), 4 * (number % 2), 4), Bits(16, number, 1, to=4)]


class Q6_K(BlockFormat):
    """128 bytes of nibbles, 64 bytes of top bit pairs, 16 signed scales, float16 factor."""

    top, offset, group = 63, 32, 16

    def run(self, number: int) -> list[Field]:
        half, quarter = divmod(number, 4)
        low = Bits(64 * half + RUN * (quarter % 2), 4 * (quarter // 2), 4)
        return [low, Bits(128 + RUN * half, 2 * quarter, 2, to=4)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        return (blocks[0] + 192).load(16).to(I32).to(F32) * half_at(blocks[0], 208), None


class Q2_K(BlockFormat):
    """16 bytes of a four-bit scale and minimum each, 2 × 32 bytes of bit pairs, float16 factors for both."""

    top, group = 3, 16

    def run(self, number: int) -> list[Field]:
        return [Bits(16 + RUN * (number // 4), 2 * (number % 4), 2)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        both = blocks[0].load(16).unsigned(I32)
        return (both & 15).to(F32) * half_at(blocks[0], 80), (both >> 4).to(F32) * -half_at(blocks[0], 82)


class Q3_K(BlockFormat):
    """32 bytes of third bits, 2 × 32 bytes of bit pairs, 16 six-bit scales as nibbles and pairs, float16 factor."""

    top, offset, group = 7, 4, 16

    def run(self, number: int) -> list[Field]:
        return [Bits(32 + RUN * (number // 4), 2 * (number % 4), 2), Bits(0, number, 1, to=2)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        low = (blocks[0] + 96).load(8).pick(n % 8 for n in range(16)).unsigned(I32) >> [n // 8 * 4 for n in range(16)]
        high = (blocks[0] + 104).load(4).pick(n % 4 for n in range(16)).unsigned(I32) >> [n // 4 * 2 for n in range(16)]
        return ((low & 15 | (high & 3) << 4) - 32).to(F32) * half_at(blocks[0], 108), None
