"""The instructions that Numba doesn't emit by itself: prefetches and short vectors."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic

from .compiling import inlined

VECTOR = 8
_DOUBLES = ir.VectorType(ir.DoubleType(), VECTOR)
_INT = ir.IntType(32)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


@intrinsic
def prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """Start loading ``array[index]`` into the cache. Any index is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        address = builder.bitcast(_address(context, builder, array, *arguments), pointer)
        shape = ir.FunctionType(ir.VoidType(), [pointer, _INT, _INT, _INT])
        function = get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(array, types.intp), emit


@intrinsic
def _add_vector(_typing: Any, total: Any, values: Any, gates: Any, at: Any, factor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address(position: int) -> Any:
            kind, array = signature.args[position], arguments[position]
            element = _address(context, builder, kind, array, arguments[3])
            return builder.bitcast(element, _DOUBLES.as_pointer())

        first = builder.insert_element(_DOUBLES(None), arguments[4], _INT(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(_INT, VECTOR)(None))
        old = builder.load(address(0), align=8)
        new = builder.fadd(old, builder.fmul(builder.load(address(1), align=8), factors))
        if gates != types.none:
            is_open = builder.fcmp_ordered(">", builder.load(address(2), align=8), _DOUBLES(None))
            new = builder.select(is_open, new, old)
        builder.store(new, address(0), align=8)

    return types.void(total, values, gates, types.intp, types.float64), emit


@inlined
def add_scaled(
    total: np.ndarray, values: np.ndarray, factor: float, lanes: int, gates: np.ndarray | None
) -> None:
    """``total += values * factor`` in the lanes whose gate is positive, or in all without gates.

    The product and the sum are rounded apart, so a lane's bits don't depend on its position.
    """
    whole = lanes - lanes % VECTOR
    for at in range(0, whole, VECTOR):
        _add_vector(total, values, gates, at, factor)
    for lane in range(whole, lanes):
        if gates is None or gates[lane] > 0:
            total[lane] += values[lane] * factor
