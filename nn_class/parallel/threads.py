"""The limit on BLAS threads, which slow down small matrix products and change their rounding."""

import sys
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

lazy from threadpoolctl import ThreadpoolController


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit each loaded BLAS to one thread within a block. SciPy has its own: import it first."""
    controller = _scan_libraries(module_count=len(sys.modules))
    limiter: AbstractContextManager[object] = controller.limit(limits=1, user_api="blas")
    return limiter


@lru_cache(maxsize=1)
def _scan_libraries(module_count: int) -> Any:
    """`module_count` is the cache key: the scan is slow, but any import may load another BLAS."""
    return ThreadpoolController()
