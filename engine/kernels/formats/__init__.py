"""Weight formats, each described once. Every matrix kernel is generated from these; `block.py` explains how."""

import pkgutil
from collections.abc import Iterator

from llmtop.engine.kernels.bitfields import RUN
from llmtop.engine.kernels.codegen.flow import strides
from llmtop.engine.kernels.codegen.target import ByteDot, from_half
from llmtop.engine.kernels.codegen.values import F32, I16, I32, Pointer, Value
from llmtop.engine.kernels.formats.block import BlockFormat

# The modules here, and the class that each has for a ggml type of that name.
KINDS = {
    "small_blocks": ("Q8_0", "Q4_0", "Q5_0", "Q4_1", "Q5_1"),
    "k_quants": ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    "tables": ("IQ4_NL", "IQ4_XS", "MXFP4"),
}
BLOCK_FORMATS: dict[str, BlockFormat] = {
    kind: pkgutil.resolve_name(f"{__name__}.{module}:{kind}")() for module, kinds in KINDS.items() for kind in kinds
}
FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


def load_weights(kind: str, row: Pointer, start: Value | int, lanes: int) -> Value:
    """Load weights of one of the float formats, as float32."""
    if kind == "F32":
        return (row.view(F32) + start).load(lanes)
    bits = (row.view(I16) + start).load(lanes)
    if kind == "F16":
        return from_half(bits)
    return (bits.unsigned(I32) << 16).view(F32)  # A bfloat16 is the upper half of a float32.


def dequantize_row(kind: str, row: Pointer, width: int) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over a row, and yield its weights as (first weight, vector of float32)."""
    if kind in FLOAT_BYTES:
        for start, lanes in strides(width, RUN):
            yield start, load_weights(kind, row, start, lanes)
        return
    layout = BLOCK_FORMATS[kind]
    for span in layout.spans(row, width):
        for first, quants in span.runs:
            groups = [(first + lane) // layout.group for lane in range(len(quants))]
            wide = quants.to(I32) if ByteDot.centred(layout.max_quant) else quants.unsigned(I32)
            weights = wide.to(F32) * span.scales.pick(groups)
            start = span.start + first
            if span.minimums is not None:
                weights += span.minimums.pick(groups)
            yield start, weights


def has_kernels(kind: str) -> bool:
    return kind in BLOCK_FORMATS or kind in FLOAT_BYTES
