"""Mixtures of experts: choosing them, multiplying by the chosen ones alone, and adding up their results.

Between these, a token's row holds one stretch for each of its slots.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from engine.kernels.arrays import Floats
from engine.kernels.codegen.flow import Variable, loop, repeat, strides, when
from engine.kernels.codegen.kernel import Job, Work, kernel
from engine.kernels.codegen.maths import exp, fma, maximum
from engine.kernels.codegen.target import target
from engine.kernels.codegen.values import F32, Pointer, Value, constant, index
from engine.kernels.formats import has_kernels
from engine.kernels.matmul import MAX_CHUNKS, chunks_for, group_size, kernel_name, multiply
from engine.kernels.matvec import multiply_rows
from engine.kernels.packing import packed
from engine.kernels.tape import Route, Tape, streaming
from engine.model.header import Tensor
from engine.records.stages import Amount, Cost


@kernel
def choose_experts(work: Work, logits: Pointer, count: Value, chosen: Pointer, weights: Pointer, used: Value) -> None:
    for token in work.my_tokens():
        ids = chosen.row(token)
        best = weights.row(token)
        row = logits.row(token)
        for slot in loop(0, used):
            ids[slot], best[slot] = slot, -math.inf
        for expert in loop(0, count):
            with when(row[expert] > best[used - 1]):
                place = Variable(used - 1)
                with repeat(lambda: (place.value > 0) & (best[maximum(place.value - 1, 0)] < row[expert])):  # noqa: B023
                    ids[place.value] = ids[place.value - 1]
                    best[place.value] = best[place.value - 1]
                    place.value -= 1
                ids[place.value], best[place.value] = expert, row[expert]
        largest, total = best[0], Variable(constant(0, F32))
        for slot in loop(0, used):
            best[slot] = exp(best[slot] - largest)
            total.value += best[slot]
        for slot in loop(0, used):
            best[slot] /= total.value


def route(tape: Tape, logits: Floats, used: int) -> Route:
    """The `used` experts with the largest logits, weighted by a softmax over those."""
    shape = len(logits), used
    choice = Route(tape.buffer(f"experts {tape.layer}", shape, np.int64), tape.buffer("expert weights", shape))
    tape.routes[tape.layer or 0] = choice

    def reference(_position: int, tokens: int) -> None:
        choice.experts[:tokens] = np.argsort(-logits[:tokens], kind="stable")[:, :used]
        best = np.take_along_axis(logits[:tokens], choice.experts[:tokens], 1)
        choice.weights[:tokens] = np.exp(best - best[:, :1]) / np.exp(best - best[:, :1]).sum(1, keepdims=True)

    job = tape.by_rows(choose_experts(logits, logits.shape[1], choice.experts, choice.weights, used), logits)
    tape.add("ffn_route", choice.weights, reference, [job], streaming(logits.shape[1], 1, 1))
    return choice


@contextmanager
def pairs_of(work: Work, chosen: Pointer, owner: Value, batch: bool) -> Iterator[tuple[Value, Value]]:
    """Runs its body for an expert and each slot that chose it. For one token, `owner` is the slot itself."""
    if not batch:
        yield chosen[owner], owner
        return
    for pair in loop(0, work.tokens * (chosen.row(1).address - chosen.address >> 3)):
        with when(chosen[pair].equals(owner)):
            yield owner, pair


@kernel
def routed_matvec(
    work: Work, weights: Pointer, rows: Value, values: Pointer, scales: Pointer, sums: Pointer, chosen: Pointer,
    out: Pointer, pieces: Value, sharing: Value, *, kind: str, width: int, batch: bool,
) -> None:  # fmt: skip
    """A chunk is some of one expert's rows, which stay in cache for all its tokens. `sharing` slots have one input."""
    owner, piece = work.chunk // pieces, work.chunk % pieces
    with pairs_of(work, chosen, owner, batch) as (expert, pair):
        inputs = [array.row(pair // sharing) for array in (values, scales, sums)]
        ends = piece * rows // pieces, (piece + 1) * rows // pieces
        multiply_rows(kind, width, weights.row(expert * rows), ends, inputs, out + pair * rows)


def expert_matmul(
    tape: Tape, name: str, weight: Tensor, x: Floats, choice: Route, parts: tuple[str, ...] = ()
) -> Floats:
    """`weight` is [expert][row][column]. `x` holds one input for each token, or one for each slot."""
    experts, rows, width = weight.shape
    used = choice.experts.shape[1]
    out = tape.buffer(name, (len(x), used * rows))
    each = x.shape[1] // width
    size = weight.data.nbytes // experts

    def reference(_position: int, tokens: int) -> None:
        for expert in np.unique(choice.experts[:tokens]).tolist():
            token, slot = np.nonzero(choice.experts[:tokens] == expert)
            result = np.empty((len(token), rows), np.float32)
            multiply(x[:tokens].reshape(tokens, each, width)[token, slot % each], weight, result, expert * rows)
            out.reshape(-1, used, rows)[token, slot] = result

    jobs: list[Job] = []
    if has_kernels(weight.type):
        inputs, jobs = packed(tape, x, group_size(weight), 1, each)
        owners = experts if len(x) > 1 else used
        pieces = max(1, min(chunks_for(size), MAX_CHUNKS // owners, rows))
        constants = {"kind": weight.type, "width": width, "batch": len(x) > 1}
        job = routed_matvec(weight.data, rows, *inputs, choice.experts, out, pieces, used // each, **constants)
        jobs.append(job.split(owners * pieces))
    cost = Cost(Amount(used * size), Amount(per_token=2 * used * rows * width))
    tape.add(name, out, reference, jobs, cost, [weight], matmul=True, parts=parts, kernel=kernel_name(tape, weight))
    choice.expert_bytes[tape.operations[-1].stage.identity] = size
    return out


@kernel
def add_chosen_rows(work: Work, x: Pointer, table: Pointer, chosen: Pointer, used: Value, *, width: int) -> None:
    for token in work.my_tokens():
        for slot in loop(0, used):
            for start, lanes in strides(width, target().lanes):
                place = x.row(token) + slot * width + start
                place.store(place.load(lanes) + (table.row(chosen.row(token)[slot]) + start).load(lanes))


def add_expert_bias(tape: Tape, name: str, x: Floats, bias: Floats, choice: Route, tensor: Tensor) -> Floats:
    def reference(_position: int, tokens: int) -> None:
        x[:tokens] += bias[choice.experts[:tokens]].reshape(tokens, -1)

    job = add_chosen_rows(x, bias, choice.experts, choice.experts.shape[1], width=bias.shape[1])
    tape.add(name, x, reference, [tape.by_rows(job, x)], Cost(), [tensor])
    return x


@kernel
def weigh_slots(
    work: Work, x: Pointer, weights: Pointer, chosen: Pointer, scales: Pointer, out: Pointer, used: Value, *, width: int
) -> None:
    for token in work.my_tokens():
        for start, lanes in strides(width, 4 * target().lanes):
            total = Variable(constant(0, F32, lanes))
            for slot in loop(index(0), used):
                weight = weights.row(token)[slot] * scales[chosen.row(token)[slot]]
                total.value = fma((x.row(token) + slot * width + start).load(lanes), weight, total.value)
            (out.row(token) + start).store(total.value)


def combine(tape: Tape, x: Floats, choice: Route, scales: Floats, tensors: Sequence[Tensor] = ()) -> Floats:
    """The sum of the slots, each times its weight and its expert's scale."""
    used = choice.experts.shape[1]
    out = tape.buffer("ffn_combine", (len(x), x.shape[1] // used))

    def reference(_position: int, tokens: int) -> None:
        weights = choice.weights[:tokens] * scales[choice.experts[:tokens]]
        out[:tokens] = np.einsum("ts,tsw->tw", weights, x[:tokens].reshape(tokens, used, -1))

    job = tape.by_rows(weigh_slots(x, choice.weights, choice.experts, scales, out, used, width=out.shape[1]), x)
    tape.add("ffn_combine", out, reference, [job], streaming(out.shape[1], used + 1, 2 * used), tensors)
    return out
