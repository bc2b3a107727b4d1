"""Kernels that do nothing but read memory or multiply, to find what the machine can do."""

from functools import reduce

from llmtop.engine.kernels.arrays import CACHE_LINE
from llmtop.engine.kernels.codegen.flow import Variable, loop
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.maths import fma, fold
from llmtop.engine.kernels.codegen.target import ByteDot, target
from llmtop.engine.kernels.codegen.values import F32, I8, I32, Pointer, Value, constant

CHAINS = 10  # independent sums: enough for two units with a latency of up to five cycles


@kernel
def read_streams(work: Work, memory: Pointer, size: Value, out: Pointer, *, streams: int, ahead: int) -> None:
    """Read this chunk's share of `memory` at several places at once, which keeps more loads in flight than one."""
    length = size // work.chunks // streams // CACHE_LINE * CACHE_LINE
    start = memory + work.chunk * streams * length
    total = Variable(constant(0, I32, CACHE_LINE // 4))
    for offset in loop(0, length, CACHE_LINE):
        for stream in range(streams):
            source = start + length * stream + offset
            if ahead:
                source.prefetch(ahead)
            total.value ^= source.view(I32).load(CACHE_LINE // 4)
    out.row(work.chunk)[0] = fold(total.value).to(F32)


@kernel
def multiply_floats(work: Work, inputs: Pointer, rounds: Value, out: Pointer) -> None:
    """Do 2 × CHAINS × lanes float operations in each round."""
    lanes = target().lanes
    totals = [Variable((inputs + chain).load(lanes)) for chain in range(CHAINS)]
    factor = inputs.load(lanes)
    addend = (inputs + lanes).load(lanes)
    for _ in loop(0, rounds):
        for total in totals:
            total.value = fma(total.value, factor, addend)
    out.row(work.chunk)[0] = fold(reduce(Value.__add__, (total.value for total in totals)))


@kernel
def multiply_bytes(work: Work, inputs: Pointer, rounds: Value, out: Pointer) -> None:
    """Do 2 × CHAINS × 8 × 4 × lanes operations a round, on 4-bit weights, which every instruction set does fastest."""
    lanes = target().lanes
    source = inputs.view(I8)
    totals = [Variable(constant(0, I32, lanes)) for _ in range(CHAINS)]
    for number in loop(0, rounds):
        dots = [ByteDot(max_quant=15, lanes=lanes) for _ in totals]
        for step in range(8):
            activations = (source + (number % 8 + step) * CACHE_LINE).load(4 * lanes)
            for chain, dot in enumerate(dots):
                dot.add((source + (number % 8 + step + chain + 1) * CACHE_LINE).load(4 * lanes), activations)
        for total, dot in zip(totals, dots, strict=True):
            total.value += dot.total()
    out.row(work.chunk)[0] = fold(reduce(Value.__add__, (total.value for total in totals))).to(F32)
