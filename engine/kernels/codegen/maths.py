"""Arithmetic on vectors that calls no C library."""

import math
from collections.abc import Callable

from llmtop.engine.kernels.codegen.values import F32, I32, Operand, Value, intrinsic, where

MANTISSA_BITS = 23  # of a float32
EXPONENT_BIAS = 127
ROUNDER = 1.5 * 2.0**MANTISSA_BITS  # adding it to a float leaves the nearest integer in the low bits


def overloaded(name: str, *arguments: Value) -> Value:
    """Call an LLVM intrinsic whose name ends with the type of its float arguments."""
    first = arguments[0]
    suffix = f"v{first.lanes}f32" if first.lanes else "f32"
    return intrinsic(f"llvm.{name}.{suffix}", first.ir.type, *arguments)


def fma(left: Value, right: Operand, addend: Operand) -> Value:
    """Compute `left * right + addend`, in one instruction where there is one."""
    return overloaded("fmuladd", left, left.like(right), left.like(addend))


def sqrt(x: Value) -> Value:
    return overloaded("sqrt", x)


def maximum(x: Value, bound: Operand) -> Value:
    """Give the larger value in each lane. A NaN in `x` stays."""
    return where(x < bound, x.like(bound), x)


def minimum(x: Value, bound: Operand) -> Value:
    return where(x > bound, x.like(bound), x)


def ceil_div(x: Value, divisor: int | Value) -> Value:
    return (x + divisor - 1) // divisor


def fold(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combine all lanes into a scalar."""
    if len(x) == 1:
        return x.lane(0)
    half = len(x) // 2
    folded = fold(combine(x.pick(range(half)), x.pick(range(half, 2 * half))), combine)
    return combine(folded, x.lane(2 * half)) if len(x) % 2 else folded


def padded(x: Value, lanes: int) -> Value:
    """Lengthen `x` to `lanes` with zeros."""
    return x.pick((min(lane, len(x)) for lane in range(lanes)), x.like(0))


def transposed(square: list[Value]) -> list[Value]:
    """Turn n vectors of n lanes into the vectors of their columns.

    Each round swaps one bit of the row's number with the same bit of the column's, for blocks of 1, 2, 4... lanes.
    """
    size = len(square)
    rows = list(square)
    block = 1
    while block < size:
        # In `pick`, the second vector's lanes are numbered from `size`.
        upper_lanes = [size + lane - block if lane & block else lane for lane in range(size)]
        lower_lanes = [size + lane if lane & block else lane + block for lane in range(size)]
        for number in range(size):
            if not number & block:
                upper = rows[number]
                lower = rows[number + block]
                rows[number] = upper.pick(upper_lanes, lower)
                rows[number + block] = upper.pick(lower_lanes, lower)
        block *= 2
    return rows


def nearest(x: Value) -> Value:
    """Round floats to the nearest int32."""
    return (x + ROUNDER).view(I32) - x.like(ROUNDER).view(I32)


def exp(x: Value) -> Value:
    """Compute e ** x as 2 ** power * e ** rest, with a Taylor series for the small rest.

    The result is within 3e-7 of the true value. It is exactly 0 below -87, so that no slow denormal number arises.
    """
    bounded = minimum(maximum(x, -87.0), 88.0)
    power = nearest(bounded * math.log2(math.e))
    ln2_high = 0.693359375  # few bits, so that its product with the power is exact
    rest = fma(power.to(F32), ln2_high - math.log(2), fma(power.to(F32), -ln2_high, bounded))
    series = x.like(1 / math.factorial(6))
    for order in reversed(range(6)):
        series = fma(series, rest, 1 / math.factorial(order))
    underflows = x < -87.0
    two_to_the_power = ((power + EXPONENT_BIAS) << MANTISSA_BITS).view(F32)
    return where(underflows, x.like(0), series * two_to_the_power)


def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


def softplus(x: Value) -> Value:
    """Compute max(x, 0) + ln(1 + e) with e = exp(-|x|), through the series of ln(1 + e) = 2 atanh(e / (2 + e))."""
    small = exp(minimum(x, -x))
    z = small / (small + 2)
    series = x.like(2 / 15)
    for order in range(13, 0, -2):
        series = fma(series, z * z, 2 / order)
    return fma(series, z, maximum(x, 0))


def sine(phase: Value) -> Value:
    """Compute the sine of an int32 angle, in which 2³² is a whole turn."""
    mirrored = where((phase ^ (phase << 1)) < 0, phase.like(-(1 << 31)) - phase, phase)  # into a quarter turn around 0
    x = mirrored.to(F32) * (2 * math.pi / 2**32)
    series = x.like(1 / math.factorial(13))
    for order in range(11, 0, -2):
        series = fma(series, -x * x, 1 / math.factorial(order))
    return series * x
