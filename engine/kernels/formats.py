"""Weight formats, each described once. Every matrix kernel is generated from these descriptions.

A block format stores `weight = scale * (quant - offset) + minimum`, with a scale and perhaps a minimum for each group
of weights. It says how to get 32 quants (a run) as bytes, and how to get the scales of up to 256 weights (a span).
"""

from collections.abc import Iterator
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from engine.kernels.codegen.flow import strides
from engine.kernels.codegen.target import ByteDot, from_half, look_up
from engine.kernels.codegen.values import F32, I1, I8, I16, I32, Pointer, Value, join, vector, where

RUN, SPAN = 32, 256
Scales = tuple[Value, Value | None]  # scales, minimums


@dataclass(frozen=True)
class Span:
    start: Value  # in weights, from the beginning of the row
    source: Pointer
    size: int  # in bytes
    runs: Iterator[Value]  # ready for ByteDot
    scales: Value
    minimums: Value | None  # the offset is folded into them


class BlockFormat:
    top: int  # the largest quant
    offset = 0
    group = 32

    def __init__(self) -> None:
        self.block_weights, self.block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type(self).__name__]]

    def run(self, block: Pointer, number: int) -> Value:
        raise NotImplementedError

    def scales(self, blocks: list[Pointer]) -> Scales:
        raise NotImplementedError

    def spans(self, row: Pointer, width: int) -> Iterator[Span]:
        flip = 128 if ByteDot.centred(self.top) else 0
        for start, length in strides(width, SPAN):
            source = row + start // SPAN * (SPAN // self.block_weights * self.block_bytes)
            blocks = [source + number * self.block_bytes for number in range(length // self.block_weights)]
            scales, minimums = self.scales(blocks)
            if self.offset != flip:
                minimums = scales * (flip - self.offset)
            runs = (self.run(b, number) ^ flip for b in blocks for number in range(self.block_weights // RUN))
            yield Span(start, source, len(blocks) * self.block_bytes, runs, scales, minimums)


def halves_at(blocks: list[Pointer], offset: int) -> Value:
    """One float16 of each block."""
    return from_half(vector([(block + offset).view(I16).load() for block in blocks]))


def half_at(block: Pointer, offset: int) -> Value:
    return halves_at([block], offset).lane(0)


def nibbles(source: Pointer) -> Value:
    """16 bytes: their low halves are quants 0 to 15, their high halves 16 to 31."""
    packed = source.load(16)
    return (join(packed, packed).view(I32) >> [0, 0, 0, 0, 4, 4, 4, 4]).view(I8) & 15


def fifth_bits(source: Pointer) -> Value:
    bits = source.view(I32).load().view(I1)
    return where(bits, bits.unsigned(I8).like(16), 0)


def field(source: Pointer, shift: int, bits: int, to: int = 0) -> Value:
    """From each of 32 bytes, `bits` bits at `shift`, moved to bit `to`."""
    words = source.load(RUN).view(I16)  # x86 cannot shift bytes, and the mask removes what crosses over
    return (words >> shift - to if shift >= to else words << to - shift).view(I8) & ((1 << bits) - 1) << to


class Q8_0(BlockFormat):
    """float16 scale, 32 signed bytes."""

    top, offset = 255, 128

    def run(self, block: Pointer, number: int) -> Value:
        return (block + 2).load(RUN) ^ 128

    def scales(self, blocks: list[Pointer]) -> Scales:
        return halves_at(blocks, 0), None


class Q4_0(Q8_0):
    """float16 scale, 16 bytes of nibbles."""

    top, offset = 15, 8

    def run(self, block: Pointer, number: int) -> Value:
        return nibbles(block + 2)


class Q5_0(Q8_0):
    """float16 scale, 32 fifth bits, 16 bytes of nibbles."""

    top, offset = 31, 16

    def run(self, block: Pointer, number: int) -> Value:
        return nibbles(block + 6) | fifth_bits(block + 2)


class Q4_1(BlockFormat):
    """float16 scale and minimum, 16 bytes of nibbles."""

    top = 15

    def run(self, block: Pointer, number: int) -> Value:
        return nibbles(block + 4)

    def scales(self, blocks: list[Pointer]) -> Scales:
        return halves_at(blocks, 0), halves_at(blocks, 2)


class Q5_1(Q4_1):
    """float16 scale and minimum, 32 fifth bits, 16 bytes of nibbles."""

    top = 31

    def run(self, block: Pointer, number: int) -> Value:
        return nibbles(block + 8) | fifth_bits(block + 4)


class Q4_K(BlockFormat):
    """float16 factors for scales and minimums, 8 six-bit scales and minimums in 12 bytes, 4 × 32 bytes of nibbles."""

    top = 15

    def run(self, block: Pointer, number: int) -> Value:
        return field(block + 16 + RUN * (number // 2), 4 * (number % 2), 4)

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

    def run(self, block: Pointer, number: int) -> Value:
        return super().run(block + 32, number) | field(block + 16, number, 1, to=4)


class Q6_K(BlockFormat):
    """128 bytes of nibbles, 64 bytes of top bit pairs, 16 signed scales, float16 factor."""

    top, offset, group = 63, 32, 16

    def run(self, block: Pointer, number: int) -> Value:
        half, quarter = divmod(number, 4)
        low = field(block + 64 * half + RUN * (quarter % 2), 4 * (quarter // 2), 4)
        return low | field(block + 128 + RUN * half, 2 * quarter, 2, to=4)

    def scales(self, blocks: list[Pointer]) -> Scales:
        return (blocks[0] + 192).load(16).to(I32).to(F32) * half_at(blocks[0], 208), None


class Q2_K(BlockFormat):
    """16 bytes of a four-bit scale and minimum each, 2 × 32 bytes of bit pairs, float16 factors for both."""

    top, group = 3, 16

    def run(self, block: Pointer, number: int) -> Value:
        return field(block + 16 + RUN * (number // 4), 2 * (number % 4), 2)

    def scales(self, blocks: list[Pointer]) -> Scales:
        both = blocks[0].load(16).unsigned(I32)
        return (both & 15).to(F32) * half_at(blocks[0], 80), (both >> 4).to(F32) * -half_at(blocks[0], 82)


class Q3_K(BlockFormat):
    """32 bytes of third bits, 2 × 32 bytes of bit pairs, 16 six-bit scales as nibbles and pairs, float16 factor."""

    top, offset, group = 7, 4, 16

    def run(self, block: Pointer, number: int) -> Value:
        return field(block + 32 + RUN * (number // 4), 2 * (number % 4), 2) | field(block, number, 1, to=2)

    def scales(self, blocks: list[Pointer]) -> Scales:
        low = (blocks[0] + 96).load(8).pick(n % 8 for n in range(16)).unsigned(I32) >> [n // 8 * 4 for n in range(16)]
        high = (blocks[0] + 104).load(4).pick(n % 4 for n in range(16)).unsigned(I32) >> [n // 4 * 2 for n in range(16)]
        return ((low & 15 | (high & 3) << 4) - 32).to(F32) * half_at(blocks[0], 108), None


class IQ4_NL(Q8_0):
    """float16 scale, 16 bytes of nibbles that choose among 16 signed values."""

    values = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

    def run(self, block: Pointer, number: int) -> Value:
        return look_up(list(self.values), nibbles(block + 2)) ^ 128


class IQ4_XS(IQ4_NL):
    """float16 factor, 8 six-bit scales as 2 bytes of pairs and 4 of nibbles, 8 × 16 bytes of nibbles as in IQ4_NL."""

    def run(self, block: Pointer, number: int) -> Value:
        return super().run(block + 6 + 16 * number, 0)

    def scales(self, blocks: list[Pointer]) -> Scales:
        high = (blocks[0] + 2).view(I16).load().unsigned(I32).splat(8) >> range(0, 16, 2)
        low = (blocks[0] + 4).view(I32).load().splat(8) >> range(0, 32, 4)
        return ((low & 15 | (high & 3) << 4) - 32).to(F32) * half_at(blocks[0], 0), None


class MXFP4(BlockFormat):
    """An exponent byte, 16 bytes of four-bit floats. Their values are doubled here, so the scale is halved."""

    top, offset = 24, 12

    def run(self, block: Pointer, number: int) -> Value:
        return look_up([12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)], nibbles(block + 1))

    def scales(self, blocks: list[Pointer]) -> Scales:
        exponents = vector([block.load() for block in blocks]).unsigned(I32)
        return where(exponents > 1, exponents - 1 << 23, 0).view(F32), None  # the two denormal scales count as 0


KINDS = (Q8_0, Q4_0, Q5_0, Q4_1, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4)
BLOCK_FORMATS = {kind.__name__: kind() for kind in KINDS}
FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


def load_weights(kind: str, row: Pointer, start: Value | int, lanes: int) -> Value:
    """Weights of one of the float formats, as float32."""
    if kind == "F32":
        return (row.view(F32) + start).load(lanes)
    bits = (row.view(I16) + start).load(lanes)
    return from_half(bits) if kind == "F16" else (bits.unsigned(I32) << 16).view(F32)


def dequantize_row(kind: str, row: Pointer, width: int) -> Iterator[tuple[Value, Value]]:
    """The row's weights as (offset, float32 vector)."""
    if kind in FLOAT_BYTES:
        for start, lanes in strides(width, RUN):
            yield start, load_weights(kind, row, start, lanes)
        return
    layout = BLOCK_FORMATS[kind]
    for span in layout.spans(row, width):
        for number, quants in enumerate(span.runs):
            groups = [(number * RUN + lane) // layout.group for lane in range(RUN)]
            wide = quants.to(I32) if ByteDot.centred(layout.top) else quants.unsigned(I32)
            weights = wide.to(F32) * span.scales.pick(groups)
            yield span.start + number * RUN, weights if span.minimums is None else weights + span.minimums.pick(groups)


def has_kernels(kind: str) -> bool:
    return kind in BLOCK_FORMATS or kind in FLOAT_BYTES
