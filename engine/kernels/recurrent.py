"""Mixers that keep a state of fixed size in place of a KV cache: the short convolution and the gated delta rule."""

import math
from collections.abc import Sequence

import numpy as np

from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.codegen.flow import Variable, loop, strides, when
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.maths import exp, fma, softplus, sqrt
from llmtop.engine.kernels.codegen.target import target
from llmtop.engine.kernels.codegen.values import F32, Pointer, Value, constant, index
from llmtop.engine.kernels.elementwise import sigmoid
from llmtop.engine.kernels.norm import sum_of_squares
from llmtop.engine.kernels.tape import Tape
from llmtop.engine.model.header import Tensor
from llmtop.engine.records.stages import Amount, Cost

CHANNELS_IN_CHUNK = 256  # of the convolution: a kilobyte of each token's row


@kernel
def convolve(work: Work, x: Pointer, taps: Pointer, past: Pointer, *, width: int, length: int, silu: bool) -> None:
    """A chunk is some channels. It goes through them a token at a time, and so reads memory in order."""
    lanes = target().lanes

    def advance(token: Value, start: Value, count: int) -> None:
        inputs = [(past.row(tap) + start).load(count) for tap in range(length - 1)]
        inputs.append((x.row(token) + start).load(count))
        total = constant(0, F32, count)
        for tap, value in enumerate(inputs):
            total = fma(value, (taps.row(tap) + start).load(count), total)
        (x.row(token) + start).store(total * sigmoid(total) if silu else total)
        for tap, value in enumerate(inputs[1:]):
            (past.row(tap) + start).store(value)

    whole_vectors, left_over = divmod(width, lanes)
    for token in loop(0, work.tokens):
        for vector in loop(*work.share(whole_vectors)):
            advance(token, vector * lanes, lanes)
        if left_over:
            with when(work.chunk.equals(0)):
                advance(token, index(whole_vectors * lanes), left_over)


def short_convolution(tape: Tape, name: str, x: Floats, taps: Floats, tensor: Tensor, *, silu: bool) -> Floats:
    """Convolve each channel with its own last few values, in place. `taps` is [channel][oldest to newest]."""
    width, length = taps.shape
    by_tap = np.ascontiguousarray(taps.T)
    past = tape.kept(tape.state.recurrent, name, (length - 1, width), np.float32)

    def reference(_position: int, tokens: int) -> None:
        inputs = np.concatenate([past, x[:tokens]])
        total = sum(inputs[tap : tap + tokens] * by_tap[tap] for tap in range(length))
        past[:] = inputs[tokens:]
        x[:tokens] = total * sigmoid(total) if silu else total

    cost = Cost(Amount(taps.nbytes + 2 * past.nbytes, 8 * width), Amount(per_token=2 * taps.size))
    chunks = 1 if len(x) == 1 else math.ceil(width / CHANNELS_IN_CHUNK)
    job = convolve(x, by_tap, past, width=width, length=length, silu=silu).split(chunks)
    tape.add(name, x, reference, [job], cost, [tensor])
    return x[...]


@kernel
def update_memories(
    work: Work,
    qkv: Pointer,
    alpha: Pointer,
    beta: Pointer,
    rates: Pointer,
    biases: Pointer,
    memories: Pointer,
    out: Pointer,
    key_heads: Value,
    epsilon: Value,
    *,
    size: int,
) -> None:
    """A chunk is one value head, whose memory is [key element][value element]."""
    head = work.chunk
    for token in loop(0, work.tokens):
        q = qkv.row(token) + head % key_heads * size
        k = q + key_heads * size
        v = qkv.row(token) + (key_heads * 2 + head) * size
        q_scale, k_scale = (1 / sqrt(sum_of_squares(vector, size) + epsilon) for vector in (q, k))
        decay = exp(rates[head] * softplus(alpha.row(token)[head] + biases[head]))
        strength = sigmoid(beta.row(token)[head]) * k_scale
        for start, lanes in strides(size, target().registers // 4 * target().lanes):
            recalled = Variable(constant(0, F32, lanes))
            read = Variable(constant(0, F32, lanes))
            for element in loop(0, size):
                memory = (memories.row(head) + element * size + start).load(lanes)
                recalled.value = fma(memory, k[element], recalled.value)
            change = ((v + start).load(lanes) - recalled.value * (decay * k_scale)) * strength
            for element in loop(0, size):
                place = memories.row(head) + element * size + start
                updated = fma(change, k[element], place.load(lanes) * decay)
                place.store(updated)
                read.value = fma(updated, q[element], read.value)
            (out.row(token) + head * size + start).store(read.value * (q_scale * size**-0.5))


def delta_rule(
    tape: Tape,
    qkv: Floats,
    alpha: Floats,
    beta: Floats,
    rates: Floats,
    biases: Floats,
    size: int,
    epsilon: float,
    tensors: Sequence[Tensor],
) -> Floats:
    """Run Gated DeltaNet. A row of `qkv` holds query heads, as many key heads, and value heads that take them in turn.

    Each value head has a memory, which is a matrix. For each token the memory decays, and what it recalls for the key
    is moved towards the value. The output is what it then recalls for the query.
    """
    heads = len(rates)
    key_heads = (qkv.shape[1] // size - heads) // 2
    memories = tape.kept(tape.state.recurrent, "memories", (heads, size, size), np.float32)
    out = tape.buffer("ssm_delta", (len(qkv), heads * size))

    def unit_heads(x: Floats) -> Floats:
        """Scale each head to length 1, and repeat the heads until each value head has one."""
        return np.tile(x / np.sqrt((x * x).sum(1, keepdims=True) + epsilon), (heads // key_heads, 1))

    def reference(_position: int, tokens: int) -> None:
        for token in range(tokens):
            q, k, v = np.split(qkv[token].reshape(-1, size), [key_heads, 2 * key_heads])
            q = unit_heads(q)
            k = unit_heads(k)
            memories[...] *= np.exp(rates * np.logaddexp(0, alpha[token] + biases))[:, None, None]
            change = (v - np.einsum("hk,hkv->hv", k, memories)) * sigmoid(beta[token])[:, None]
            memories[...] += k[:, :, None] * change[:, None, :]
            out[token] = np.einsum("hk,hkv->hv", q, memories).ravel() * size**-0.5

    job = update_memories(qkv, alpha, beta, rates, biases, memories, out, key_heads, epsilon, size=size).split(heads)
    cost = Cost(Amount(2 * memories.nbytes, 4 * (qkv.shape[1] + out.shape[1])), Amount(per_token=7 * memories.size))
    tape.add("ssm_delta", out, reference, [job], cost, tensors)
    return out
