"""Attention over a KV cache: the naive way in numpy, and the jobs of the tiled way."""

import math
from collections.abc import Sequence

import numpy as np

from llmtop.engine.kernels.arrays import Floats, round_up
from llmtop.engine.kernels.codegen.kernel import Job
from llmtop.engine.kernels.flash import MASKED, Shape, attend_tiles, merge_splits
from llmtop.engine.kernels.kv_cache import KVCache
from llmtop.engine.kernels.tape import CHUNKS_PER_THREAD, Tape
from llmtop.engine.model.header import Tensor
from llmtop.engine.records.stages import Amount, Cost

TILE = 64  # keys
MAX_ROWS = 6  # query rows whose sums stay in registers together
UNLIMITED = 1 << 30  # the reach of attention without a window


def naive_attention(
    q: Floats, keys: Floats, values: Floats, scale: float, masked: np.ndarray | None, sinks: Floats | None
) -> Floats:
    """Attend with all scores at once. `q` is [token][head × key size], and `masked` is [token][key]."""
    tokens = len(q)
    kv_heads, key_size, length = keys.shape
    grouped = (q * scale).reshape(tokens, kv_heads, -1, key_size).transpose(1, 2, 0, 3)
    scores = (grouped.reshape(kv_heads, -1, key_size) @ keys).reshape(-1, tokens, length)  # [head][token][key]
    if masked is not None:
        np.copyto(scores, -np.inf, where=masked)
    sink = np.float32(-np.inf) if sinks is None else sinks[:, None, None]
    largest = np.maximum(scores.max(-1, keepdims=True), sink)
    weights = np.exp(np.subtract(scores, largest, out=scores), out=scores)
    mixed = (weights.reshape(kv_heads, -1, length) @ values).reshape(len(scores), tokens, -1)
    mixed /= weights.sum(-1, keepdims=True) + np.exp(sink - largest)
    result: Floats = mixed.swapaxes(0, 1).reshape(tokens, -1)
    return result


def tiled_jobs(
    tape: Tape,
    q: Floats,
    cache: KVCache,
    out: Floats,
    scale: float,
    reach: int,
    causal: bool,
    sinks: Floats | None,
    tile: int,
) -> list[Job]:
    """Give the job that attends piece by piece, and the one that merges the pieces."""
    heads = q.shape[1] // cache.key_size
    chunks = CHUNKS_PER_THREAD * tape.plan.threads
    decoding = len(q) == 1
    if decoding:  # One token has too few query rows for all threads, so its keys are split too.
        group = heads // cache.heads
        bundles = math.ceil(group / MAX_ROWS)
        rows = math.ceil(group / bundles)
        splits = math.ceil(chunks / (cache.heads * bundles))
        if splits > 1:
            splits = round_up(splits, 2)  # An even number of pieces keeps two threads level.
        pieces = splits * cache.heads * bundles
    else:
        rows = MAX_ROWS
        splits = 1
        pieces = 4 * chunks
    shape = Shape(
        heads=heads,
        kv_heads=cache.heads,
        key_size=cache.key_size,
        value_size=cache.value_size,
        rows=rows,
        tile=tile,
        causal=causal,
        prefetch=decoding,
    )
    partials = tape.buffer("attention partials", (len(q), heads * splits * shape.partial_size))
    sinks = np.full(heads, MASKED, np.float32) if sinks is None else sinks
    attend = attend_tiles(q, cache.keys, cache.values, partials, scale, reach, splits, shape=shape)
    merge = merge_splits(partials, sinks, out, heads, splits, size=cache.value_size)
    return [attend.split(pieces, shape.scratch_bytes), tape.by_rows(merge, q)]


def attention(
    tape: Tape,
    q: Floats,
    cache: KVCache,
    scale: float,
    *,
    name: str = "attn_core",
    window: int | None = None,
    length: int | None = None,
    sinks: Floats | None = None,
    tensors: Sequence[Tensor] = (),
    tile: int = TILE,
) -> Floats:
    """Attend causally to the last `window` positions or to all. With `length`, attend to that many without a mask."""
    heads = q.shape[1] // cache.key_size
    out = tape.buffer(name, (len(q), heads * cache.value_size))
    reach = length or window or UNLIMITED

    def reference(position: int, tokens: int) -> None:
        start = 0 if length else max(0, position + 1 - reach)
        stop = length or position + tokens
        masked = None
        if not length and tokens > 1:
            age = np.arange(position, position + tokens)[:, None] - np.arange(start, stop)  # [token][key]
            masked = (age < 0) | (age >= reach)
        out[:tokens] = naive_attention(q[:tokens], *cache.read(start, stop), scale, masked, sinks)

    flops = 2 * heads * (cache.key_size + cache.value_size)
    if length:
        cost = Cost(Amount(length * cache.bytes_per_position), Amount(per_token=length * flops))
    else:
        cost = Cost(Amount(per_position=cache.bytes_per_position), Amount(per_position=flops), window)
    jobs = tiled_jobs(tape, q, cache, out, scale, reach, not length, sinks, tile) if tape.plan.flash_attention else []
    tape.add(name, out, reference, jobs, cost, tensors)
    return out
