"""The vector instructions of this processor, and which of them a build of ggml uses."""

from collections.abc import Collection
from functools import cache

from llvmlite import binding

from engine.arm import has_dot_products

ARM_TRIPLES = ("aarch64", "arm64")

# What llama.cpp calls the instructions that matter most, and what LLVM calls them. Better ones come later.
INSTRUCTIONS = {"AVX2": "avx2", "AVX512": "avx512bw", "AVX512_VNNI": "avx512vnni", "NEON": "neon", "DOTPROD": "dotprod"}


@cache
def host_features() -> frozenset[str]:
    """Give the instruction sets of this processor, as LLVM names them."""
    try:
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot list them on every system
        features = set()
    if binding.get_process_triple().startswith(ARM_TRIPLES) and has_dot_products():
        features |= {"neon", "dotprod"}
    return frozenset(features)


def best_instructions(built: Collection[str]) -> str:
    """Name the best set that the build uses, as the numpy engine names its own."""
    best = next((name for name in reversed(INSTRUCTIONS) if name in built), "scalar")
    return best.lower().replace("_", "-")


def unused_instructions(built: Collection[str]) -> tuple[str, ...]:
    """List the sets that this processor has and the build leaves unused."""
    return tuple(name for name, feature in INSTRUCTIONS.items() if feature in host_features() and name not in built)
