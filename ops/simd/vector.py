"""Typed scalars, vectors and pointers, whose operators emit LLVM IR.

A function under `@tile` runs once, at compile time, on these values. So its Python loops unroll
into straight code, and its lists become registers. `repeat` emits a loop that runs with the kernel,
and `when` a branch. Integer arithmetic wraps. Float arithmetic is never reordered, and is fused
only where the code asks for "fmuladd" or "fma".

Inline assembly takes a register class: "r" is a general register, "w" a NEON one, and "v" an AVX
one.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Union

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ..core.buffers import ALIGNMENT
from ..core.elements import BOOL, INT32, INT64, UINT8

Operand = Union["Value", int, float]
current_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
_FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def emit() -> ir.IRBuilder:
    """Return the IR builder of the tile that is being compiled."""
    return current_builder.get()


def llvm_type(dtype: np.dtype[Any], lanes: int = 0) -> ir.Type:
    """Return the type of a vector, or of a scalar if `lanes` is 0."""
    if dtype.kind == "f":
        element = _FLOAT_TYPES[dtype.itemsize]
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def _arithmetic(floating: str, signed: str, unsigned: str = "", swap: bool = False) -> Any:
    """Return an operator method, given the IR builder's method for each kind of element.

    An empty `floating` means that floats lack the operator, and an empty `unsigned` that `signed`
    serves both kinds of integer.
    """

    def method(self: Value, other: Operand) -> Value:
        left, right = unify(other, self) if swap else unify(self, other)
        name = {"f": floating, "i": signed}.get(left.dtype.kind, unsigned or signed)
        return Value(getattr(emit(), name)(left.ir, right.ir), left.dtype)

    return method


def _comparison(symbol: str) -> Any:
    def method(self: Value, other: Operand) -> Value:
        left, right = unify(self, other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(left.dtype.kind, "icmp_unsigned")
        return Value(getattr(emit(), name)(symbol, left.ir, right.ir), BOOL)

    return method


class Value:
    """A vector of any length, or a scalar if `lanes` is 0.

    Its operators broadcast Python numbers and scalars, but never convert between element types.
    """

    def __init__(self, value: ir.Value, dtype: DTypeLike) -> None:
        self.ir = value
        self.dtype = np.dtype(dtype)
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 0

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    # On integers these truncate, as in C, and trap on a zero divisor.
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv")
    __rtruediv__ = _arithmetic("fdiv", "sdiv", "udiv", swap=True)
    __mod__ = _arithmetic("frem", "srem", "urem")
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl"), _arithmetic("", "shl", swap=True)
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer compilation: use `select` or `when`")

    def __neg__(self) -> Value:
        return Value(emit().fneg(self.ir), self.dtype) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> Value:
        return math("fabs", self) if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __getitem__(self, which: int | slice) -> Value:
        if isinstance(which, slice):
            return self.shuffle(range(self.lanes)[which])
        return Value(emit().extract_element(self.ir, scalar(which, INT32).ir), self.dtype)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes by number. The lanes of `other` are numbered after this vector's."""
        if other is None and list(lanes) == list(range(self.lanes)):
            return self
        second = ir.Constant(self.ir.type, ir.Undefined) if other is None else other.ir
        return Value(emit().shuffle_vector(self.ir, second, vector(lanes, INT32).ir), self.dtype)

    def splat(self, lanes: int) -> Value:
        """Broadcast a scalar. A vector, or a scalar with `lanes` of 0, is returned as it is."""
        if self.lanes or not lanes:
            return self
        if isinstance(self.ir, ir.Constant):
            return Value(ir.Constant(llvm_type(self.dtype, lanes), [self.ir] * lanes), self.dtype)
        empty = ir.Constant(llvm_type(self.dtype, 1), ir.Undefined)
        single = emit().insert_element(empty, self.ir, scalar(0, INT32).ir)
        return Value(single, self.dtype).shuffle([0] * lanes)

    def resized(self, lanes: int) -> Value:
        """Return the vector cut short, or extended with zeros."""
        if lanes <= self.lanes:
            return self[:lanes]
        zeros = scalar(0, self.dtype).splat(self.lanes)
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], zeros)

    def pieces(self, lanes: int) -> list[Value]:
        """Split the vector into vectors of that many lanes. The last may be shorter."""
        return [self[start : start + lanes] for start in range(0, self.lanes, lanes)]

    def astype(self, dtype: DTypeLike) -> Value:
        """Convert as C does. A float must already be within the integer's range."""
        source, target = self.dtype, np.dtype(dtype)
        result = llvm_type(target, self.lanes)
        if result == self.ir.type:
            return Value(self.ir, target)
        if target == BOOL:
            return self.differs(0)
        wider = target.itemsize > source.itemsize or source == BOOL
        if source.kind == "f" and target.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif source.kind == "f":
            name = "fptosi" if target.kind == "i" else "fptoui"
        elif target.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = ("sext" if source.kind == "i" else "zext") if wider else "trunc"
        return Value(getattr(emit(), name)(self.ir, result), target)

    def as_bits(self) -> Value:
        """Pack eight or more conditions into an unsigned integer, the first in its lowest bit."""
        return Value(emit().bitcast(self.ir, ir.IntType(self.lanes)), f"uint{self.lanes}")

    def opaque(self, register_class: str) -> Value:
        """Return the same value, in a register whose origin the optimizer cannot see."""
        return Value(_identity(self.ir, register_class), self.dtype)

    def view(self, dtype: DTypeLike) -> Value:
        """Reinterpret the bits as another element type."""
        target = np.dtype(dtype)
        lanes = max(self.lanes, 1) * self.dtype.itemsize // target.itemsize
        shape = llvm_type(target, lanes if self.lanes or lanes > 1 else 0)
        return Value(emit().bitcast(self.ir, shape), target)


class Pointer:
    """A typed address. Offsets count elements, and a vector needs only an element's alignment."""

    def __init__(self, value: ir.Value, dtype: DTypeLike) -> None:
        self.dtype: np.dtype[Any] = UINT8 if np.dtype(dtype) == BOOL else np.dtype(dtype)
        self.ir = emit().bitcast(value, llvm_type(self.dtype).as_pointer())

    def __add__(self, offset: Operand) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset.astype(INT64) if isinstance(offset, Value) else scalar(offset, INT64)
        return Pointer(emit().gep(self.ir, [index.ir]), self.dtype)

    def __getitem__(self, index: Operand) -> Any:
        """Load one element, with the same syntax as in a Numba loop nest."""
        return (self + index).load()

    def view(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.ir, dtype)

    def differs(self, other: Pointer) -> Value:
        return Value(emit().icmp_unsigned("!=", self.ir, other.ir), BOOL)

    def address(self) -> Value:
        return Value(emit().ptrtoint(self.ir, llvm_type(INT64, 0)), INT64)

    def opaque(self) -> Pointer:
        """Return the same address, in a register whose origin the optimizer cannot see."""
        return Pointer(_identity(self.ir, "r"), self.dtype)

    def load(self, lanes: int = 0) -> Value:
        """Load a vector, or a scalar if `lanes` is 0."""
        address = emit().bitcast(self.ir, llvm_type(self.dtype, lanes).as_pointer())
        return Value(emit().load(address, align=self.dtype.itemsize), self.dtype)

    def store(self, value: Value) -> None:
        """Store a value, and its cache lines in ascending order if it has several.

        LLVM would store the last line first. An Arm core then sees no stream of writes, and reads
        each line from memory before it overwrites it.
        """
        assert value.dtype.itemsize == self.dtype.itemsize, (value.dtype, self.dtype)
        if value.lanes > (line := ALIGNMENT // value.dtype.itemsize):
            self.store(value[:line])
            fence()
            (self + line).store(value[line:])
            return
        address = emit().bitcast(self.ir, value.ir.type.as_pointer())
        emit().store(value.ir, address, align=self.dtype.itemsize)

    def prefetch(self, level: int = 1) -> None:
        """Prefetch the line into the cache of that level. The address need not be valid."""
        read, data = scalar(0, INT32), scalar(1, INT32)
        locality = scalar(4 - level, INT32)  # LLVM counts from 3 for level 1 down to 1 for level 3.
        call("llvm.prefetch.p0", None, 0, self.view(UINT8), read, locality, data)

    def prefetch_all(self, count: int) -> None:
        """Prefetch the cache lines of so many elements."""
        for at in range(0, count * self.dtype.itemsize, ALIGNMENT):
            (self.view(UINT8) + at).prefetch()


def _identity(value: ir.Value, register_class: str) -> ir.Value:
    """Pass a value through empty inline assembly."""
    signature = ir.FunctionType(value.type, [value.type])
    result = emit().asm(signature, "", f"={register_class},0", [value], side_effect=False)
    result.attributes.update(("nounwind", "readnone"))
    return result


def fence() -> None:
    """Keep the optimizer from moving any load or store across here. It costs no instruction."""
    emit().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def pinned(values: Sequence[Value], register_class: str = "w") -> list[Value]:
    """Return the same vectors, computed and in registers before any later load or store.

    It costs no instruction. Kernels use it to keep LLVM from hoisting loads until it has to spill.
    """
    kinds = [value.ir.type for value in values]
    result = ir.LiteralStructType(kinds) if len(values) > 1 else kinds[0]
    constraints = [f"={register_class}"] * len(values) + [str(at) for at in range(len(values))]
    signature = ir.FunctionType(result, kinds)
    operands = [value.ir for value in values]
    outputs = emit().asm(signature, "", ",".join(constraints), operands, side_effect=True)
    if len(values) == 1:
        return [Value(outputs, values[0].dtype)]
    return [
        Value(emit().extract_value(outputs, at), value.dtype) for at, value in enumerate(values)
    ]


def in_order(operation: Callable[[Value], Value], operand: Value) -> Value:
    """Return `operation(operand)`, emitted exactly here among the other pinned values and loads.

    Kernels use it to schedule a loop by hand. The operand must have no later use, or it is copied.
    """
    (result,) = pinned([operation(*pinned([operand]))])
    return result


class Bounded(Pointer):
    """A Pointer to only `length` elements. The lanes of a load that lie beyond them are zeros.

    Offsets must be known at compile time.
    """

    def __init__(self, start: Pointer, length: int) -> None:
        super().__init__(start.ir, start.dtype)
        self.length = length

    def __add__(self, offset: Operand) -> Pointer:
        assert isinstance(offset, int)
        return Bounded(super().__add__(offset), self.length - offset)

    def load(self, lanes: int = 0) -> Value:
        return super().load(min(lanes, self.length)).resized(lanes)


def on_stack(dtype: DTypeLike, count: int, alignment: int | None = None) -> Pointer:
    """Reserve `count` elements in the kernel's stack frame."""
    with emit().goto_entry_block():  # Otherwise a loop would grow the stack.
        memory = emit().alloca(llvm_type(np.dtype(dtype)), count)
    memory.align = alignment
    return Pointer(memory, dtype)


def opaque_table(numbers: Sequence[float], dtype: DTypeLike = "float32") -> Pointer:
    """Return a table of constants that the optimizer cannot see, so that loads stay in the loop."""
    module = emit().module
    digest = hashlib.sha256(repr(numbers).encode()).hexdigest()
    name = f"table {np.dtype(dtype)} {digest}"
    if name not in module.globals:
        content = vector(numbers, dtype).ir.constant
        kind = ir.ArrayType(content[0].type, len(content))
        stored = ir.GlobalVariable(module, kind, name)
        stored.initializer = kind(content)
        stored.global_constant = True
        stored.align = 64
    table = Pointer(module.globals[name], dtype).ir
    signature = ir.FunctionType(table.type, [table.type])
    return Pointer(emit().asm(signature, "", "=r,0", [table], side_effect=True), dtype)


def scalar(number: float, dtype: DTypeLike) -> Value:
    kind = np.dtype(dtype)
    number = float(number) if kind.kind == "f" else int(number)
    return Value(ir.Constant(llvm_type(kind), number), kind)


def vector(numbers: Sequence[float], dtype: DTypeLike) -> Value:
    elements = [scalar(number, dtype).ir for number in numbers]
    return Value(ir.Constant(llvm_type(np.dtype(dtype), len(elements)), elements), dtype)


def unify(*operands: Operand) -> list[Value]:
    """Return Values of one type and length: numbers take the type, and scalars are broadcast."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype, lanes = values[0].dtype, max(value.lanes for value in values)
    assert all(value.dtype == dtype for value in values), [value.dtype for value in values]
    return [(o if isinstance(o, Value) else scalar(o, dtype)).splat(lanes) for o in operands]


def select(condition: Value, chosen: Any, otherwise: Any) -> Any:
    """Choose between two values, lane by lane, or between two pointers."""
    if not isinstance(chosen, Pointer):
        chosen, otherwise = (value.splat(condition.lanes) for value in unify(chosen, otherwise))
    return type(chosen)(emit().select(condition.ir, chosen.ir, otherwise.ir), chosen.dtype)


def minimum(first: Value, second: Operand) -> Value:
    """Return the lesser as `std::min` does, which is `first` if either is a NaN."""
    return select(first > second, second, first)


def maximum(first: Value, second: Operand) -> Value:
    """Return the greater as `std::max` does, which is `first` if either is a NaN."""
    return select(first < second, second, first)


def concatenate(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    left, right = concatenate(parts[:half]), concatenate(parts[half:])
    lanes = max(left.lanes, right.lanes)
    order = [*range(left.lanes), *range(lanes, lanes + right.lanes)]
    return left.resized(lanes).shuffle(order, right.resized(lanes))


def interleave(first: Value, second: Value) -> Value:
    """Return first[0], second[0], first[1], second[1] and so on."""
    lanes = first.lanes
    return first.shuffle([lane + side for lane in range(lanes) for side in (0, lanes)], second)


def call(name: str, dtype: DTypeLike | None, lanes: int, *arguments: Value | Pointer) -> Any:
    """Call an LLVM intrinsic or a C function. `dtype` and `lanes` describe the result.

    A dtype of None stands for void, and 0 lanes for a scalar.
    """
    if dtype is None:
        return call_returning(name, ir.VoidType(), *arguments)
    return Value(call_returning(name, llvm_type(np.dtype(dtype), lanes), *arguments), dtype)


def call_returning(name: str, result: ir.Type, *arguments: Value | Pointer) -> ir.Value:
    """Like `call`, but take any LLVM type for the result, and return a raw IR value."""
    module = emit().module
    values = [argument.ir for argument in arguments]
    function = module.globals.get(name) or ir.Function(
        module, ir.FunctionType(result, [value.type for value in values]), name
    )
    return emit().call(function, values)


def type_suffix(value: Value) -> str:
    """Return the value's type as an overloaded intrinsic's name spells it, such as v4f32."""
    element = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return f"v{value.lanes}{element}" if value.lanes else element


def math(name: str, *operands: Operand) -> Value:
    """Call an LLVM intrinsic whose operands and result share a type, such as sqrt or sadd.sat."""
    values = unify(*operands)
    first = values[0]
    return call(f"llvm.{name}.{type_suffix(first)}", first.dtype, first.lanes, *values)


def repeat(count: Value, body: Callable[..., Any], state: Any = ()) -> Any:
    """Emit a loop that runs `state = body(index, state)` `count` times, and return the state.

    `count` must be at least 1. The state is a Value, a Pointer, or nested lists of them, and it
    lives in registers.
    """
    builder = emit()
    before, loop = builder.block, builder.append_basic_block("repeat")
    builder.branch(loop)
    builder.position_at_end(loop)

    def enter(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [enter(part) for part in item]
        phi = builder.phi(item.ir.type)
        phi.add_incoming(item.ir, before)
        return type(item)(phi, item.dtype)

    def close(entered: Any, item: Any) -> None:
        if isinstance(entered, list):
            for pair in zip(entered, item, strict=True):
                close(*pair)
        else:
            entered.ir.add_incoming(item.ir, builder.block)

    index, entered = enter(scalar(0, INT64)), enter(state)
    result = body(index, entered)
    following = index + 1
    finished = following.equals(count)
    close([index, entered], [following, () if result is None else result])
    after = builder.append_basic_block("repeated")
    builder.cbranch(finished.ir, after, loop)
    builder.position_at_end(after)
    return result


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """Run the block only if the scalar condition holds. Its Values cannot be used after it."""
    with emit().if_then(condition.ir):
        yield
