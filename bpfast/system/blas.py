"""BLAS and LAPACK results depend on the thread count, so reproducible code uses one thread."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  (the controller finds only libraries that are already loaded)
from threadpoolctl import ThreadpoolController

_get_controller = functools.cache(ThreadpoolController)
_lock, _active_limit, _reference_count = threading.Lock(), ExitStack(), 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so it is reference-counted."""
    global _reference_count
    with _lock:
        if not _reference_count:
            _active_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _active_limit.close()
