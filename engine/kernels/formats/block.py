"""The base class of quantized formats, which turns the description of a block into code that reads rows.

A row of weights is a sequence of blocks, and each weight is `scale * (quant - offset) + minimum`. Four words name
stretches of a row:

    block   what the file stores as a unit                32 or 256 weights
    group   the weights that share a scale and minimum    16 or 32
    run     the quants that are fetched together          32
    span    the weights whose scales are fetched together 256, or fewer at the end of a row

To add a format, write a subclass that is named after its ggml type, and list it in `KINDS`. Set `max_quant`, and write
two methods: `run` says where the quants lie (see `bitfields.py`), and `scales` loads the scales. Q4_1 in
`small_blocks.py` is a short example. The kernels for decode, prefill and embeddings follow from that.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from llmtop.engine.kernels.bitfields import RUN, Field, fetch
from llmtop.engine.kernels.codegen.flow import strides
from llmtop.engine.kernels.codegen.target import ByteDot, look_up, target
from llmtop.engine.kernels.codegen.values import Pointer, Value

SPAN = 256  # weights
SIGN_BIT = 128  # Flipping it turns a byte from 0 to 255 into the signed byte that is 128 less, and back.
Scales = tuple[Value, Value | None]  # scales, minimums


@dataclass(frozen=True)
class Span:
    """Up to 256 weights of a row, as a kernel receives them."""

    start: Value  # in weights, from the beginning of the row
    source: Pointer
    size: int  # in bytes
    runs: Iterator[tuple[int, Value]]  # the offset in the span, and the quants of one or more runs, ready for ByteDot
    scales: Value  # one for each group
    minimums: Value | None  # the offset is folded into them


class BlockFormat:
    """The layout of one ggml type's blocks."""

    max_quant: int  # Quants run from 0 to this.
    offset = 0  # the quant that stands for zero
    group = 32  # weights that share a scale
    is_signed = False  # whether the bits, or the table, give each quant less 128
    table: tuple[int, ...] = ()  # If there is one, the bits are an index into it.

    def __init__(self) -> None:
        self.block_weights, self.block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type(self).__name__]]

    def run(self, number: int) -> list[Field]:
        """List the fields that hold quants `32 * number` to `32 * number + 31` of a block."""
        raise NotImplementedError

    def scales(self, blocks: list[Pointer]) -> Scales:
        """Load the scale of each group in a span's blocks, and its minimum if the format has one."""
        raise NotImplementedError

    def quants(self, blocks: list[Pointer]) -> Iterator[tuple[int, Value]]:
        """Yield a span's quants as (first weight, vector of bytes), signed or unsigned as `ByteDot` needs them."""
        together = 4 * target().lanes // RUN  # as many runs as a vector holds
        runs = [(block, self.run(number)) for block in blocks for number in range(self.block_weights // RUN)]
        for first in range(0, len(runs), together):
            sources, fields = zip(*runs[first : first + together], strict=True)
            bits = reduce(Value.__or__, (fetch(sources, alike) for alike in zip(*fields, strict=True)))
            if self.table:
                bits = look_up(self.table, bits)
            if self.is_signed != ByteDot.centred(self.max_quant):
                bits ^= SIGN_BIT
            yield first * RUN, bits

    def spans(self, row: Pointer, width: int) -> Iterator[Span]:
        """Emit a loop over a row of `width` weights. The caller's loop body handles one span."""
        subtracted = SIGN_BIT if ByteDot.centred(self.max_quant) else 0  # what `quants` has already taken off
        span_bytes = SPAN // self.block_weights * self.block_bytes
        for start, length in strides(width, SPAN):
            source = row + start // SPAN * span_bytes
            blocks = [source + number * self.block_bytes for number in range(length // self.block_weights)]
            scales, minimums = self.scales(blocks)
            if self.offset != subtracted:
                minimums = scales * (subtracted - self.offset)
            yield Span(start, source, len(blocks) * self.block_bytes, self.quants(blocks), scales, minimums)
