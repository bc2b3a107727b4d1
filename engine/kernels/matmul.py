"""Operations that read a weight matrix: products and embedding look-ups."""

import math

import gguf
import numpy as np
from numpy.typing import NDArray

from llmtop.engine.common.errors import InputError
from llmtop.engine.kernels import gemm
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.kernel import Job, Work, kernel
from llmtop.engine.kernels.codegen.values import Pointer, Value
from llmtop.engine.kernels.formats import dequantize_row, has_kernels
from llmtop.engine.kernels.matvec import matvec
from llmtop.engine.kernels.packing import packed
from llmtop.engine.kernels.tape import Tape
from llmtop.engine.model.header import Tensor
from llmtop.engine.records.stages import Amount, Cost

CHUNK_BYTES = 16 << 10  # of weights: about 1 µs, so that no thread waits long for another's last chunk
MAX_CHUNKS = 4096
REFERENCE_WEIGHTS = 1 << 20  # dequantized at a time


class UnsupportedWeightTypeError(InputError):
    """A tensor cannot be dequantized. A caller that knows the file can word a better remedy with `what`."""

    def __init__(self, message: str, what: str = "") -> None:
        super().__init__(message)
        self.what = what


def dequantize(tensor: Tensor, rows: slice | NDArray[np.int64] = slice(None)) -> Floats:
    """Give some rows of a tensor as float32."""
    try:
        return gguf.dequantize(tensor.data[rows], gguf.GGMLQuantizationType[tensor.type])
    except (NotImplementedError, KeyError):  # The gguf package cannot dequantize the type, or does not know it.
        what = f"the weight type {tensor.type} in {tensor.name}"
        message = f"The numpy engine does not support {what}. Use another quantization."
        raise UnsupportedWeightTypeError(message, what) from None


def multiply(x: Floats, weight: Tensor, out: Floats, first_row: int = 0) -> None:
    """Compute `out = x @ weight.T` in numpy, a few rows at a time so that memory stays bounded."""
    step = max(1, REFERENCE_WEIGHTS // weight.shape[-1])
    for start in range(0, out.shape[1], step):
        stop = min(start + step, out.shape[1])
        out[:, start:stop] = x @ dequantize(weight, slice(first_row + start, first_row + stop)).T


def chunks_for(weight_bytes: int) -> int:
    return min(max(1, weight_bytes // CHUNK_BYTES), MAX_CHUNKS)


def kernel_name(tape: Tape, weight: Tensor) -> str:
    """Give "general" if a weight type falls back on numpy for want of a kernel, and otherwise ""."""
    if has_kernels(weight.type) or not tape.plan.vector:
        return ""
    dequantize(weight, slice(1))  # refuses a type that nothing can read
    return "general"


def matmul_jobs(tape: Tape, x: Floats, weight: Tensor, out: Floats) -> list[Job]:
    """Give the jobs that pack the input and multiply it, or none if the weight type has no kernel."""
    if not has_kernels(weight.type):
        return []
    rows = len(weight.data)
    constants = {"kind": weight.type, "width": x.shape[1]}
    inputs, jobs = packed(tape, x, weight.type)
    panel_rows = gemm.panel_rows(tape.plan.target)
    if len(x) == 1 or rows < panel_rows:
        chunks = min(chunks_for(len(x) * weight.data.nbytes), rows)
        return [*jobs, matvec(weight.data, rows, inputs, out, **constants).split(chunks)]
    scratch = gemm.scratch_bytes(weight.type, x.shape[1], tape.plan.target)
    chunks = min(math.ceil(rows / panel_rows), MAX_CHUNKS)
    return [*jobs, gemm.gemm(weight.data, rows, inputs, out, **constants).split(chunks, scratch)]


def matmul_cost(weight: Tensor) -> Cost:
    return Cost(Amount(weight.data.nbytes), Amount(per_token=2 * weight.weights))


def matmul(tape: Tape, name: str, weight: Tensor, x: Floats, parts: tuple[str, ...] = ()) -> Floats:
    """Multiply each token's row of `x` by a weight matrix."""
    out = tape.buffer(name, (len(x), len(weight.data)))

    def reference(_position: int, tokens: int) -> None:
        multiply(x[:tokens], weight, out[:tokens])

    jobs = matmul_jobs(tape, x, weight, out)
    cost = matmul_cost(weight)
    tape.add(name, out, reference, jobs, cost, [weight], matmul=True, parts=parts, kernel=kernel_name(tape, weight))
    return out


@kernel
def embed_rows(work: Work, table: Pointer, ids: Pointer, scale: Value, out: Pointer, *, kind: str, width: int) -> None:
    for token in work.my_tokens():
        for start, weights in dequantize_row(kind, table.row(ids[token]), width):
            (out.row(token) + start).store(weights * scale)


def embed(tape: Tape, name: str, table: Tensor, scale: float = 1.0) -> Floats:
    """Look up the row of `table` for each of the step's token ids, and multiply it by `scale`."""
    dequantize(table, slice(1))  # refuses a type that nothing can read
    width = table.shape[-1]
    out = tape.buffer(name, (tape.rows, width))

    def reference(_position: int, tokens: int) -> None:
        out[:tokens] = dequantize(table, tape.ids[:tokens]) * scale

    job = tape.by_rows(embed_rows(table.data, tape.ids, scale, out, kind=table.type, width=width), out)
    cost = Cost(Amount(per_token=table.data.shape[1]), Amount(per_token=width))
    jobs = [job] if has_kernels(table.type) else []
    tape.add(name, out, reference, jobs, cost, [table], kernel=kernel_name(tape, table))
    return out
