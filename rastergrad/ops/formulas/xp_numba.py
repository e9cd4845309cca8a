"""The vocabulary of formulas, in Numba's loops. See `xp`.

A formula has no branches on values, so running it on `Scalar`s writes its instructions into the
loop that calls it. Numbers stay float32, which Numba's own rules would turn into float64.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

BOOLEAN, INTEGER, FLOAT = ir.IntType(1), ir.IntType(64), ir.FloatType()
_NARROW_TO_WIDE = BOOLEAN, INTEGER, FLOAT
LANES = 16
INT32 = ir.IntType(32)  # the integers of lanes

Number = Any  # a `Scalar`, where formulas and loops say what it stands for
Operator = Callable[[Any, Any], "Scalar"]


def kind_of(value: Any) -> ir.Type:
    if isinstance(value, Scalar):
        kind = getattr(value.instruction.type, "element", value.instruction.type)
        return INTEGER if kind == INT32 else kind
    return {bool: BOOLEAN, int: INTEGER, float: FLOAT}[type(value)]


def has_lanes(value: Any) -> bool:
    return isinstance(value, Scalar) and isinstance(value.instruction.type, ir.VectorType)


def lanes_of(kind: ir.Type) -> ir.Type:
    return ir.VectorType(INT32 if kind == INTEGER else kind, LANES)


def converted(builder: ir.IRBuilder, value: Any, kind: ir.Type) -> ir.Value:
    """A `Scalar` or a Python number, as a `kind` that is no narrower."""
    if not isinstance(value, Scalar):
        return kind(float(value) if kind == FLOAT else int(value))
    result, wanted = value.instruction, lanes_of(kind) if has_lanes(value) else kind
    if result.type == wanted:
        return result
    if kind_of(value) == BOOLEAN:
        return builder.uitofp(result, wanted) if kind == FLOAT else builder.zext(result, wanted)
    return builder.sitofp(result, wanted)


def in_lanes(builder: ir.IRBuilder, value: Any, kind: ir.Type) -> ir.Value:
    """`converted`, and the same in all lanes if it has none."""
    result = converted(builder, value, kind)
    if has_lanes(value):
        return result
    return in_each_lane(builder, builder.trunc(result, INT32) if kind == INTEGER else result)


def in_each_lane(builder: ir.IRBuilder, instruction: ir.Value) -> ir.Value:
    blank = ir.VectorType(instruction.type, LANES)(None)
    first = builder.insert_element(blank, instruction, INT32(0))
    return builder.shuffle_vector(first, blank, lanes_of(INTEGER)(None))


def _promoted(builder: ir.IRBuilder, least: ir.Type, *values: Any, beside: Any = None) -> Any:
    kind = max(least, *map(kind_of, values), key=_NARROW_TO_WIDE.index)
    convert = in_lanes if any(map(has_lanes, (*values, beside))) else converted
    return [convert(builder, value, kind) for value in values]


def _is_float(instruction: ir.Value) -> bool:
    return bool(getattr(instruction.type, "element", instruction.type) == FLOAT)


def _operators(least: ir.Type, of_integers: str, of_floats: str = "") -> tuple[Operator, Operator]:
    """An operator and its reflection, from the names of their instructions."""

    def emit(builder: ir.IRBuilder, *operands: Any) -> "Scalar":
        a, b = _promoted(builder, least, *operands)
        instruction = getattr(builder, of_floats if _is_float(a) else of_integers)
        return Scalar(builder, instruction(a, b))

    return lambda a, b: emit(a.builder, a, b), lambda b, a: emit(b.builder, a, b)


def _comparison(sign: str) -> Any:
    def compare(left: "Scalar", right: Any) -> "Scalar":
        builder = left.builder
        a, b = _promoted(builder, INTEGER, left, right)
        of_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered  # as for NaN
        return Scalar(builder, (of_floats if _is_float(a) else builder.icmp_signed)(sign, a, b))

    return compare


class Scalar:
    """A bool, an int64 or a float32 of the loop that is being compiled, or `LANES` of them."""

    def __init__(self, builder: ir.IRBuilder, instruction: ir.Value) -> None:
        self.builder, self.instruction = builder, instruction

    __add__, __radd__ = _operators(INTEGER, "add", "fadd")
    __sub__, __rsub__ = _operators(INTEGER, "sub", "fsub")
    __mul__, __rmul__ = _operators(INTEGER, "mul", "fmul")
    __truediv__, __rtruediv__ = _operators(FLOAT, "", "fdiv")
    __floordiv__, __rfloordiv__ = _operators(INTEGER, "sdiv")  # towards zero, as in Triton
    __mod__, __rmod__ = _operators(INTEGER, "srem")
    __lshift__, __rlshift__ = _operators(INTEGER, "shl")
    __rshift__, __rrshift__ = _operators(INTEGER, "ashr")
    __and__, __rand__ = _operators(BOOLEAN, "and_")
    __or__, __ror__ = _operators(BOOLEAN, "or_")
    __xor__, __rxor__ = _operators(BOOLEAN, "xor")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    def __neg__(self) -> "Scalar":
        return self * -1

    def __invert__(self) -> "Scalar":
        return Scalar(self.builder, self.builder.not_(self.instruction))

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value: use xp.where, or pass a Constant")


def call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Any) -> Number:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.declare_intrinsic(f"llvm.{name}", fnty=signature)
    return Scalar(builder, builder.call(function, arguments))


def _intrinsic(name: str) -> Callable[[Number], Number]:
    def call(value: Number) -> Number:
        argument = converted(value.builder, value, FLOAT)
        full_name = f"{name}.v{LANES}f32" if has_lanes(value) else f"{name}.f32"
        return call_intrinsic(value.builder, full_name, argument.type, argument)

    return call


ceil, floor, sqrt = _intrinsic("ceil"), _intrinsic("floor"), _intrinsic("sqrt")
cos, sin = _intrinsic("cos"), _intrinsic("sin")


def exp2(value: Number) -> Number:
    """The C library takes no lanes, so theirs is a series. It is 0 below 2^-100."""
    if not has_lanes(value):
        return _intrinsic("exp2")(value)
    whole = floor(clamp(value, -100, 127) + 0.5)
    terms = [math.log(2) ** power / math.factorial(power) for power in range(7)]
    power = _same_bits(to_int(whole) + 127 << 23, FLOAT)
    return where(value < -100, 0.0, _series(terms, value - whole) * power)


def log2(value: Number) -> Number:
    """That of lanes is a series too, and only for positive numbers."""
    if not has_lanes(value):
        return _intrinsic("log2")(value)
    bits = _same_bits(value, INTEGER)
    whole = bits - 0x3F3504F3 >> 23  # the bits of √½, so the mantissa lies between that and √2
    mantissa = _same_bits(bits - (whole << 23), FLOAT)
    ratio, terms = (mantissa - 1) / (mantissa + 1), [2 / math.log(2) / n for n in (1, 3, 5, 7, 9)]
    return whole + ratio * _series(terms, ratio * ratio)


def _series(terms: list[float], value: Number) -> Number:
    return terms[0] + value * _series(terms[1:], value) if terms[1:] else terms[0]


def _same_bits(value: Number, kind: ir.Type) -> Number:
    return Scalar(value.builder, value.builder.bitcast(value.instruction, lanes_of(kind)))


def abs(value: Number) -> Number:
    return _intrinsic("fabs")(value) if kind_of(value) == FLOAT else maximum(value, -value)


def where(condition: Number, chosen: Any, otherwise: Any) -> Number:
    builder = condition.builder
    options = _promoted(builder, BOOLEAN, chosen, otherwise, beside=condition)
    return Scalar(builder, builder.select(condition.instruction, *options))


def minimum(value: Number, bound: Any) -> Number:
    """As in Triton, NaN gives way to the bound. So what is clamped is safe as an index."""
    return where(value < bound, value, bound)


def maximum(value: Number, bound: Any) -> Number:
    return where(value > bound, value, bound)


def clamp(value: Number, low: Any, high: Any) -> Number:
    return minimum(maximum(value, low), high)


def zeros_like(value: Number) -> Number:
    return Scalar(value.builder, converted(value.builder, 0, kind_of(value)))


def ones_like(value: Number) -> Number:
    return Scalar(value.builder, converted(value.builder, 1, kind_of(value)))


def reciprocal(value: Number) -> Number:
    return 1 / value


def divide(value: Number, divisor: Number) -> Number:
    return value / divisor


quotient = divide


def to_int(value: Number) -> Number:
    builder = value.builder
    if kind_of(value) == FLOAT:
        kind = lanes_of(INTEGER) if has_lanes(value) else INTEGER
        return Scalar(builder, builder.fptosi(value.instruction, kind))
    return Scalar(builder, converted(builder, value, INTEGER))


def to_float(value: Any, like: Number) -> Number:
    return Scalar(like.builder, converted(like.builder, value, FLOAT))


def with_gradient_of(value: Number, surrogate: Number) -> Number:
    return value
