"""Weight formats, each described once. Every matrix kernel is generated from these descriptions.

A block format stores `weight = scale * (quant - offset) + minimum`, with a scale and perhaps a minimum for each group
of weights. It says where the bits of 32 quants (a run) lie, and how to get the scales of up to 256 weights (a span).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from engine.kernels.bitfields import RUN, Bits, Field, FifthBits, Nibbles, fetch, half_at, halves_at
from engine.kernels.codegen.flow import strides
from engine.kernels.codegen.target import ByteDot, from_half, look_up, target
from engine.kernels.codegen.values import F32, I8, I16, I32, Pointer, Value, vector, where

SPAN = 256
Scales = tuple[Value, Value | None]  # scales, minimums


@dataclass(frozen=True)
class Span:
    start: Value  # in weights, from the beginning of the row
    source: Pointer
    size: int  # in bytes
    runs: Iterator[tuple[int, Value]]  # the offset in the span, and the quants of one or more runs, ready for ByteDot
    scales: Value
    minimums: Value | None  # the offset is folded into them


class BlockFormat:
    top: int  # the largest quant
    offset = 0
    group = 32
    is_signed = False  # its bits or its table give a quant less 128
    table: tuple[int, ...] = ()  # that the bits choose from

    def __init__(self) -> None:
        self.block_weights, self.block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type(self).__name__]]

    def run(self, number: int) -> list[Field]:
        raise NotImplementedError

    def scales(self, blocks: list[Pointer]) -> Scales:
        raise NotImplementedError

    def quants(self, blocks: list[Pointer]) -> Iterator[tuple[int, Value]]:
        together = 4 * target().lanes // RUN  # as many runs as a vector holds
        runs = [(block, self.run(number)) for block in blocks for number in range(self.block_weights // RUN)]
        for first in range(0, len(runs), together):
            sources, fields = zip(*runs[first : first + together], strict=True)
            bits = reduce(Value.__or__, (fetch(sources, alike) for alike in zip(*fields, strict=True)))
            bits = look_up(self.table, bits) if self.table else bits
            yield first * RUN, bits if self.is_signed == ByteDot.centred(self.top) else bits ^ 128

    def spans(self, row: Pointer, width: int) -> Iterator[Span]:
        flip = 128 if ByteDot.centred(self.top) else 0
        for start, length in strides(width, SPAN):
            source = row + start // SPAN * (SPAN // self.block_weights * self.block_bytes)
            blocks = [source + number * self.block_bytes for number in range(length // self.block_weights)]
            scales, minimums = self.scales(blocks)
            if self.offset != flip:
                minimums = scales * (flip - self.offset)
            yield Span(start, source, len(blocks) * self.block_bytes, self.quants(blocks), scales, minimums)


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
        for first, quants in span.runs:
            groups = [(first + lane) // layout.group for lane in range(len(quants))]
            wide = quants.to(I32) if ByteDot.centred(layout.top) else quants.unsigned(I32)
            weights = wide.to(F32) * span.scales.pick(groups)
            yield span.start + first, weights if span.minimums is None else weights + span.minimums.pick(groups)


def has_kernels(kind: str) -> bool:
    return kind in BLOCK_FORMATS or kind in FLOAT_BYTES
