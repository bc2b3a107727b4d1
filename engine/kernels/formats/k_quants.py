"""The K-quants: blocks of 256 weights, whose groups have scales that are quantized too.

A float16 factor turns a block's small integer scales into real ones. Several runs share each stretch of 32 bytes, and
byte i of the stretch holds bits of quant i of each. These are the three ways in which a byte is shared:

    bit           7   6   5   4   3   2   1   0
    nibbles     |     run 1     |     run 0     |    The next 32 bytes hold runs 2 and 3.
    pairs       | run 3 | run 2 | run 1 | run 0 |    The next 32 bytes hold runs 4 to 7.
    single bits | 7 | 6 | 5 | 4 | 3 | 2 | 1 | 0 |
"""

from llmtop.engine.kernels.bitfields import RUN, Bits, Field, half_at
from llmtop.engine.kernels.codegen.target import from_half
from llmtop.engine.kernels.codegen.values import F32, I8, I16, I32, Pointer, Value, vector
from llmtop.engine.kernels.formats.block import BlockFormat, Scales


def signed_scales(low: Value, high: Value) -> Value:
    """Make scales from -32 to 31 out of the lowest four bits of `low` and the lowest two of `high`."""
    six_bits = (low & 0x0F) | ((high & 0x03) << 4)
    return (six_bits - 32).to(F32)


class Q4_K(BlockFormat):
    """A block has 8 groups of 32 four-bit quants.

        byte 0             2                 4                     16            144
             | factor: f16 | min_factor: f16 | scales and minimums | 256 nibbles |

    A weight is `factor * scale * quant - min_factor * minimum`. Scales and minimums have six bits. Those of groups 4 to
    7 keep their top two bits in the spare bits of groups 0 to 3. For i from 0 to 3:

        bit            7        6        5     4     3     2     1     0
        byte 4 + i   | top of scale 4+i |            scale i               |
        byte 8 + i   | top of min 4+i   |            minimum i             |
        byte 12 + i  |    rest of minimum 4+i     |   rest of scale 4+i    |
    """

    max_quant = 15

    def run(self, number: int) -> list[Field]:
        stretch, nibble = divmod(number, 2)
        return [Bits(offset=16 + RUN * stretch, shift=4 * nibble, size=4)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        (block,) = blocks
        words = (block + 4).view(I32)  # The masks below work on a word's four bytes at once.

        def six_bits(first_four: Value, last_nibbles: Value) -> Value:
            last_four = (last_nibbles & 0x0F0F0F0F) | ((first_four >> 2) & 0x30303030)
            return vector([first_four & 0x3F3F3F3F, last_four]).view(I8).unsigned(I32).to(F32)

        factors = from_half(block.view(I16).load(2))
        scales = six_bits(words[0], words[2]) * factors.lane(0)
        minimums = six_bits(words[1], words[2] >> 4) * -factors.lane(1)
        return scales, minimums


class Q5_K(Q4_K):
    """This is Q4_K with a fifth bit for each quant.

        byte 0             2                 4                     16               48            176
             | factor: f16 | min_factor: f16 | scales and minimums | 256 fifth bits | 256 nibbles |

    The scales and minimums are packed in the same way.
    """

    max_quant = 31

    def run(self, number: int) -> list[Field]:
        stretch, nibble = divmod(number, 2)
        low = Bits(offset=48 + RUN * stretch, shift=4 * nibble, size=4)
        high = Bits(offset=16, shift=number, size=1, to=4)
        return [low, high]


class Q6_K(BlockFormat):
    """A block has 16 groups of 16 six-bit quants.

        byte 0                 128              192                208           210
             | 256 low nibbles | 256 high pairs | 16 signed scales | factor: f16 |

    A weight is `factor * scale * (quant - 32)`. Unlike in Q4_K, runs 0 and 2 share the first 32 bytes of nibbles, and
    runs 1 and 3 the next. Runs 4 to 7 follow in the same way.
    """

    max_quant = 63
    offset = 32
    group = 16

    def run(self, number: int) -> list[Field]:
        half, quarter = divmod(number, 4)
        nibble, stretch = divmod(quarter, 2)
        low = Bits(offset=64 * half + RUN * stretch, shift=4 * nibble, size=4)
        high = Bits(offset=128 + RUN * half, shift=2 * quarter, size=2, to=4)
        return [low, high]

    def scales(self, blocks: list[Pointer]) -> Scales:
        (block,) = blocks
        return (block + 192).load(16).to(I32).to(F32) * half_at(block, 208), None


class Q2_K(BlockFormat):
    """A block has 16 groups of 16 two-bit quants.

        byte 0                        16          80            82                84
             | 16 scales and minimums | 256 pairs | factor: f16 | min_factor: f16 |

    A weight is `factor * scale * quant - min_factor * minimum`. A group's scale is the low nibble of its byte, and its
    minimum is the high nibble.
    """

    max_quant = 3
    group = 16

    def run(self, number: int) -> list[Field]:
        stretch, pair = divmod(number, 4)
        return [Bits(offset=16 + RUN * stretch, shift=2 * pair, size=2)]

    def scales(self, blocks: list[Pointer]) -> Scales:
        (block,) = blocks
        both = block.load(16).unsigned(I32)
        scales = (both & 0x0F).to(F32) * half_at(block, 80)
        minimums = (both >> 4).to(F32) * -half_at(block, 82)
        return scales, minimums


class Q3_K(BlockFormat):
    """A block has 16 groups of 16 three-bit quants.

        byte 0                32              96                         104                       108           110
             | 256 third bits | 256 low pairs | 16 low nibbles of scales | 16 high pairs of scales | factor: f16 |

    A weight is `factor * (scale - 32) * (quant - 4)`.
    """

    max_quant = 7
    offset = 4
    group = 16

    def run(self, number: int) -> list[Field]:
        stretch, pair = divmod(number, 4)
        low = Bits(offset=32 + RUN * stretch, shift=2 * pair, size=2)
        high = Bits(offset=0, shift=number, size=1, to=2)
        return [low, high]

    def scales(self, blocks: list[Pointer]) -> Scales:
        (block,) = blocks
        groups = range(16)
        low = (block + 96).load(8).pick(group % 8 for group in groups).unsigned(I32)
        low >>= [4 * (group // 8) for group in groups]
        high = (block + 104).load(4).pick(group % 4 for group in groups).unsigned(I32)
        high >>= [2 * (group // 4) for group in groups]
        return signed_scales(low, high) * half_at(block, 108), None
