"""Mixtures of experts: choosing them, multiplying by the chosen ones alone, and adding up their results.

Between these, a token's row holds one stretch for each of its slots. A batch's tokens are grouped by expert, so that
each expert's weights are read once and go through the matrix kernel.
"""

import math
from collections.abc import Sequence

import numpy as np

from llmtop.engine.kernels import gemm
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.flow import Variable, loop, repeat, strides, when
from llmtop.engine.kernels.codegen.kernel import Job, Work, kernel, part_of
from llmtop.engine.kernels.codegen.maths import ceil_div, exp, fma, maximum
from llmtop.engine.kernels.codegen.target import target
from llmtop.engine.kernels.codegen.values import F32, Pointer, Value, constant
from llmtop.engine.kernels.formats import has_kernels
from llmtop.engine.kernels.matmul import MAX_CHUNKS, chunks_for, kernel_name, multiply
from llmtop.engine.kernels.matvec import multiply_rows
from llmtop.engine.kernels.packing import packed
from llmtop.engine.kernels.tape import Route, Tape, streaming
from llmtop.engine.model.header import Tensor
from llmtop.engine.records.stages import Amount, Cost

TOKENS_FOR_GEMM = 3  # With fewer, unpacking an expert's weights costs more than it saves.


@kernel
def choose_experts(work: Work, logits: Pointer, count: Value, chosen: Pointer, weights: Pointer, used: Value) -> None:
    """Find each token's `used` largest logits by insertion, and turn them into weights with a softmax."""
    for token in work.my_tokens():
        ids = chosen.row(token)
        best = weights.row(token)
        row = logits.row(token)
        for slot in loop(0, used):
            ids[slot] = slot
            best[slot] = -math.inf
        for expert in loop(0, count):
            with when(row[expert] > best[used - 1]):
                place = Variable(used - 1)
                with repeat(lambda: (place.value > 0) & (best[maximum(place.value - 1, 0)] < row[expert])):  # noqa: B023
                    ids[place.value] = ids[place.value - 1]
                    best[place.value] = best[place.value - 1]
                    place.value -= 1
                ids[place.value], best[place.value] = expert, row[expert]
        largest = best[0]
        total = Variable(constant(0, F32))
        for slot in loop(0, used):
            best[slot] = exp(best[slot] - largest)
            total.value += best[slot]
        for slot in loop(0, used):
            best[slot] /= total.value


@kernel
def sort_by_expert(work: Work, chosen: Pointer, used: Value, count: Value, pairs: Pointer, starts: Pointer) -> None:
    """Sort the batch's pairs by expert, with a counting sort. `Route` explains pairs."""
    total = work.tokens * used
    for expert in loop(0, count + 1):
        starts[expert] = 0
    for pair in loop(0, total):
        starts[chosen[pair]] += 1
    for expert in loop(0, count):
        starts[expert + 1] += starts[expert]
    # Each entry now ends its expert's range. Filling the range from its end moves the entry to its start.
    for done in loop(0, total):
        pair = total - done - 1
        starts[chosen[pair]] -= 1
        pairs[starts[chosen[pair]]] = pair


def route(tape: Tape, logits: Floats, used: int) -> Route:
    """Choose the `used` experts with the largest logits, and weight them by a softmax over those."""
    rows, count = logits.shape
    choice = Route(
        experts=tape.buffer(f"experts {tape.layer}", (rows, used), np.int64),
        weights=tape.buffer("expert weights", (rows, used)),
        pairs=tape.buffer("pairs by expert", (rows * used,), np.int64),
        starts=tape.buffer("starts of experts", (count + 1,), np.int64),
    )
    tape.routes[tape.layer or 0] = choice

    def reference(_position: int, tokens: int) -> None:
        choice.experts[:tokens] = np.argsort(-logits[:tokens], kind="stable")[:, :used]
        best = np.take_along_axis(logits[:tokens], choice.experts[:tokens], 1)
        odds = np.exp(best - best[:, :1])
        choice.weights[:tokens] = odds / odds.sum(1, keepdims=True)

    jobs = [tape.by_rows(choose_experts(logits, count, choice.experts, choice.weights, used), logits)]
    if rows > 1:
        jobs.append(sort_by_expert(choice.experts, used, count, choice.pairs, choice.starts))
    tape.add("ffn_route", choice.weights, reference, jobs, streaming(count, arrays=1, flops_each=1))
    return choice


@kernel
def routed_matvec(
    work: Work,
    weights: Pointer,
    rows: Value,
    inputs: Pointer,
    out: Pointer,
    pieces: Value,
    sharing: Value,
    chosen: Pointer,
    *,
    kind: str,
    width: int,
) -> None:
    """For one token, a chunk is one of the `pieces` of one slot's expert. `sharing` slots have the same input."""
    slot = work.chunk // pieces
    piece = work.chunk % pieces
    matrix = weights.row(chosen[slot] * rows)
    multiply_rows(kind, width, matrix, part_of(rows, piece, pieces), inputs.row(slot // sharing), out + slot * rows)


@kernel
def routed_gemm(
    work: Work,
    weights: Pointer,
    rows: Value,
    inputs: Pointer,
    out: Pointer,
    pieces: Value,
    sharing: Value,
    pairs: Pointer,
    starts: Pointer,
    *,
    kind: str,
    width: int,
) -> None:
    """For a batch, a chunk is one of the `pieces` of one expert, for all the tokens that chose it."""
    expert = work.chunk // pieces
    piece = work.chunk % pieces
    matrix = weights.row(expert * rows)
    tokens = starts[expert + 1] - starts[expert]

    def locate(number: Value) -> tuple[Pointer, Pointer]:
        pair = pairs[starts[expert] + number]
        return inputs.row(pair // sharing), out + pair * rows

    panel_rows = gemm.panel_rows(target())
    with when((tokens < TOKENS_FOR_GEMM) | (rows < panel_rows)):
        for number in loop(0, tokens):
            multiply_rows(kind, width, matrix, part_of(rows, piece, pieces), *locate(number))
    with when((tokens >= TOKENS_FOR_GEMM) & (rows >= panel_rows)):
        panels = part_of(ceil_div(rows, panel_rows), piece, pieces)
        gemm.multiply_panels(gemm.Panel(kind, width, work.scratch), matrix, rows, panels, tokens, locate)


def expert_jobs(tape: Tape, weight: Tensor, x: Floats, choice: Route, out: Floats) -> list[Job]:
    """Give the jobs that pack the input and multiply it by the chosen experts."""
    experts, rows, width = weight.shape
    used = choice.experts.shape[1]
    inputs_per_token = x.shape[1] // width
    inputs, jobs = packed(tape, x, weight.type, inputs_per_token)

    owners = used if len(x) == 1 else experts
    pieces = max(1, min(chunks_for(weight.data.nbytes // experts), MAX_CHUNKS // owners, rows))
    common = weight.data, rows, inputs, out, pieces, used // inputs_per_token
    if len(x) == 1:
        job = routed_matvec(*common, choice.experts, kind=weight.type, width=width)
        return [*jobs, job.split(owners * pieces)]
    job = routed_gemm(*common, choice.pairs, choice.starts, kind=weight.type, width=width)
    return [*jobs, job.split(owners * pieces, gemm.scratch_bytes(weight.type, width, tape.plan.target))]


def expert_matmul(
    tape: Tape, name: str, weight: Tensor, x: Floats, choice: Route, parts: tuple[str, ...] = ()
) -> Floats:
    """Multiply each token by its chosen experts.

    `weight` is [expert][row][column]. `x` holds one input for each token, or one for each slot.
    """
    experts, rows, width = weight.shape
    used = choice.experts.shape[1]
    out = tape.buffer(name, (len(x), used * rows))
    inputs_per_token = x.shape[1] // width
    expert_bytes = weight.data.nbytes // experts

    def reference(_position: int, tokens: int) -> None:
        for expert in np.unique(choice.experts[:tokens]).tolist():
            token, slot = np.nonzero(choice.experts[:tokens] == expert)
            result = np.empty((len(token), rows), np.float32)
            inputs = x[:tokens].reshape(tokens, inputs_per_token, width)[token, slot % inputs_per_token]
            multiply(inputs, weight, result, expert * rows)
            out.reshape(-1, used, rows)[token, slot] = result

    jobs = expert_jobs(tape, weight, x, choice, out) if has_kernels(weight.type) else []
    cost = Cost(Amount(used * expert_bytes), Amount(per_token=2 * used * rows * width))
    tape.add(name, out, reference, jobs, cost, [weight], matmul=True, parts=parts, kernel=kernel_name(tape, weight))
    choice.expert_bytes[tape.operations[-1].stage.identity] = expert_bytes
    return out


@kernel
def add_chosen_rows(work: Work, x: Pointer, table: Pointer, chosen: Pointer, used: Value, *, width: int) -> None:
    for token in work.my_tokens():
        for slot in loop(0, used):
            for start, lanes in strides(width, target().lanes):
                place = x.row(token) + slot * width + start
                place.store(place.load(lanes) + (table.row(chosen.row(token)[slot]) + start).load(lanes))


def add_expert_bias(tape: Tape, name: str, x: Floats, bias: Floats, choice: Route, tensor: Tensor) -> Floats:
    """Add its expert's bias to each slot, as part of the matmul's stage."""

    def reference(_position: int, tokens: int) -> None:
        x[:tokens] += bias[choice.experts[:tokens]].reshape(tokens, -1)

    job = add_chosen_rows(x, bias, choice.experts, choice.experts.shape[1], width=bias.shape[1])
    tape.add(name, x, reference, [tape.by_rows(job, x)], Cost(), [tensor])
    return x


@kernel
def weigh_slots(
    work: Work, x: Pointer, weights: Pointer, chosen: Pointer, scales: Pointer, out: Pointer, used: Value, *, width: int
) -> None:
    """Sum each token's stretches of `width` elements, each times its slot's weight and its expert's scale."""
    for token in work.my_tokens():
        for start, lanes in strides(width, 4 * target().lanes):
            total = Variable(constant(0, F32, lanes))
            for slot in loop(0, used):
                weight = weights.row(token)[slot] * scales[chosen.row(token)[slot]]
                total.value = fma((x.row(token) + slot * width + start).load(lanes), weight, total.value)
            (out.row(token) + start).store(total.value)


def combine(tape: Tape, x: Floats, choice: Route, scales: Floats, tensors: Sequence[Tensor] = ()) -> Floats:
    """Add up each token's slots, each times its weight and its expert's scale."""
    used = choice.experts.shape[1]
    out = tape.buffer("ffn_combine", (len(x), x.shape[1] // used))

    def reference(_position: int, tokens: int) -> None:
        weights = choice.weights[:tokens] * scales[choice.experts[:tokens]]
        out[:tokens] = np.einsum("ts,tsw->tw", weights, x[:tokens].reshape(tokens, used, -1))

    job = tape.by_rows(weigh_slots(x, choice.weights, choice.experts, scales, out, used, width=out.shape[1]), x)
    cost = streaming(out.shape[1], arrays=used + 1, flops_each=2 * used)
    tape.add("ffn_combine", out, reference, [job], cost, tensors)
    return out
