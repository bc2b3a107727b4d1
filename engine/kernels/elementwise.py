"""Operations on each element alone. A formula is written once and runs on numpy arrays or on a kernel's vectors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmtop.engine.common.errors import InputError
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen import maths
from llmtop.engine.kernels.codegen.flow import loop, strides
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.target import target
from llmtop.engine.kernels.codegen.values import Pointer, Value
from llmtop.engine.kernels.tape import Tape, streaming
from llmtop.engine.model.header import Tensor
from llmtop.engine.records.stages import Cost


@dataclass(frozen=True)
class Formula:
    """A function of elements that works on numpy arrays and on a kernel's vectors alike."""

    compute: Callable[..., Any]
    flops: int  # for each element

    def __repr__(self) -> str:  # names the compiled kernel
        return self.compute.__name__


def formula(flops: int) -> Callable[[Callable[..., Any]], Formula]:
    return lambda compute: Formula(compute, flops)


def library_of(x: Any) -> Any:
    """Give the module whose `exp`, `minimum` and `maximum` work on `x`."""
    return maths if isinstance(x, Value) else np


def sigmoid(x: Any) -> Any:
    return maths.sigmoid(x) if isinstance(x, Value) else 1 / (1 + np.exp(-x))


def gelu(x: Any) -> Any:
    """Approximate GELU with tanh, through tanh(y) = 2 sigmoid(2y) - 1."""
    return x * sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))


@formula(flops=1)
def add(x: Any, y: Any) -> Any:
    return x + y


@formula(flops=1)
def times(x: Any, y: Any) -> Any:
    return x * y


@formula(flops=5)
def swiglu(gate: Any, up: Any) -> Any:
    return gate * sigmoid(gate) * up


@formula(flops=10)
def geglu(gate: Any, up: Any) -> Any:
    return gelu(gate) * up


@formula(flops=18)
def exact_gelu(x: Any) -> Any:
    """Compute x Φ(x). The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 1e-7."""
    size = library_of(x).maximum(x, -x)
    t = 1 / (size * 0.2316419 + 1)
    tail = library_of(x).exp(x * x * -0.5) * (2 * math.pi) ** -0.5
    series = t * 1.330274429
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = (series + coefficient) * t
    return library_of(x).maximum(x, 0.0) - size * tail * series


@formula(flops=2)
def add_scaled(x: Any, y: Any, scale: Any) -> Any:
    return x + y * scale


@formula(flops=4)
def sigmoid_gate(x: Any, gate: Any) -> Any:
    return x * sigmoid(gate)


@formula(flops=9)
def clamped_swiglu(gate: Any, up: Any) -> Any:
    """Compute gpt-oss's variant of SwiGLU."""
    limit = 7.0
    library = library_of(gate)
    gate = library.minimum(gate, limit)
    activated = gate * sigmoid(gate * 1.702)
    up = library.maximum(library.minimum(up, limit), -limit)
    return activated * (up + 1)


@formula(flops=7)
def softcap(x: Any, cap: Any) -> Any:
    """Compute `cap * tanh(x / cap)`."""
    return (sigmoid(x / cap * 2) * 2 - 1) * cap


@kernel
def map_elements(work: Work, out: Pointer, *operands: Pointer | Value, rule: Formula, widths: tuple[int, ...]) -> None:
    """Apply a formula to each token's row. An operand of width 1 is broadcast along the row."""

    def read(operand: Pointer | Value, width: int, token: Value, start: Value, lanes: int) -> Value:
        if isinstance(operand, Value):
            return operand
        row = operand.row(token)
        return (row + start).load(lanes) if width > 1 else row[0].splat(lanes)

    for token in work.my_tokens():
        for start, lanes in strides(widths[0], target().lanes):
            values = [read(*pair, token, start, lanes) for pair in zip(operands, widths, strict=True)]
            (out.row(token) + start).store(rule.compute(*values))


def apply(
    tape: Tape,
    name: str,
    rule: Formula,
    x: Floats,
    *others: Floats | float,
    tensors: Sequence[Tensor] = (),
    out: Floats | None = None,
    cost: Cost | None = None,
) -> Floats:
    """Compute `rule(x, *others)`, which overwrites `x` unless `out` is given.

    Operands broadcast as in numpy: an array with one axis serves every token, and one column serves every element.
    """
    out = x[...] if out is None else out
    operands = [x, *(other if isinstance(other, float) else np.broadcast_to(other, x.shape) for other in others)]

    def reference(_position: int, tokens: int) -> None:
        values = [operand if isinstance(operand, float) else operand[:tokens] for operand in operands]
        out[:tokens] = rule.compute(*values)

    widths = tuple(1 if isinstance(operand, float) else operand.shape[-1] for operand in (x, *others))
    job = tape.by_rows(map_elements(out, *operands, rule=rule, widths=widths), x)
    arrays = 2 + len([other for other in others if np.ndim(other) == 2])  # with `x` and `out`
    cost = cost or streaming(x.shape[1], arrays, rule.flops, sum(tensor.data.nbytes for tensor in tensors))
    tape.add(name, out, reference, [job], cost, tensors)
    return out


def add_bias(tape: Tape, name: str, x: Floats, bias: Floats, tensor: Tensor) -> Floats:
    """Add a bias as part of a matmul's stage, whose cost stays that of its matrix."""
    return apply(tape, name, add, x, bias, tensors=[tensor], cost=Cost())


@kernel
def add_position_rows(work: Work, x: Pointer, table: Pointer, *, width: int) -> None:
    for token in work.my_tokens():
        for start, lanes in strides(width, target().lanes):
            place = x.row(token) + start
            place.store(place.load(lanes) + (table.row(work.position + token) + start).load(lanes))


def add_positions(tape: Tape, x: Floats, table: Floats, tensor: Tensor) -> Floats:
    """Add learned position embeddings. The context cannot be longer than their table."""
    if tape.plan.context > len(table) and not tape.always_full:
        raise InputError(f"This model knows {len(table):,} positions. Use a context (-c) of that many or fewer.")

    def reference(position: int, tokens: int) -> None:
        x[:tokens] += table[position : position + tokens]

    job = tape.by_rows(add_position_rows(x, table, width=x.shape[1]), x)
    tape.add("position_embd", x, reference, [job], streaming(x.shape[1], arrays=3, flops_each=1), [tensor])
    return x[...]


@kernel
def copy_stretches(work: Work, x: Pointer, out: Pointer, count: Value, *, size: int, stride: int) -> None:
    """Copy `count` stretches of `size` elements, which begin `stride` apart, so that they lie side by side."""
    for token in work.my_tokens():
        for number in loop(0, count):
            for start, lanes in strides(size, target().lanes):
                (out.row(token) + number * size + start).store((x.row(token) + number * stride + start).load(lanes))


def unzip(tape: Tape, name: str, x: Floats, size: int) -> tuple[Floats, Floats]:
    """Separate two arrays whose stretches of `size` alternate in each row, as part of the stage that made them."""
    count = x.shape[1] // (2 * size)
    first, second = (tape.buffer(f"{name} {side}", (len(x), count * size)) for side in range(2))

    def reference(_position: int, tokens: int) -> None:
        for side, out in enumerate((first, second)):
            out[:tokens] = x[:tokens].reshape(tokens, count, 2, size)[:, :, side].reshape(tokens, -1)

    jobs = [
        copy_stretches(source, out, count, size=size, stride=2 * size)
        for source, out in ((x, first), (x[:, size:], second))
    ]
    tape.add(name, x, reference, [tape.by_rows(job, x) for job in jobs], Cost())
    return first, second


@kernel
def copy_last_row(work: Work, x: Pointer, out: Pointer, *, width: int) -> None:
    for start, lanes in strides(width, target().lanes):
        (out + start).store((x.row(work.tokens - 1) + start).load(lanes))


def last_row(tape: Tape, name: str, x: Floats) -> Floats:
    """Keep only the step's last token, which is the only one whose logits are sampled."""
    if len(x) == 1:
        return x
    out = tape.buffer("last row", (1, x.shape[1]))

    def reference(_position: int, tokens: int) -> None:
        out[0] = x[tokens - 1]

    tape.add(name, x, reference, [copy_last_row(x, out, width=x.shape[1])], Cost())
    return out
