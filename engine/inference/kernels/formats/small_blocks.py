"""Formats with a scale for each block of 32 weights."""

from engine.inference.kernels.bitfields import Bits, Field, FifthBits, Nibbles, halves_at
from engine.inference.kernels.codegen.values import Pointer
from engine.inference.kernels.formats.block import BlockFormat, Scales


class Q8_0(BlockFormat):
    """float16 scale, 32 signed bytes."""

    top, offset, is_signed = 255, 128, True

    def run(self, number: int) -> list[Field]:
        return [Bits(2)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        return halves_at(blocks, 0, self.block_bytes), None


class Q4_0(Q8_0):
    """float16 scale, 16 bytes of nibbles."""

    top, offset, is_signed = 15, 8, False

    def run(self, number: int) -> list[Field]:
        return [Nibbles(2)]


class Q5_0(Q4_0):
    """float16 scale, 32 fifth bits, 16 bytes of nibbles."""

    top, offset = 31, 16

    def run(self, number: int) -> list[Field]:
        return [Nibbles(6), FifthBits(2)]


class Q4_1(BlockFormat):
    """float16 scale and minimum, 16 bytes of nibbles."""

    top = 15

    def run(self, number: int) -> list[Field]:
        return [Nibbles(4)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        return halves_at(blocks, 0, self.block_bytes), halves_at(blocks, 2, self.block_bytes)


class Q5_1(Q4_1):
    """float16 scale and minimum, 32 fifth bits, 16 bytes of nibbles."""

    top = 31

    def run(self, number: int) -> list[Field]:
        return [Nibbles(8), FifthBits(4)]
