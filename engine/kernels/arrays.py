"""The arrays that kernels work on."""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]
CACHE_LINE = 64
ALIGNMENT = 128  # bytes: a pair of cache lines
LARGE = 1 << 20  # bytes


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Make an array of zeros that begins on a cache line. A large one takes memory only as it is written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= LARGE:  # numpy would ask for huge pages, and the first token would make a whole KV cache resident
        return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
