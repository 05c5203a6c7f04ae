"""Intrinsics for pointers, and for vectors that stay in registers, which plain Numba loops do not achieve.

LLVM splits a vector into as many registers as the processor needs.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, register_model

BLOCK_SIZE = 64  # lanes; a multiple of the vector length
TILE_SIZE = 4 * BLOCK_SIZE  # lanes that go through a whole segment together
# Four accumulator vectors and their operands must fit in the registers.
_VECTOR_BITS = 2048 if binding.get_host_cpu_features().get("avx512f") else 512


class _VectorType(types.Type):
    def __init__(self, element_type: Any) -> None:
        self.element_type, self.length = element_type, _VECTOR_BITS // element_type.bitwidth
        super().__init__(f"vector of {element_type}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(
            manager, vector, ir.VectorType(manager.lookup(vector.element_type).get_value_type(), vector.length)
        )


@intrinsic
def get_vector_length(_: Any, pointer: Any) -> Any:
    """Return the number of lanes in a vector of the pointer's element type."""
    return types.int64(pointer), lambda *_: ir.IntType(64)(_VectorType(pointer.dtype).length)


@intrinsic
def offset_pointer(_: Any, base: Any, offset: Any) -> Any:
    """Return a pointer `offset` elements into an array or after a pointer. Unlike a slice, it has no run-time cost."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return types.CPointer(base.dtype)(base, types.int64), generate


@intrinsic
def cast_to_element(_: Any, pointer: Any, number: Any) -> Any:
    """Cast `number` to the pointer's element type."""
    return pointer.dtype(pointer, pointer.dtype), lambda context, builder, signature, arguments: arguments[1]


@intrinsic
def load_vector(_: Any, pointer: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type)
        return builder.load(
            builder.bitcast(builder.gep(arguments[0], [arguments[1]]), vector_type.as_pointer()), align=4
        )

    return _VectorType(pointer.dtype)(pointer, types.int64), generate


@intrinsic
def store_vector(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.gep(arguments[0], [arguments[1]])
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=4)

    return types.void(pointer, types.int64, vector), generate


@intrinsic
def broadcast_to_vector(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = context.get_value_type(signature.return_type)(None)
        first = builder.insert_element(empty, arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _VectorType(number).length)(None))

    return _VectorType(number)(number), generate


@intrinsic
def multiply_add(_: Any, total: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(arguments[0], builder.fmul(*arguments[1:], flags=["contract"]), flags=["contract"])

    return total(total, left, right), generate
