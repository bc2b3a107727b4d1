"""Formats whose four bits choose from a table."""

from engine.inference.kernels.bitfields import Field, Nibbles, half_at
from engine.inference.kernels.codegen.values import F32, I16, I32, Pointer, vector, where
from engine.inference.kernels.formats.block import BlockFormat, Scales
from engine.inference.kernels.formats.small_blocks import Q8_0


class IQ4_NL(Q8_0):
    """float16 scale, 16 bytes of nibbles that choose among 16 signed values."""

    table = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

    def run(self, number: int) -> list[Field]:
        return [Nibbles(2)]


class IQ4_XS(IQ4_NL):
    """float16 factor, 8 six-bit scales as 2 bytes of pairs and 4 of nibbles, 8 × 16 bytes of nibbles as in IQ4_NL."""

    def run(self, number: int) -> list[Field]:
        return [Nibbles(8 + 16 * number)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        high = (blocks[0] + 2).view(I16).load().unsigned(I32).splat(8) >> range(0, 16, 2)
        low = (blocks[0] + 4).view(I32).load().splat(8) >> range(0, 32, 4)
        return ((low & 15 | (high & 3) << 4) - 32).to(F32) * half_at(blocks[0], 0), None


class MXFP4(BlockFormat):
    """An exponent byte, 16 bytes of four-bit floats. Their values are doubled here, so the scale is halved."""

    top, offset = 24, 12
    table = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

    def run(self, number: int) -> list[Field]:
        return [Nibbles(1)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        exponents = vector([block.load() for block in blocks]).unsigned(I32)
        return where(exponents > 1, exponents - 1 << 23, 0).view(F32), None  # the two denormal scales count as 0
