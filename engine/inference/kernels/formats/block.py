"""What a quantized format has to say of itself.

A block format stores `weight = scale * (quant - offset) + minimum`, with a scale and perhaps a minimum for each group
of weights. It says where the bits of 32 quants (a run) lie, and how to get the scales of up to 256 weights (a span).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from engine.inference.kernels.bitfields import RUN, Field, fetch
from engine.inference.kernels.codegen.flow import strides
from engine.inference.kernels.codegen.target import ByteDot, look_up, target
from engine.inference.kernels.codegen.values import Pointer, Value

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
