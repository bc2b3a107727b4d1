"""Operations on each element alone. A formula is written once and runs on numpy arrays or on a kernel's vectors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.kernels.arrays import Floats
from engine.kernels.codegen import maths
from engine.kernels.codegen.flow import strides
from engine.kernels.codegen.kernel import Work, kernel
from engine.kernels.codegen.target import target
from engine.kernels.codegen.values import Pointer, Value
from engine.kernels.tape import Tape, streaming
from engine.model.header import Tensor
from engine.stages import Cost


@dataclass(frozen=True)
class Formula:
    compute: Callable[..., Any]
    flops: int

    def __repr__(self) -> str:  # names the compiled kernel
        return self.compute.__name__


def formula(flops: int) -> Callable[[Callable[..., Any]], Formula]:
    return lambda compute: Formula(compute, flops)


def sigmoid(x: Any) -> Any:
    return maths.sigmoid(x) if isinstance(x, Value) else 1 / (1 + np.exp(-x))


def gelu(x: Any) -> Any:
    """The tanh approximation, through tanh(y) = 2 sigmoid(2y) - 1."""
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


@formula(flops=7)
def softcap(x: Any, cap: Any) -> Any:
    return (sigmoid(x / cap * 2) * 2 - 1) * cap


@kernel
def map_elements(work: Work, out: Pointer, *operands: Pointer | Value, rule: Formula, width: int) -> None:
    for token in work.my_tokens():
        for start, lanes in strides(width, target().lanes):
            values = [(o.row(token) + start).load(lanes) if isinstance(o, Pointer) else o for o in operands]
            (out.row(token) + start).store(rule.compute(*values))


def apply(
    tape: Tape,
    name: str,
    rule: Formula,
    x: Floats,
    *others: Floats | float,
    tensors: Sequence[Tensor] = (),
    in_place: bool = True,
    cost: Cost | None = None,
) -> Floats:
    """rule(x, *others), by default written over `x`. An array with one axis serves every token."""
    out = x[...] if in_place else tape.buffer(name, x.shape)
    operands = [x, *(o if isinstance(o, float) else np.broadcast_to(o, x.shape) for o in others)]

    def reference(_position: int, tokens: int) -> None:
        out[:tokens] = rule.compute(*(o if isinstance(o, float) else o[:tokens] for o in operands))

    job = tape.by_rows(map_elements(out, *operands, rule=rule, width=x.shape[1]), x)
    arrays = 2 + sum(np.ndim(other) == 2 for other in others)
    cost = cost or streaming(x.shape[1], arrays, rule.flops, sum(tensor.data.nbytes for tensor in tensors))
    tape.add(name, out, reference, [job], cost, tensors)
    return out


def add_bias(tape: Tape, name: str, x: Floats, bias: Floats, tensor: Tensor) -> Floats:
    """Part of a matmul's stage, whose cost stays that of its matrix."""
    return apply(tape, name, add, x, bias, tensors=[tensor], cost=Cost())


@kernel
def copy_last_row(work: Work, x: Pointer, out: Pointer, *, width: int) -> None:
    for start, lanes in strides(width, target().lanes):
        (out + start).store((x.row(work.tokens - 1) + start).load(lanes))


def last_row(tape: Tape, name: str, x: Floats) -> Floats:
    """The step's last token, which is the only one whose logits are sampled."""
    if len(x) == 1:
        return x
    out = tape.buffer("last row", (1, x.shape[1]))

    def reference(_position: int, tokens: int) -> None:
        out[0] = x[tokens - 1]

    tape.add(name, x, reference, [copy_last_row(x, out, width=x.shape[1])], streaming(0, 0, 0))
    return out
