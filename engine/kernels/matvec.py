"""A matrix times one vector: decode's kernel. It is bound by memory, so it reads each row once, in order."""

from collections.abc import Iterator
from itertools import islice

from llmtop.engine.kernels import avx2
from llmtop.engine.kernels.arrays import CACHE_LINE
from llmtop.engine.kernels.bitfields import RUN
from llmtop.engine.kernels.codegen.flow import Variable, loop, strides
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.maths import fma, fold, padded
from llmtop.engine.kernels.codegen.target import ByteDot, products_in_16_bits, target
from llmtop.engine.kernels.codegen.values import F32, Pointer, Value, constant
from llmtop.engine.kernels.formats import BLOCK_FORMATS, FLOAT_BYTES, load_weights
from llmtop.engine.kernels.formats.block import BlockFormat, Span
from llmtop.engine.kernels.packing import PackedRow

# On a Zen 5 a kernel that only reads is hardly faster than these. Other distances, several rows or streams at once,
# unrolled rows, larger chunks and huge pages all gain under a tenth.
PREFETCH_BYTES = 4096


def prefetch(source: Pointer, size: int) -> None:
    """Ask for the `size` bytes that lie PREFETCH_BYTES after `source`."""
    for line in range(0, size, CACHE_LINE):
        source.prefetch(PREFETCH_BYTES + line)


def span_dots(layout: BlockFormat, span: Span, values: Pointer) -> Iterator[tuple[Value, list[int]]]:
    """Multiply a span's quants by their inputs. Give vectors of integer sums, and the group that each lane is from."""
    runs = len(span.scales) * layout.group // RUN
    has_shortcut = target().name == "avx2" and products_in_16_bits(layout.max_quant) >= avx2.RUNS_TOGETHER
    shortcuts = runs // avx2.RUNS_TOGETHER if has_shortcut else 0
    for _ in range(shortcuts):
        starts, quants = zip(*islice(span.runs, avx2.RUNS_TOGETHER), strict=True)
        inputs = [(values + start).load(RUN) for start in starts]
        groups = [(start + half) // layout.group for half in (0, RUN // 2) for start in starts]
        yield avx2.dots_of_four_runs(layout.max_quant, quants, inputs), groups

    for start, run in span.runs:  # those that the shortcut has left
        dot = ByteDot(layout.max_quant, len(run) // 4)
        dot.add(run, (values + start).load(len(run)))
        yield dot.total(), [(start + byte) // layout.group for byte in range(0, len(run), 4)]


def block_dot(kind: str, width: int, row: Pointer, values: Pointer) -> Value:
    """Multiply a row of quantized weights by a packed input.

    Each group adds `weight scale * input scale * dot(quants, input bytes) + minimum * input sum`.
    """
    layout = BLOCK_FORMATS[kind]
    lanes = target().lanes
    packed = PackedRow(values, width, layout.group)
    totals = [Variable(constant(0, F32, lanes)) for _ in range(2)]  # two chains hide the latency of fma
    for span in layout.spans(row, width):
        prefetch(span.source, span.size)
        first_group = span.start // layout.group
        groups = len(span.scales)
        both_scales = span.scales * (packed.scales + first_group).load(groups)
        for number, (dots, their_groups) in enumerate(span_dots(layout, span, values + span.start)):
            total = totals[number % 2]
            total.value = fma(padded(dots.to(F32), lanes), padded(both_scales.pick(their_groups), lanes), total.value)
        if span.minimums is not None:
            sums = (packed.sums + first_group).load(groups)
            for start in range(0, groups, lanes):
                part = range(start, min(start + lanes, groups))
                total = totals[start // lanes]
                total.value = fma(padded(span.minimums.pick(part), lanes), padded(sums.pick(part), lanes), total.value)
    return fold(totals[0].value + totals[1].value)


def float_dot(kind: str, width: int, row: Pointer, values: Pointer) -> Value:
    """Multiply a row of float weights by a float input."""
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
