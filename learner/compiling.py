"""How Python functions become machine code: once, without the GIL, and cached on disk."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It allocates nothing: callers pass every array."""
    return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """Let kernels call a function, which stays plain Python for everyone else."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)
