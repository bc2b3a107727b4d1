"""Compares the vector instructions that a build of ggml uses with those of this processor."""

from collections.abc import Collection

from engine.kernels.codegen.target import host_features

# What llama.cpp calls the instructions that matter most, and what LLVM calls them. Better ones come later.
INSTRUCTIONS = {"AVX2": "avx2", "AVX512": "avx512bw", "AVX512_VNNI": "avx512vnni", "NEON": "neon", "DOTPROD": "dotprod"}


def best_instructions(built: Collection[str]) -> str:
    """Name the best set that the build uses, as the numpy engine names its own."""
    best = next((name for name in reversed(INSTRUCTIONS) if name in built), "scalar")
    return best.lower().replace("_", "-")


def unused_instructions(built: Collection[str]) -> tuple[str, ...]:
    """List the sets that this processor has and the build leaves unused."""
    return tuple(name for name, feature in INSTRUCTIONS.items() if feature in host_features() and name not in built)
