"""Array type aliases and memory allocation."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Floats = NDArray[np.floating[Any]]
type Integers = NDArray[np.integer[Any]]
type Labels = NDArray[Any]
type Booleans = NDArray[np.bool_]

_CACHE_LINE_BYTES = 64
_MMAP_THRESHOLD_BYTES = 30 << 20


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Floats:
    """Return ``np.empty`` of `shape` and `dtype`, aligned to a cache line for fast SIMD loads."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def raise_mmap_threshold() -> None:
    """Allocate and free a large block, after which glibc reuses smaller blocks without mmap."""
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
