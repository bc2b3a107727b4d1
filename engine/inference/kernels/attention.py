"""Attention over a KV cache: the naive way in numpy, and the jobs of the tiled way."""

from collections.abc import Sequence

import numpy as np

from engine.inference.kernels.arrays import Floats
from engine.inference.kernels.codegen.kernel import Job
from engine.inference.kernels.flash import NO_SCORE, Shape, attend_tiles, merge_splits
from engine.inference.kernels.kv_cache import KVCache
from engine.inference.kernels.tape import CHUNKS_PER_THREAD, Tape
from engine.model.header import Tensor
from engine.records.stages import Amount, Cost

TILE = 64
MAX_ROWS = 6
UNLIMITED = 1 << 30


def naive_attention(
    q: Floats, keys: Floats, values: Floats, scale: float, hidden: np.ndarray | None, sinks: Floats | None
) -> Floats:
    """Builds all scores at once. `q` is [token][head × key size]; `hidden` is [token][key], true where masked."""
    tokens, (kv_heads, key_size, length) = len(q), keys.shape
    grouped = (q * scale).reshape(tokens, kv_heads, -1, key_size).transpose(1, 2, 0, 3)
    scores = (grouped.reshape(kv_heads, -1, key_size) @ keys).reshape(-1, tokens, length)  # [head][token][key]
    if hidden is not None:
        np.copyto(scores, -np.inf, where=hidden)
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
    heads = q.shape[1] // cache.key_size
    chunks = CHUNKS_PER_THREAD * tape.plan.threads
    group, decoding = heads // cache.heads, len(q) == 1
    bundles = -(-group // MAX_ROWS)
    rows = -(-group // bundles) if decoding else MAX_ROWS
    shape = Shape(heads, cache.heads, cache.key_size, cache.value_size, rows, tile, causal, prefetch=decoding)
    splits = 1
    if decoding:
        splits = -(-chunks // (cache.heads * bundles))
        splits += splits % 2 * (splits > 1)  # an even number of pieces keeps two threads level
    pieces = splits * cache.heads * bundles if decoding else 4 * chunks
    partials = tape.buffer("attention partials", (len(q), heads * splits * shape.partial_size))
    sinks = np.full(heads, 2 * NO_SCORE, np.float32) if sinks is None else sinks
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
    """Causal attention to the last `window` positions or to all; with `length`, unmasked attention to that many."""
    heads = q.shape[1] // cache.key_size
    out = tape.buffer(name, (len(q), heads * cache.value_size))
    reach = length or window or UNLIMITED

    def reference(position: int, tokens: int) -> None:
        start, stop = (0, length) if length else (max(0, position + 1 - reach), position + tokens)
        age = np.arange(position, position + tokens)[:, None] - np.arange(start, stop) if not length else None
        hidden = None if age is None or tokens == 1 else (age < 0) | (age >= reach)
        out[:tokens] = naive_attention(q[:tokens], *cache.read(start, stop), scale, hidden, sinks)

    flops = 2 * heads * (cache.key_size + cache.value_size)
    if length:
        cost = Cost(Amount(length * cache.bytes_per_position), Amount(per_token=length * flops))
    else:
        cost = Cost(Amount(per_position=cache.bytes_per_position), Amount(per_position=flops), window)
    jobs = tiled_jobs(tape, q, cache, out, scale, reach, not length, sinks, tile) if tape.plan.flash_attention else []
    tape.add(name, out, reference, jobs, cost, tensors)
    return out
