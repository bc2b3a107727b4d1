"""A matrix times one vector: decode's kernel. It is bound by memory, so it reads each row once, in order."""

from engine.kernels.arrays import CACHE_LINE
from engine.kernels.codegen.flow import Variable, loop, strides
from engine.kernels.codegen.kernel import Work, kernel
from engine.kernels.codegen.maths import fma, fold, padded
from engine.kernels.codegen.target import ByteDot, target
from engine.kernels.codegen.values import F32, Pointer, Value, constant
from engine.kernels.formats import BLOCK_FORMATS, FLOAT_BYTES, load_weights
from engine.kernels.packing import PackedRow

PREFETCH_BYTES = 4096


def prefetch(source: Pointer, size: int) -> None:
    for line in range(0, size, CACHE_LINE):
        source.prefetch(PREFETCH_BYTES + line)


def block_dot(kind: str, width: int, row: Pointer, values: Pointer) -> Value:
    layout = BLOCK_FORMATS[kind]
    lanes = target().lanes
    packed = PackedRow(values, width, layout.group)
    totals = [Variable(constant(0, F32, lanes)) for _ in range(2)]  # two chains hide the latency of fma
    for span in layout.spans(row, width):
        prefetch(span.source, span.size)
        first_group = span.start // layout.group
        groups = len(span.scales)
        both_scales = span.scales * (packed.scales + first_group).load(groups)
        for number, (first, quants) in enumerate(span.runs):
            dot = ByteDot(layout.top, len(quants) // 4)
            total = totals[number % 2]
            dot.add(quants, (values + span.start + first).load(len(quants)))
            scale = both_scales.pick((first + byte) // layout.group for byte in range(0, len(quants), 4))
            total.value = fma(padded(dot.total().to(F32), lanes), padded(scale, lanes), total.value)
        if span.minimums is not None:
            terms = span.minimums * (packed.sums + first_group).load(groups)
            for start in range(0, groups, lanes):
                totals[start // lanes].value += padded(terms.pick(range(start, min(start + lanes, groups))), lanes)
    return fold(totals[0].value + totals[1].value)


def float_dot(kind: str, width: int, row: Pointer, values: Pointer) -> Value:
    step = 4 * target().lanes  # four registers, four chains
    total = Variable(constant(0, F32, step))
    for start, lanes in strides(width, step):
        prefetch(row + start * FLOAT_BYTES[kind], lanes * FLOAT_BYTES[kind])
        weights = load_weights(kind, row, start, lanes)
        inputs = (values + start).load(lanes)
        total.value = fma(padded(weights, step), padded(inputs, step), total.value)
    return fold(total.value)


def multiply_rows(
    kind: str, width: int, weights: Pointer, ends: tuple[Value, Value], values: Pointer, out: Pointer
) -> None:
    """Multiply a range of the matrix's rows by one input."""
    dot = float_dot if kind in FLOAT_BYTES else block_dot
    for row in loop(*ends):
        out[row] = dot(kind, width, weights.row(row), values)


@kernel
def matvec(work: Work, weights: Pointer, rows: Value, inputs: Pointer, out: Pointer, *, kind: str, width: int) -> None:
    """A chunk is some rows. A batch comes here only when its matrix has too few rows for `gemm`."""
    for token in loop(0, work.tokens):
        multiply_rows(kind, width, weights, work.share(rows), inputs.row(token), out.row(token))
