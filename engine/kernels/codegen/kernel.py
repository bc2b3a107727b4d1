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

from llmtop.engine.kernels.codegen.flow import loop
from llmtop.engine.kernels.codegen.maths import minimum
from llmtop.engine.kernels.codegen.target import TARGET, Target
from llmtop.engine.kernels.codegen.values import (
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

# A job is a row of 64-bit words, in this order.
FUNCTION = 0  # the address of the machine code
CHUNKS = 1  # the number of pieces that threads can take
STAGE = 2  # the slot that gains the time when this job ends, or NO_STAGE
CURSOR = 3  # the address of the step's position and count of tokens, which all jobs share
ROWS = 4  # the most tokens that the job's arrays hold
ARGUMENTS = 5  # From here, each argument has two words: its value or address, and the bytes from row to row.
NO_STAGE = -1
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
        """Give the start and end of this chunk's part of `total` items."""
        return part_of(total, self.chunk, self.chunks)

    def my_tokens(self) -> Any:
        """Emit a loop over this chunk's part of the step's tokens."""
        return loop(*self.share(self.tokens))


def begin_function(symbol: str, target: Target, signature: Any) -> Any:
    """Start a function, into which all operations on values are emitted from now on."""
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
    """A kernel for certain argument types and constants. It becomes one function in machine code."""

    body: Callable[..., Any]
    kinds: tuple[str, ...]  # of the arguments: an array's dtype, "int" or "float"
    constants: tuple[tuple[str, Any], ...]

    @property
    def title(self) -> str:
        return self.body.__name__

    def __str__(self) -> str:
        return f"{self.body.__module__}.{self.title}{self.kinds}{self.constants}"

    def build(self, symbol: str, target: Target) -> str:
        """Run the kernel's Python body, and give LLVM's text for `void symbol(job, chunk, scratch)`."""
        function = begin_function(symbol, target, ir.FunctionType(VOID, [ADDRESS, I64, ADDRESS]))
        job = Pointer(function.args[0], I64)
        cursor = Pointer.at(job[CURSOR], I64)
        tokens = minimum(cursor[1], job[ROWS])
        work = Work(
            chunk=Value(function.args[1]),
            chunks=job[CHUNKS],
            position=cursor[0],
            tokens=tokens,
            scratch=Pointer(function.args[2], I8),
        )
        arguments = [unpack(job + index(ARGUMENTS + 2 * number), kind) for number, kind in enumerate(self.kinds)]
        self.body(work, *arguments, **dict(self.constants))
        emit().ret_void()
        return str(function.module)


def unpack(words: Pointer, kind: str) -> Pointer | Value:
    """Emit the code that reads an argument from the two words that `pack` made."""
    if kind in ELEMENTS:
        return Pointer.at(words[0], ELEMENTS[kind], words[1])
    return words[0] if kind == "int" else words[0].to(I32).view(F32)


def pack(argument: Argument) -> tuple[int, int]:
    """Give the two words that stand for an argument in a job's row."""
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data, argument.strides[0]
    if isinstance(argument, int):
        return argument, 0
    return int(np.float32(argument).view(np.int32)), 0


@dataclass(frozen=True)
class Job:
    """A kernel together with its arguments. The pool calls it once for each chunk."""

    code: Specialization
    arguments: tuple[Argument, ...]
    chunks: int = 1
    scratch_bytes: int = 0

    def split(self, chunks: int, scratch_bytes: int = 0) -> "Job":
        """Give this job in `chunks` pieces, with `scratch_bytes` of memory for each thread."""
        return replace(self, chunks=chunks, scratch_bytes=scratch_bytes)

    def words(self, function: int, cursor: NDArray[np.int64], rows: int, stage: int = NO_STAGE) -> list[int]:
        """Give the job's row for a pool's table."""
        words = [function, self.chunks, stage, cursor.ctypes.data, rows]
        words += [word for argument in self.arguments for word in pack(argument)]
        return words + [0] * (JOB_WORDS - len(words))


def kernel(body: Callable[..., None]) -> Callable[..., Job]:
    """Decorate a function that emits code, so that calling it without its `work` argument gives a `Job`."""

    def make_job(*arguments: Argument, **constants: Any) -> Job:
        kinds = tuple(KIND_OF_DTYPE[a.dtype] if isinstance(a, np.ndarray) else type(a).__name__ for a in arguments)
        return Job(Specialization(body, kinds, tuple(constants.items())), arguments)

    return make_job
