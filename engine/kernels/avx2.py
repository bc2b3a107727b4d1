"""Shortcuts for decode on AVX2, which runs out of arithmetic before it runs out of memory bandwidth.

Each gives the same result as the general code, in fewer instructions.
"""

from collections.abc import Sequence

from llmtop.engine.kernels.codegen.target import pair_sums, products_in_16_bits, settled, widened
from llmtop.engine.kernels.codegen.values import I8, I16, I32, I64, Pointer, Type, Value, intrinsic

RUNS_TOGETHER = 4


def merged(first: Value, second: Value, unit: Type) -> Value:
    """Halve the lanes of two vectors by adding, and interleave what is left in pieces of one `unit`.

    Nothing crosses between the two halves of a vector, since such shuffles are slow.
    """
    element = first.element
    first = first.view(unit)
    second = second.view(unit)
    count = len(first)
    quarter = count // 4
    lower = [
        vector * count + half * count // 2 + lane for half in range(2) for lane in range(quarter) for vector in range(2)
    ]
    upper = [lane + quarter for lane in lower]
    return first.pick(lower, second).view(element) + first.pick(upper, second).view(element)


def dots_of_four_runs(max_quant: int, quants: Sequence[Value], inputs: Sequence[Value]) -> Value:
    """Multiply four runs of 32 quants by their inputs, and sum them in integers while they fit.

    Lane i of the result covers the first 16 quants of run i, and lane 4 + i covers the other 16. So the four runs need
    one conversion to floats and one multiplication by their scales.
    """
    pairs = [pair_sums(run, values) for run, values in zip(quants, inputs, strict=True)]
    fours = [merged(pairs[0], pairs[1], I32), merged(pairs[2], pairs[3], I32)]  # A lane holds four products.
    if products_in_16_bits(max_quant) >= 8:
        return widened(merged(fours[0], fours[1], I64))
    return merged(widened(fours[0]), widened(fours[1]), I64)


def fifth_bits(source: Pointer) -> Value:
    """Give a byte for each of 32 bits: 16 if it is set, or else 0. Each byte picks its own bit out of a copy."""
    copies = source.view(I32).load().splat(8).view(I8)
    own_bytes = copies.pick(bit // 8 + bit // 16 * 16 for bit in range(32))
    own_bits = own_bytes & [1, 2, 4, 8, 16, 32, 64, -128] * 4
    # `psign` keeps a constant where the byte is positive, negates it where the top bit is set, and otherwise gives 0.
    sixteens = own_bits.like([16, 16, 16, 16, 16, 16, 16, -16] * 4)
    return intrinsic("llvm.x86.avx2.psign.b", own_bits.ir.type, sixteens, own_bits)


def eight_words(sources: Sequence[Pointer]) -> Value:
    """Gather the 16-bit words at eight places, each at least 16 bytes after the last, and read nothing outside them.

    Each load starts so far before its word that the word lands in the right lane. A blend is cheaper than an insertion.
    """
    gathered = sources[0].view(I16).load(8)
    for number in range(1, 8):
        loaded = (sources[number].view(I16) + -number).load(8)
        gathered = settled(gathered.pick((lane + 8 if lane == number else lane for lane in range(8)), loaded))
    return gathered
