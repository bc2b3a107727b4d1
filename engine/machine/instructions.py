"""The vector instructions of this processor, and which of them a build of ggml uses."""

import ctypes
import platform
from collections.abc import Collection
from functools import cache

from llvmlite import binding

from llmtop.engine.machine.facts import sysctl_count

ARM_TRIPLES = ("aarch64", "arm64")

# What llama.cpp calls the instructions that matter most, and what LLVM calls them. Better ones come later.
INSTRUCTIONS = {"AVX2": "avx2", "AVX512": "avx512bw", "AVX512_VNNI": "avx512vnni", "NEON": "neon", "DOTPROD": "dotprod"}
AT_HWCAP = 16  # the entry of Linux's auxiliary vector that holds the processor's features
HWCAP_ASIMDDP = 1 << 20
PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43


def linux_hwcaps() -> int:
    """Give the bits in which Linux lists the processor's features."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return int(getauxval(ctypes.c_ulong(AT_HWCAP)))


def windows_has(feature: int) -> bool:
    """Whether Windows says that the processor has a feature."""
    return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(feature))


def has_dot_products() -> bool:
    """Whether `sdot` may be used. Call it only on 64-bit Arm, since the bits mean other things elsewhere."""
    match platform.system():
        case "Darwin":
            # macOS 11 lacks this name, and has only the M1 to run on, which has dot products.
            return bool(sysctl_count("hw.optional.arm.FEAT_DotProd")) or platform.mac_ver()[0].startswith("11.")
        case "Linux":
            return bool(linux_hwcaps() & HWCAP_ASIMDDP)
        case "Windows":
            return windows_has(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)
    return False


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
