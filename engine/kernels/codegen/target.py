"""Instruction sets, and the few operations that differ between them."""

import os
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from llvmlite import binding, ir

from llmtop.engine.common.errors import InputError
from llmtop.engine.kernels.codegen.maths import minimum
from llmtop.engine.kernels.codegen.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    VOID,
    Pointer,
    Value,
    constant,
    emit,
    intrinsic,
    join,
    shaped,
    vector,
    where,
)
from llmtop.engine.machine.instructions import ARM_TRIPLES, host_features

ARM_YIELD_HINT = 1  # `yield` is another name for `hint #1`
LARGEST_ACTIVATION = 127  # A matmul's input is rounded to signed bytes.
LARGEST_INT16 = 32767

# Bit patterns, for processors that cannot convert between float16 and float32.
HALF_SIGN = 0x8000
HALF_MAGNITUDE = 0x7FFF
HALF_INFINITY = 0x7C00
HALF_NAN = 0x7E00
FLOAT_MAGNITUDE = 0x7FFFFFFF
FLOAT_INFINITY = 0x7F800000
EXTRA_MANTISSA_BITS = 13  # that a float32 has
BIAS_FACTOR = 2.0**112  # Multiplying by it moves the exponent's bias from 15 to 127, subnormals included.


@dataclass(frozen=True)
class Target:
    """An instruction set for which kernels are generated."""

    name: str
    triple: str
    cpu: str
    features: str
    lanes: int  # floats in the widest vector that kernels use
    registers: int  # of that width
    dot: str  # how bytes are multiplied: vnni, pairs (AVX2), sdot (Arm) or plain

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(ARM_TRIPLES)

    @property
    def is_avx2(self) -> bool:
        """Whether the vectors are x86's of 256 bits, with or without VNNI."""
        return self.name.startswith("avx2")

    @property
    def converts_halves(self) -> bool:
        return self.dot != "plain" or self.is_arm


AVX2 = ("avx2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512vl", "avx512dq")


class Level(NamedTuple):
    """The processor features that an instruction set needs, and what it gives to a `Target`."""

    needs: tuple[str, ...]
    lanes: int
    registers: int
    dot: str


LEVELS = {  # best first
    "avx512-vnni": Level((*AVX512, "avx512vnni"), lanes=16, registers=32, dot="vnni"),
    "avx512": Level(AVX512, lanes=16, registers=32, dot="pairs"),
    "avx2-vnni": Level((*AVX2, "avxvnni"), lanes=8, registers=16, dot="vnni"),
    "avx2": Level(AVX2, lanes=8, registers=16, dot="pairs"),
    "neon-dotprod": Level(("neon", "dotprod"), lanes=8, registers=16, dot="sdot"),
    "portable": Level((), lanes=8, registers=8, dot="plain"),
}
TARGET: ContextVar[Target] = ContextVar("target")
target = TARGET.get  # `target()` is the instruction set of the kernel that is being written.


def available_levels() -> list[str]:
    return [name for name, level in LEVELS.items() if host_features().issuperset(level.needs)]


def level_target(name: str, triple: str, cpu: str = "generic") -> Target:
    level = LEVELS[name]
    features = ",".join(f"+{feature}" for feature in level.needs)
    return Target(name, triple, cpu, features, level.lanes, level.registers, level.dot)


def host_target() -> Target:
    """Choose the best instruction set of this processor, or the lower one that LLMTOP_ISA names."""
    levels = available_levels()
    name = os.environ.get("LLMTOP_ISA", "").lower() or levels[0]
    if name not in levels:
        raise InputError(f"LLMTOP_ISA is '{name}', which this processor lacks. Choose from {', '.join(levels)}.")
    # Only the listed features are switched on: a hypervisor may hide some that the processor's name implies.
    return level_target(name, binding.get_process_triple())


def portable_kernel_notes(chosen: Target) -> tuple[str, ...]:
    """Give a sentence for the user if the portable kernels run although LLMTOP_ISA did not ask for them."""
    if chosen.name != "portable" or os.environ.get("LLMTOP_ISA"):
        return ()
    lacking = "llmtop has no vector kernels for this processor"
    if chosen.is_x86:
        lacking = "The system reports no AVX2 with FMA and F16C"
    elif chosen.is_arm:
        lacking = "The system reports no Arm dot products"
    return (f"{lacking}, so the slow, portable kernels run. Try --engine llama.cpp.",)


def from_half(bits: Value) -> Value:
    """Convert float16, given as 16-bit integers, to float32."""
    if target().converts_halves:
        return bits.view(F16).to(F32)
    wide = bits.unsigned(I32)
    magnitude = (wide & HALF_MAGNITUDE) << EXTRA_MANTISSA_BITS
    finite = (magnitude.view(F32) * BIAS_FACTOR).view(I32)
    is_not_finite = magnitude >= (HALF_INFINITY << EXTRA_MANTISSA_BITS)
    unsigned = where(is_not_finite, magnitude | FLOAT_INFINITY, finite)
    sign = (wide & HALF_SIGN) << 16
    return (unsigned | sign).view(F32)


def to_half(x: Value) -> Value:
    """Round float32 to float16, and give its bits as 16-bit integers."""
    if target().converts_halves:
        return x.to(F16).view(I16)
    magnitude = ((x.view(I32) & FLOAT_MAGNITUDE).view(F32) * (1 / BIAS_FACTOR)).view(I32)
    # Adding just under a half, and then the last bit that stays, rounds ties to even.
    nudged = magnitude + 0xFFF + ((magnitude >> EXTRA_MANTISSA_BITS) & 1)
    rounded = minimum(nudged >> EXTRA_MANTISSA_BITS, HALF_INFINITY)
    unsigned = where(x.equals(x), rounded, HALF_NAN)
    sign = (x.view(I32) >> 16) & HALF_SIGN
    return (unsigned | sign).to(I16)


def load_floats(source: Pointer, lanes: int) -> Value:
    """Load float32 or float16 as float32. Arrays of float16 reach a kernel as 16-bit integers."""
    return from_half(source.load(lanes)) if source.element == I16 else source.load(lanes)


def stored_as(destination: Pointer, x: Value) -> Value:
    """Convert float32 to the type that `destination` holds."""
    return to_half(x) if destination.element == I16 else x


def look_up(table: Sequence[int], indexes: Value) -> Value:
    """Replace each of 32 or 64 bytes by its entry in a table of 16."""
    if target().is_x86 and target().dot != "plain":
        name = "llvm.x86.avx2.pshuf.b" if len(indexes) == 32 else "llvm.x86.avx512.pshuf.b.512"
        return intrinsic(name, indexes.ir.type, constant([*table] * (len(indexes) // 16), I8), indexes)
    entries = constant(table, I8)
    if target().dot == "sdot":
        return join(*(intrinsic("llvm.aarch64.neon.tbl1.v16i8", entries.ir.type, entries, h) for h in halves(indexes)))
    return vector([entries.lane(indexes.lane(lane)) for lane in range(32)])


def halves(x: Value) -> tuple[Value, Value]:
    return x.pick(range(len(x) // 2)), x.pick(range(len(x) // 2, len(x)))


def relax() -> None:
    """Tell the core that this is a spin loop."""
    if target().is_x86:
        intrinsic("llvm.x86.sse2.pause", VOID)
    elif target().is_arm:
        intrinsic("llvm.aarch64.hint", VOID, constant(ARM_YIELD_HINT, I32))


def settled(x: Value) -> Value:
    """Give `x` back, and make the compiler finish it here.

    Left alone, LLVM reorders a tile's integer sums until they no longer fit in AVX2's sixteen registers. It cannot move
    work across an empty piece of assembly that claims to change the value.
    """
    signature = ir.FunctionType(x.ir.type, [x.ir.type])
    return Value(emit().asm(signature, "", "=v,0", [x.ir], side_effect=True))


def pair_sums(weights: Value, activations: Value) -> Value:
    """Multiply unsigned bytes by signed ones on x86, and add neighbouring products into 16-bit lanes."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if len(weights) == 64 else "llvm.x86.avx2.pmadd.ub.sw"
    return intrinsic(name, shaped(I16, len(weights) // 2), weights, activations)


def widened(sums: Value) -> Value:
    """Add neighbouring 16-bit lanes into 32-bit ones, on x86."""
    name = "llvm.x86.avx512.pmaddw.d.512" if len(sums) == 32 else "llvm.x86.avx2.pmadd.wd"
    return intrinsic(name, shaped(I32, len(sums) // 2), sums, sums.like(1))


def products_in_16_bits(max_quant: int) -> int:
    """Give the number of products whose sum fits into a 16-bit lane, for quants from 0 to `max_quant`."""
    return LARGEST_INT16 // (max_quant * LARGEST_ACTIVATION)


class ByteDot:
    """Sums products of weight bytes and activation bytes. Lane i of the total covers bytes 4i to 4i+3 of each `add`.

    Weights run from 0 to `max_quant`, and activations from -127 to 127. Only VNNI can multiply weights above 127.
    Elsewhere `centred` is true for those, and the caller passes them less 128.
    """

    def __init__(self, max_quant: int, lanes: int) -> None:
        self.max_quant = max_quant
        self.sums = constant(0, I32, lanes)
        self.pending: Value | None = None  # AVX2's 16-bit sums, widened only when one more could overflow
        self.room = 0  # additions that `pending` can still take

    @staticmethod
    def centred(max_quant: int) -> bool:
        return max_quant > 127 and target().dot != "vnni"

    def add(self, weights: Value, activations: Value) -> None:
        """Multiply two vectors of bytes, with the best instruction that the target has, and add the products."""
        kind = target().dot
        if kind == "vnni":
            name = f"llvm.x86.avx512.vpdpbusd.{8 * len(weights)}"
            self.sums = intrinsic(name, self.sums.ir.type, self.sums, weights, activations)
        elif kind == "pairs":
            self.add_pairs(weights, activations)
        elif kind == "sdot":
            parts = zip(halves(self.sums), halves(weights), halves(activations), strict=True)
            self.sums = join(*(intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", shaped(I32, 4), *p) for p in parts))
        else:
            products = (weights.to(I16) * activations.to(I16)).to(I32)
            self.sums = reduce(Value.__add__, (products.pick(range(i, len(products), 4)) for i in range(4)), self.sums)

    def add_pairs(self, weights: Value, activations: Value) -> None:
        """Multiply on x86 without VNNI, whose instruction sums neighbouring products into 16 bits."""
        wide = len(weights) == 64
        if self.centred(self.max_quant):
            # The instruction wants one side unsigned, so the signs move to the activations.
            if wide:
                activations = where(weights < 0, -activations, activations)
            else:
                activations = intrinsic("llvm.x86.avx2.psign.b", weights.ir.type, activations, weights)
            weights = where(weights < 0, -weights, weights)
        pairs = pair_sums(weights, activations)
        if self.pending is None:
            self.pending = pairs
            self.room = products_in_16_bits(min(self.max_quant, 128)) // 2
        else:
            self.pending += pairs
        self.room -= 1
        if not self.room:
            self.total()

    def settle(self) -> None:
        """Keep the products so far in their order, which a kernel with many sums needs."""
        if target().dot != "pairs":
            return
        if self.pending is None:
            self.sums = settled(self.sums)
        else:
            self.pending = settled(self.pending)

    def total(self) -> Value:
        """Give the sums so far, as int32."""
        if self.pending is not None:
            self.sums += widened(self.pending)
            self.pending = None
        return self.sums
