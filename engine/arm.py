"""Asks the operating system whether an Arm processor has dot products, which LLVM does not detect."""

import ctypes
import platform

from engine.machine import sysctl_count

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
