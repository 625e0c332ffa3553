"""How Python functions become machine code: once, without the GIL, and cached on disk."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import xxhash
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath, which would break NaN checks and determinism. No reference counts either, so
# that handing arrays to a helper is free.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def kernel(function: Function, *constants: object) -> Function:
    """Compile a function that Python calls. It allocates nothing: callers pass every array.

    A closure names what it closes over in ``constants``, and is cached for just those.
    """
    if constants:
        function.__qualname__ += "_" + xxhash.xxh3_64_hexdigest(repr(constants).encode())
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in every process.
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def inlined(function: Function) -> Function:
    """Let kernels call a function, which stays plain Python for everyone else."""
    return register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


class _KernelCache(FunctionCache):
    """One file for each kernel, signature, processor and version of the sources.

    Numba's own cache misses changes in a callee's file, shares an index that concurrent
    workers can corrupt, and spends a quarter of a second setting up the compiler on a hit.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            code = self._cache_file._load_data(self._file_name(signature, context.codegen()))
        except OSError:
            _announce_compiling()
            return None
        return self._impl.rebuild(context, code)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk costs the cache, and not the job.
            name = self._file_name(signature, compiled.codegen)
            self._cache_file._save_data(name, self._impl.reduce(compiled))

    def _file_name(self, signature: Any, codegen: Any) -> str:
        folders = Path(__file__).parent, Path(inspect.getfile(self._py_func)).parent
        key = signature, codegen.magic_tuple(), numba.__version__, *map(_source_digest, folders)
        return f"{self._impl.filename_base}.{xxhash.xxh3_64_hexdigest(repr(key).encode())}.nbc"


@functools.cache
def _source_digest(folder: Path) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted(folder.rglob("*.py")))))


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("snowglm").info("Compiling kernels for this kind of job (first time only)")
