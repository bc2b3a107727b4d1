"""RMS and layer normalization, of whole rows or of each head."""

from collections.abc import Sequence

import numpy as np

from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.flow import Variable, loop, strides
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.maths import fma, fold, padded, sqrt
from llmtop.engine.kernels.codegen.target import target
from llmtop.engine.kernels.codegen.values import F32, Pointer, Value, constant
from llmtop.engine.kernels.tape import Tape, streaming
from llmtop.engine.model.header import Tensor


def sum_of_squares(x: Pointer, size: int) -> Value:
    step = 4 * target().lanes  # Four registers make four independent sums.
    total = Variable(constant(0, F32, step))
    for start, lanes in strides(size, step):
        values = padded((x + start).load(lanes), step)
        total.value = fma(values, values, total.value)
    return fold(total.value)


@kernel
def normalize(work: Work, x: Pointer, gain: Pointer, epsilon: Value, out: Pointer, heads: Value, *, size: int) -> None:
    """Divide each head of `size` elements by its root mean square, and multiply it by `gain`."""
    for token in work.my_tokens():
        for head in loop(0, heads):
            source = x.row(token) + head * size
            destination = out.row(token) + head * size
            factor = 1 / sqrt(sum_of_squares(source, size) / size + epsilon)
            for start, lanes in strides(size, 4 * target().lanes):
                (destination + start).store((source + start).load(lanes) * factor * (gain + start).load(lanes))


def rms_norm(tape: Tape, name: str, x: Floats, gain: Floats, epsilon: float, tensors: Sequence[Tensor] = ()) -> Floats:
    """Normalize each stretch of a row that is as long as `gain`."""
    out = tape.buffer(name, x.shape)
    size = len(gain)

    def reference(_position: int, tokens: int) -> None:
        heads = x[:tokens].reshape(tokens, -1, size)
        out[:tokens] = (heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + epsilon) * gain).reshape(tokens, -1)

    job = tape.by_rows(normalize(x, gain, epsilon, out, x.shape[1] // size, size=size), x)
    cost = streaming(x.shape[1], arrays=2, flops_each=4, weight_bytes=gain.nbytes)
    tape.add(name, out, reference, [job], cost, tensors)
    return out


@kernel
def standardize(
    work: Work, x: Pointer, gain: Pointer, bias: Pointer, epsilon: Value, out: Pointer, *, size: int
) -> None:
    """Bring each row to a mean of 0 and a variance of 1, and then apply `gain` and `bias`."""
    step = 4 * target().lanes
    for token in work.my_tokens():
        source = x.row(token)
        destination = out.row(token)
        total = Variable(constant(0, F32, step))
        for start, lanes in strides(size, step):
            total.value += padded((source + start).load(lanes), step)
        mean = fold(total.value) / size
        for start, lanes in strides(size, step):
            (destination + start).store((source + start).load(lanes) - mean)
        factor = 1 / sqrt(sum_of_squares(destination, size) / size + epsilon)
        for start, lanes in strides(size, step):
            scaled = (destination + start).load(lanes) * factor
            (destination + start).store(fma(scaled, (gain + start).load(lanes), (bias + start).load(lanes)))


def layer_norm(
    tape: Tape, name: str, x: Floats, gain: Floats, bias: Floats, epsilon: float, tensors: Sequence[Tensor]
) -> Floats:
    out = tape.buffer(name, x.shape)

    def reference(_position: int, tokens: int) -> None:
        centred = x[:tokens] - x[:tokens].mean(-1, keepdims=True)
        out[:tokens] = centred / np.sqrt(np.mean(centred**2, -1, keepdims=True) + epsilon) * gain + bias

    job = tape.by_rows(standardize(x, gain, bias, epsilon, out, size=len(gain)), x)
    cost = streaming(len(gain), arrays=2, flops_each=7, weight_bytes=2 * gain.nbytes)
    tape.add(name, out, reference, [job], cost, tensors)
    return out
