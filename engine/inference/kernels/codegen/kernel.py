"""The `@kernel` decorator and the jobs that kernels make.

Calling a kernel computes nothing: it returns a `Job`. Positional arguments (arrays, integers, floats) reach the
machine code at run time; keyword arguments are constants that the code is specialized for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from engine.inference.kernels.codegen.flow import loop
from engine.inference.kernels.codegen.maths import minimum
from engine.inference.kernels.codegen.target import TARGET, Target
from engine.inference.kernels.codegen.values import (
    ADDRESS,
    BUILDER,
    F32,
    I8,
    I16,
    I32,
    I64,
    VOID,
    Index,
    Pointer,
    Value,
    emit,
    index,
)

# A job is a row of 64-bit words: these fields, then two words for each argument (value or address; row stride).
FUNCTION, CHUNKS, STAGE, CURSOR, ROWS, ARGUMENTS = range(6)
JOB_WORDS = 32
ELEMENTS = {"float32": F32, "float16": I16, "int64": I64, "int32": I32, "int8": I8, "uint8": I8}
KIND_OF_DTYPE = {np.dtype(name): name for name in ELEMENTS}  # `dtype.name` takes microseconds
Argument = NDArray[Any] | int | float


def part_of(total: Index, number: Value, parts: Value) -> tuple[Value, Value]:
    """Cut `total` items into nearly equal parts, and give where one of them starts and ends."""
    return number * total // parts, (number + 1) * total // parts


@dataclass(frozen=True)
class Work:
    """What a kernel knows about the piece of work that it was handed."""

    chunk: Value
    chunks: Value
    position: Value  # of the step's first token
    tokens: Value  # rows that this step fills
    scratch: Pointer  # this thread's own

    def share(self, total: Index) -> tuple[Value, Value]:
        return part_of(total, self.chunk, self.chunks)

    def my_tokens(self) -> Any:
        return loop(*self.share(self.tokens))


def begin_function(symbol: str, target: Target, signature: Any) -> Any:
    """From here on, operations on values are emitted into this function."""
    module = ir.Module()
    module.triple = target.triple
    function = ir.Function(module, signature, symbol)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    body = function.append_basic_block("start")
    builder.branch(body)
    builder.position_at_end(body)
    BUILDER.set(builder)
    TARGET.set(target)
    return function


@dataclass(frozen=True)
class Specialization:
    """One function in machine code."""

    body: Callable[..., Any]
    kinds: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]

    @property
    def title(self) -> str:
        return self.body.__name__

    def __str__(self) -> str:
        return f"{self.body.__module__}.{self.title}{self.kinds}{self.constants}"

    def build(self, symbol: str, target: Target) -> str:
        """LLVM's text for `void symbol(job, chunk, scratch)`."""
        function = begin_function(symbol, target, ir.FunctionType(VOID, [ADDRESS, I64, ADDRESS]))
        job = Pointer(function.args[0], I64)
        cursor = Pointer.at(job[CURSOR], I64)
        tokens = minimum(cursor[1], job[ROWS])
        work = Work(Value(function.args[1]), job[CHUNKS], cursor[0], tokens, Pointer(function.args[2], I8))
        self.body(
            work, *(unpack(job + index(ARGUMENTS + 2 * i), k) for i, k in enumerate(self.kinds)), **dict(self.constants)
        )
        emit().ret_void()
        return str(function.module)


def unpack(words: Pointer, kind: str) -> Pointer | Value:
    if kind in ELEMENTS:
        return Pointer.at(words[0], ELEMENTS[kind], words[1])
    return words[0] if kind == "int" else words[0].to(I32).view(F32)


def pack(argument: Argument) -> tuple[int, int]:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data, argument.strides[0]
    return argument if isinstance(argument, int) else int(np.float32(argument).view(np.int32)), 0


@dataclass(frozen=True)
class Job:
    code: Specialization
    arguments: tuple[Argument, ...]
    chunks: int = 1
    scratch_bytes: int = 0

    def split(self, chunks: int, scratch_bytes: int = 0) -> "Job":
        return replace(self, chunks=chunks, scratch_bytes=scratch_bytes)

    def words(self, function: int, cursor: NDArray[np.int64], rows: int, stage: int = -1) -> list[int]:
        words = [function, self.chunks, stage, cursor.ctypes.data, rows]
        words += [word for argument in self.arguments for word in pack(argument)]
        return words + [0] * (JOB_WORDS - len(words))


def kernel(body: Callable[..., None]) -> Callable[..., Job]:
    def make_job(*arguments: Argument, **constants: Any) -> Job:
        kinds = tuple(KIND_OF_DTYPE[a.dtype] if isinstance(a, np.ndarray) else type(a).__name__ for a in arguments)
        return Job(Specialization(body, kinds, tuple(constants.items())), arguments)

    return make_job
