"""Formats whose four bits choose from a table."""

from llmtop.engine.kernels.bitfields import Field, Nibbles, half_at
from llmtop.engine.kernels.codegen.maths import MANTISSA_BITS
from llmtop.engine.kernels.codegen.values import F32, I16, I32, Pointer, vector, where
from llmtop.engine.kernels.formats.block import BlockFormat, Scales
from llmtop.engine.kernels.formats.k_quants import signed_scales
from llmtop.engine.kernels.formats.small_blocks import Q8_0


class IQ4_NL(Q8_0):
    """Each of 32 weights chooses among 16 unevenly spaced values.

        byte 0            2            18
             | scale: f16 | 32 nibbles |

    A weight is `scale * table[nibble]`.
    """

    table = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

    def run(self, number: int) -> list[Field]:
        return [Nibbles(offset=2)]


class IQ4_XS(IQ4_NL):
    """A block has 8 groups of 32 weights, which use the table of IQ4_NL.

        byte 0             2                        4                         8                136
             | factor: f16 | 8 high pairs of scales | 8 low nibbles of scales | 8 × 32 nibbles |

    A weight is `factor * (scale - 32) * table[nibble]`.
    """

    def run(self, number: int) -> list[Field]:
        return [Nibbles(offset=8 + 16 * number)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        high = (blocks[0] + 2).view(I16).load().unsigned(I32).splat(8) >> range(0, 16, 2)
        low = (blocks[0] + 4).view(I32).load().splat(8) >> range(0, 32, 4)
        return signed_scales(low, high) * half_at(blocks[0], 0), None


class MXFP4(BlockFormat):
    """Each of 32 weights is a four-bit float.

        byte 0          1            17
             | exponent | 32 nibbles |

    A weight is `2 ** (exponent - 127)` times ±0, 0.5, 1, 1.5, 2, 3, 4 or 6. The table doubles those to make integers of
    them, so the scale is halved.
    """

    max_quant = 24
    offset = 12
    table = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

    def run(self, number: int) -> list[Field]:
        return [Nibbles(offset=1)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        exponents = vector([block.load() for block in blocks]).unsigned(I32)
        # One less in a float32's exponent halves it. The two scales that would be denormal count as 0.
        return where(exponents > 1, (exponents - 1) << MANTISSA_BITS, 0).view(F32), None
