"""Scalars, vectors and pointers whose Python operators emit LLVM instructions.

A kernel is a Python function that runs once, at compile time. Python's own `for` and `if` therefore unroll and
specialize; `flow.loop` and `flow.when` are what the processor runs.
"""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
ADDRESS = ir.PointerType()
VOID = ir.VoidType()
BITS = {I1: 1, I8: 8, I16: 16, I32: 32, I64: 64, F16: 16, F32: 32}

Type: TypeAlias = Any  # llvmlite has no annotations
Operand: TypeAlias = "Value | int | float | Sequence[int]"
Index: TypeAlias = "Value | int"

BUILDER: ContextVar[Any] = ContextVar("builder")
emit = BUILDER.get  # `emit()` is the llvmlite builder of the kernel that is being written.


def shaped(element: Type, lanes: int | None) -> Type:
    """Give the type of a vector of `lanes` elements, or of a scalar if `lanes` is None."""
    return element if lanes is None else ir.VectorType(element, lanes)


def constant(number: float | Sequence[int], element: Type, lanes: int | None = None) -> "Value":
    """Make a scalar, a vector that repeats a number, or a vector of the given numbers."""
    if isinstance(number, Sequence):
        return Value(ir.Constant(ir.VectorType(element, len(number)), list(number)))
    return Value(ir.Constant(shaped(element, lanes), number if lanes is None else [number] * lanes))


def index(number: Index) -> "Value":
    """Make a 64-bit value of a Python integer. A value passes through."""
    return number if isinstance(number, Value) else constant(number, I64)


class Value:
    """A scalar or a vector. Integers are signed, except that `>>` and `unsigned` fill with zeros."""

    def __init__(self, instruction: Any) -> None:
        self.ir = instruction
        is_vector = isinstance(instruction.type, ir.VectorType)
        self.lanes: int | None = instruction.type.count if is_vector else None
        self.element: Type = instruction.type.element if is_vector else instruction.type

    def __len__(self) -> int:
        return self.lanes or 1

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while compiling: use when() or where()")

    def like(self, other: Operand) -> "Value":
        """Give `other` this value's lanes, and also its type if `other` is a Python number."""
        if not isinstance(other, Value):
            return constant(other, self.element, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def pair(self, other: Operand) -> tuple[Any, Any]:
        """Give both operands of an instruction to llvmlite, with a scalar broadcast to the other's lanes."""
        right = self.like(other)
        return right.like(self).ir, right.ir

    def binary(self, other: Operand, for_integers: str, for_floats: str = "") -> "Value":
        return Value(getattr(emit(), for_floats if self.element == F32 else for_integers)(*self.pair(other)))

    def compare(self, relation: str, other: Operand) -> "Value":
        instruction = emit().fcmp_ordered if self.element == F32 else emit().icmp_signed
        return Value(instruction(relation, *self.pair(other)))

    def __add__(self, other: Operand) -> "Value":
        return self.binary(other, "add", "fadd")

    def __sub__(self, other: Operand) -> "Value":
        return self.binary(other, "sub", "fsub")

    def __mul__(self, other: Operand) -> "Value":
        return self.binary(other, "mul", "fmul")

    def __truediv__(self, other: Operand) -> "Value":
        return self.binary(other, "", "fdiv")

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> "Value":
        return self.binary(other, "udiv")

    def __mod__(self, other: Operand) -> "Value":
        return self.binary(other, "urem")

    def __and__(self, other: Operand) -> "Value":
        return self.binary(other, "and_")

    def __or__(self, other: Operand) -> "Value":
        return self.binary(other, "or_")

    def __xor__(self, other: Operand) -> "Value":
        return self.binary(other, "xor")

    def __lshift__(self, other: Operand) -> "Value":
        return self.binary(other, "shl")

    def __rshift__(self, other: Operand) -> "Value":
        return self.binary(other, "lshr")

    def __lt__(self, other: Operand) -> "Value":
        return self.compare("<", other)

    def __le__(self, other: Operand) -> "Value":
        return self.compare("<=", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self.compare(">=", other)

    def __neg__(self) -> "Value":
        return Value(emit().fneg(self.ir)) if self.element == F32 else self.like(0) - self

    def equals(self, other: Operand) -> "Value":
        return self.compare("==", other)

    def to(self, element: Type) -> "Value":
        """Convert to another type, like numpy's `astype`."""
        if element == self.element:
            return self
        widens = BITS[element] > BITS[self.element]
        from_float = self.element in (F16, F32)
        if from_float and element in (F16, F32):
            name = "fpext" if widens else "fptrunc"
        elif from_float:
            name = "fptosi"
        elif element == F32:
            name = "sitofp"
        else:
            name = "sext" if widens else "trunc"
        return Value(getattr(emit(), name)(self.ir, shaped(element, self.lanes)))

    def unsigned(self, element: Type) -> "Value":
        """Widen integers by filling with zeros."""
        return Value(emit().zext(self.ir, shaped(element, self.lanes)))

    def view(self, element: Type) -> "Value":
        """Cut the same bits into elements of another type, like numpy's `view`."""
        lanes = len(self) * BITS[self.element] // BITS[element]
        return Value(emit().bitcast(self.ir, shaped(element, lanes if self.lanes or lanes > 1 else None)))

    def lane(self, which: Index) -> "Value":
        return Value(emit().extract_element(self.ir, index(which).ir))

    def pick(self, lanes: Iterable[int], second: "Value | None" = None) -> "Value":
        """Make a vector of the given lanes. The lanes of `second` are numbered after this value's."""
        return Value(
            emit().shuffle_vector(self.ir, (self if second is None else second).ir, constant([*lanes], I32).ir)
        )

    def splat(self, lanes: int) -> "Value":
        """Repeat a scalar in every lane of a vector."""
        return vector([self]).pick([0] * lanes)


def vector(scalars: Sequence[Value]) -> Value:
    result = ir.Constant(shaped(scalars[0].element, len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        result = emit().insert_element(result, scalar.ir, I32(lane))
    return Value(result)


def join(first: Value, second: Value) -> Value:
    """Concatenate two vectors of the same length."""
    return first.pick(range(2 * len(first)), second)


def where(condition: Value, chosen: Value, otherwise: Operand) -> Value:
    """Choose lane by lane, like `numpy.where`."""
    return Value(emit().select(condition.ir, *chosen.pair(otherwise)))


def intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    """Call one of LLVM's built-in functions, most of which are a single instruction."""
    module = emit().module
    signature = ir.FunctionType(result, [argument.ir.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(emit().call(function, [argument.ir for argument in arguments]))


def call(address: Value, result: Type, *arguments: Value) -> Value:
    """Call the C function at an address that is only known at run time."""
    signature = ir.FunctionType(result, [argument.ir.type for argument in arguments])
    function = emit().inttoptr(address.ir, signature.as_pointer())
    return Value(emit().call(function, [argument.ir for argument in arguments]))


class Pointer:
    """An address with an element type; adding to it moves by elements. `row` moves along an array's first axis."""

    def __init__(self, address: Any, element: Type, row_bytes: Value | None = None) -> None:
        self.ir = address
        self.element = element
        self.row_bytes = row_bytes

    @classmethod
    def at(cls, address: Value, element: Type, row_bytes: Value | None = None) -> "Pointer":
        return cls(emit().inttoptr(address.ir, ADDRESS), element, row_bytes)

    @property
    def address(self) -> Value:
        return Value(emit().ptrtoint(self.ir, I64))

    def __add__(self, elements: Index) -> "Pointer":
        address = emit().gep(self.ir, [index(elements).ir], source_etype=self.element)
        return Pointer(address, self.element, self.row_bytes)

    def row(self, row: Index) -> "Pointer":
        assert self.row_bytes is not None
        return (self.view(I8) + self.row_bytes * row).view(self.element)

    def view(self, element: Type) -> "Pointer":
        return Pointer(self.ir, element, self.row_bytes)

    def load(self, lanes: int | None = None) -> Value:
        """Load a vector of `lanes` elements, or else a scalar. The address need not be aligned."""
        return Value(emit().load(self.ir, typ=shaped(self.element, lanes), align=1))

    def store(self, value: Value | float) -> None:
        emit().store((value if isinstance(value, Value) else constant(value, self.element)).ir, self.ir, align=1)

    def __getitem__(self, position: Index) -> Value:
        return (self + position).load()

    def __setitem__(self, position: Index, value: Value | float) -> None:
        (self + position).store(value)

    def prefetch(self, ahead_bytes: Index) -> None:
        read, keep_close, data = (constant(flag, I32) for flag in (0, 3, 1))
        intrinsic("llvm.prefetch.p0", VOID, Value((self.view(I8) + ahead_bytes).ir), read, keep_close, data)
