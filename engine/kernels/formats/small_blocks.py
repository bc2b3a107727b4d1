"""Formats with a scale for each block of 32 weights."""

from llmtop.engine.kernels.bitfields import Bits, Field, FifthBits, Nibbles, halves_at
from llmtop.engine.kernels.codegen.values import Pointer
from llmtop.engine.kernels.formats.block import BlockFormat, Scales


class Q8_0(BlockFormat):
    """Each weight takes a signed byte.

        byte 0            2                 34
             | scale: f16 | 32 signed bytes |

    A weight is `scale * byte`.
    """

    max_quant = 255
    offset = 128
    is_signed = True

    def run(self, number: int) -> list[Field]:
        return [Bits(offset=2)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        return halves_at(blocks, 0, self.block_bytes), None


class Q4_0(Q8_0):
    """Each weight takes four bits.

        byte 0            2            18
             | scale: f16 | 32 nibbles |

    A weight is `scale * (quant - 8)`.
    """

    max_quant = 15
    offset = 8
    is_signed = False

    def run(self, number: int) -> list[Field]:
        return [Nibbles(offset=2)]


class Q5_0(Q4_0):
    """Each weight takes five bits.

        byte 0            2               6            22
             | scale: f16 | 32 fifth bits | 32 nibbles |

    A weight is `scale * (quant - 16)`.
    """

    max_quant = 31
    offset = 16

    def run(self, number: int) -> list[Field]:
        return [Nibbles(offset=6), FifthBits(offset=2)]


class Q4_1(BlockFormat):
    """Each weight takes four bits, and the block has a minimum.

        byte 0            2              4            20
             | scale: f16 | minimum: f16 | 32 nibbles |

    A weight is `scale * quant + minimum`.
    """

    max_quant = 15

    def run(self, number: int) -> list[Field]:
        return [Nibbles(offset=4)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        return halves_at(blocks, 0, self.block_bytes), halves_at(blocks, 2, self.block_bytes)


class Q5_1(Q4_1):
    """Each weight takes five bits, and the block has a minimum.

        byte 0            2              4               8            24
             | scale: f16 | minimum: f16 | 32 fifth bits | 32 nibbles |

    A weight is `scale * quant + minimum`.
    """

    max_quant = 31

    def run(self, number: int) -> list[Field]:
        return [Nibbles(offset=8), FifthBits(offset=4)]
