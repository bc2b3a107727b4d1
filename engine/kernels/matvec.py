"""A matrix times one vector: decode's kernel. It is bound by memory, so it reads each row once, in order."""

from engine.kernels.codegen.flow import Variable, loop, strides
from engine.kernels.codegen.kernel import Work, kernel
from engine.kernels.codegen.maths import fma, fold, padded
from engine.kernels.codegen.target import ByteDot, target
from engine.kernels.codegen.values import F32, Pointer, Value, constant
from engine.kernels.formats import BLOCK_FORMATS, FLOAT_BYTES, RUN, load_weights

PREFETCH_BYTES = 2048
CACHE_LINE = 64
LANES = RUN // 4  # one run of bytes gives this many sums


def prefetch(source: Pointer, size: int) -> None:
    for line in range(0, size, CACHE_LINE):
        source.prefetch(PREFETCH_BYTES + line)


def block_dot(kind: str, width: int, row: Pointer, values: Pointer, scales: Pointer, sums: Pointer) -> Value:
    layout = BLOCK_FORMATS[kind]
    totals = [Variable(constant(0, F32, LANES)) for _ in range(2)]  # two chains hide the latency of fma
    for span in layout.spans(row, width):
        prefetch(span.source, span.size)
        first_group, groups = span.start // layout.group, len(span.scales)
        both_scales = span.scales * (scales + first_group).load(groups)
        for number, quants in enumerate(span.runs):
            dot, total = ByteDot(layout.top, LANES), totals[number % 2]
            dot.add(quants, (values + span.start + number * RUN).load(RUN))
            scale = both_scales.pick((number * RUN + 4 * lane) // layout.group for lane in range(LANES))
            total.value = fma(dot.total().to(F32), scale, total.value)
        if span.minimums is not None:
            terms = span.minimums * (sums + first_group).load(groups)
            for start in range(0, groups, LANES):
                totals[start // LANES].value += padded(terms.pick(range(start, min(start + LANES, groups))), LANES)
    return fold(totals[0].value + totals[1].value)


def float_dot(kind: str, width: int, row: Pointer, values: Pointer) -> Value:
    step = 4 * target().lanes  # four registers, four chains
    total = Variable(constant(0, F32, step))
    for start, lanes in strides(width, step):
        prefetch(row + start * FLOAT_BYTES[kind], lanes * FLOAT_BYTES[kind])
        weights, inputs = load_weights(kind, row, start, lanes), (values + start).load(lanes)
        total.value = fma(padded(weights, step), padded(inputs, step), total.value)
    return fold(total.value)


def row_dot(kind: str, width: int, row: Pointer, values: Pointer, scales: Pointer, sums: Pointer) -> Value:
    if kind in FLOAT_BYTES:
        return float_dot(kind, width, row, values)
    return block_dot(kind, width, row, values, scales, sums)


def multiply_rows(
    kind: str, width: int, weights: Pointer, ends: tuple[Value, Value], inputs: list[Pointer], out: Pointer
) -> None:
    for row in loop(*ends):
        out[row] = row_dot(kind, width, weights.row(row), *inputs)


@kernel
def matvec(
    work: Work,
    weights: Pointer,
    rows: Value,
    values: Pointer,
    scales: Pointer,
    sums: Pointer,
    out: Pointer,
    *,
    kind: str,
    width: int,
) -> None:
    multiply_rows(kind, width, weights, work.share(rows), [values, scales, sums], out)
