"""Numba compilation options, and the on-disk cache of machine code."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import types
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import (
    CompileResultCacheImpl,
    FunctionCache,
    NullCache,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
)
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.registry import cpu_target

from bpfast import progress
from bpfast.errors import InputError

COMPILING = "Compiling"
COMPILATION_NOTICE = "Compiling for this processor. This takes seconds, and the result is cached."

# Allow fused multiply-adds. NaN and infinity keep their IEEE semantics.
FASTMATH_CONTRACT = {"contract"}
# Also allow reassociation, which vectorises reductions. Use it only for plain sums: Numba
# re-optimises code in each caller, so other formulas would round differently once cached.
FASTMATH_REASSOCIATE = {"contract", "reassoc", "nsz"}

# Typed as Any: callers omit an intrinsic's first parameter, which a type checker would reject.
intrinsic: Any = numba.extending.intrinsic

_njit: Any = partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)


class _LinkOnlyLibrary(JITCodeLibrary):
    """A library that is only linked into its callers, and optimised and assembled with them."""

    def finalize(self) -> None:
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        self._finalized = True


class _HelperCompiler(Compiler):
    """A pipeline that skips generating standalone machine code for a helper, which never runs."""

    def compile_extra(self, func: Callable) -> CompileResult:
        context = self.state.targetctx
        # Numba keys a function by its entry point. Any unique built-in method can substitute.
        key = list[None]().clear
        self.state.library = _LinkOnlyLibrary(context.codegen(), func.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(func)
        context.insert_user_function(key, result.fndesc, [result.library])
        return result._replace(entry_point=key)


_njit_helper = partial(_njit, no_cpython_wrapper=True, pipeline_class=_HelperCompiler)

# Decorators for functions that only compiled code calls. `_nrt=False` disables reference
# counting, so such a function cannot allocate.
jit_helper = _njit_helper(_nrt=False, fastmath=FASTMATH_CONTRACT)
jit_reduction = _njit_helper(_nrt=False, fastmath=FASTMATH_REASSOCIATE, forceinline=True)
# Without `fastmath=False` it would inherit its caller's flags, and `exp` would round incorrectly.
jit_inline = _njit_helper(_nrt=True, fastmath=False, forceinline=True)

numba_config: Any = numba.config


def get_python_function(function: Any) -> Any:
    """Return the undecorated `function`. Under NUMBA_DISABLE_JIT that is `function` itself."""
    return getattr(function, "py_func", function)


def get_compilation_target() -> tuple[str, str, str]:
    """Return the target triple, CPU name and CPU features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


@functools.cache
def _compute_source_checksum() -> int:
    """Return a CRC-32 of the target and of every source file that compiled code may call.

    It is part of each cache key, because Numba detects edits only to a function's own file.
    """
    package_directory = Path(__file__).parents[1]
    patterns = "kernels/**/*.py", "optimizers/*.py", "network.py", "system/buffers.py"
    source_paths = [
        path for pattern in patterns for path in sorted(package_directory.glob(pattern))
    ]
    return zlib.crc32(
        b"".join(path.read_bytes() for path in source_paths)
        + repr(get_compilation_target()).encode()
    )


class _ChecksummedCacheImpl(CompileResultCacheImpl):
    """Cache entries with a CRC-32, because corrupt machine code would load and then crash."""

    # Never cache inside the package: `pip uninstall` would leave an importable directory.
    _locator_classes = (UserProvidedCacheLocator, UserWideCacheLocator)

    def reduce(self, result: Any) -> tuple[int, bytes]:
        data = serialize.dumps(super().reduce(result))
        return zlib.crc32(data), data

    def rebuild(self, target_context: Any, payload: tuple[int, bytes]) -> Any:
        checksum, data = payload
        if zlib.crc32(data) != checksum:
            raise ValueError("the cache entry does not match its CRC-32")
        return super().rebuild(target_context, pickle.loads(data))


class _FaultTolerantCache(FunctionCache):
    """A cache that recompiles, instead of raising, after a read or write error."""

    _impl_class = _ChecksummedCacheImpl

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            cached_result = super().load_overload(sig, target_context)
        except Exception:  # a corrupt pickle can raise any exception
            cached_result = None
            with contextlib.suppress(OSError):
                self.flush()
        if cached_result is None:
            progress.print_note_once(COMPILATION_NOTICE)
        return cached_result

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


def _create_cached_variant(
    function: Callable[..., Any], variant: str
) -> tuple[Callable[..., Any], Any]:
    """Return a copy of `function` and its cache.

    Each `variant` has its own cache files, so concurrent processes cannot mix up their entries.
    """
    function_copy = types.FunctionType(function.__code__, function.__globals__, function.__name__)
    function_copy.__qualname__ = f"{function.__name__}_{variant}_{_compute_source_checksum():08x}"
    try:
        return function_copy, _FaultTolerantCache(function_copy)
    except RuntimeError:  # the user's cache directory is not writable
        progress.print_note_once(
            "Compiling for this processor. To cache the result, set NUMBA_CACHE_DIR."
        )
        return function_copy, NullCache()


@functools.cache
def compile_entry_point(
    function: Callable[..., Any], variant: str = "", parallel: bool = False
) -> Any:
    """Compile `function` for calls from Python. Each type signature needs its own `variant`."""
    if numba_config.DISABLE_JIT:
        return function
    function_copy, cache = _create_cached_variant(function, variant)
    fastmath = FASTMATH_CONTRACT if parallel else FASTMATH_REASSOCIATE
    compiled = _njit(function_copy, nogil=True, parallel=parallel, fastmath=fastmath)
    compiled._cache = cache
    # Numba calls `compile` on the first call with each signature.
    compiled.compile = progress.show_progress(COMPILING)(compiled.compile)
    return compiled


def compile_callback(
    function: Callable[..., None], variant: str, argument_types: tuple[Any, ...]
) -> Any:
    """Compile `function` as a C callback, so that its callers do not each recompile it."""
    if numba_config.DISABLE_JIT:
        raise InputError(
            "the tiled kernel, which prediction also uses, cannot run under NUMBA_DISABLE_JIT. "
            'To debug, step through bpfast.Objective(..., kernel="loop")'
        )
    function_copy, cache = _create_cached_variant(function, variant)
    options = {"_nrt": False, "fastmath": FASTMATH_CONTRACT, "error_model": "numpy"}
    compiled: Any = CFunc(function_copy, (argument_types, numba.void), locals={}, options=options)
    compiled._cache = cache
    with progress.show_progress(COMPILING):
        compiled.compile()
    return compiled


if hasattr(os, "register_at_fork"):
    # A child forked during another thread's compilation would inherit the locked compiler lock.
    _compiler_lock = numba.core.compiler_lock.global_compiler_lock._lock
    os.register_at_fork(
        before=_compiler_lock.acquire,
        after_in_parent=_compiler_lock.release,
        after_in_child=_compiler_lock.release,
    )
