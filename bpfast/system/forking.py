"""The lock on Numba's thread pool. It does not import Numba, so `import bpfast` can load it."""

import os
import sys
import threading
from contextvars import ContextVar

thread_pool_lock = threading.Lock()
# Set in workers that run concurrently, to avoid oversubscribing the cores.
is_single_threaded = ContextVar("is_single_threaded", default=False)


def _disable_thread_pool_in_child() -> None:
    """Hold the lock permanently: GNU OpenMP aborts a child that uses its parent's threads."""
    if getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False):
        thread_pool_lock.acquire(blocking=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_thread_pool_in_child)
