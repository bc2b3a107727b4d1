"""RMS normalization, of whole rows or of each head."""

from collections.abc import Sequence

import numpy as np

from engine.kernels.arrays import Floats
from engine.kernels.codegen.flow import Variable, loop, strides
from engine.kernels.codegen.kernel import Work, kernel
from engine.kernels.codegen.maths import fma, fold, padded, sqrt
from engine.kernels.codegen.target import target
from engine.kernels.codegen.values import F32, Pointer, Value, constant
from engine.kernels.tape import Tape, streaming
from engine.model.header import Tensor


def sum_of_squares(x: Pointer, size: int) -> Value:
    step = 4 * target().lanes
    total = Variable(constant(0, F32, step))
    for start, lanes in strides(size, step):
        values = padded((x + start).load(lanes), step)
        total.value = fma(values, values, total.value)
    return fold(total.value)


@kernel
def normalize(work: Work, x: Pointer, gain: Pointer, epsilon: Value, out: Pointer, heads: Value, *, size: int) -> None:
    for token in work.my_tokens():
        for head in loop(0, heads):
            source, destination = x.row(token) + head * size, out.row(token) + head * size
            factor = epsilon.like(1) / sqrt(sum_of_squares(source, size) / size + epsilon)
            for start, lanes in strides(size, 4 * target().lanes):
                (destination + start).store((source + start).load(lanes) * factor * (gain + start).load(lanes))


def rms_norm(tape: Tape, name: str, x: Floats, gain: Floats, epsilon: float, tensors: Sequence[Tensor] = ()) -> Floats:
    """Normalizes each stretch of a row that is as long as `gain`."""
    out, size = tape.buffer(name, x.shape), len(gain)

    def reference(_position: int, tokens: int) -> None:
        heads = x[:tokens].reshape(tokens, -1, size)
        out[:tokens] = (heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + epsilon) * gain).reshape(tokens, -1)

    job = tape.by_rows(normalize(x, gain, epsilon, out, x.shape[1] // size, size=size), x)
    tape.add(name, out, reference, [job], streaming(x.shape[1], 2, 4, gain.nbytes), tensors)
    return out
