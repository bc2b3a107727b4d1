"""The KV cache. Keys lie in blocks of 16 positions, transposed, so that one vector holds one element of many keys."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtop.engine.kernels.arrays import Floats, round_up
from llmtop.engine.kernels.codegen.flow import loop, strides
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.target import stored_as, target
from llmtop.engine.kernels.codegen.values import Pointer, Value
from llmtop.engine.kernels.tape import Tape
from llmtop.engine.records.stages import Amount, Cost

KEY_BLOCK = 16
MAX_TILE = 256  # attention reads whole tiles, so the cache is a multiple of this long


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, as float16 or float32."""

    keys: NDArray[Any]  # [head][position / 16][key size][position % 16]
    values: NDArray[Any]  # [head][position][value size]

    @property
    def heads(self) -> int:
        return len(self.keys)

    @property
    def key_size(self) -> int:
        return int(self.keys.shape[2])

    @property
    def value_size(self) -> int:
        return int(self.values.shape[2])

    @property
    def bytes_per_position(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.keys.itemsize

    def read(self, start: int, stop: int) -> tuple[Floats, Floats]:
        """Give keys as [head][key size][position] and values as [head][position][value size]."""
        blocks = self.keys[:, start // KEY_BLOCK : math.ceil(stop / KEY_BLOCK)].transpose(0, 2, 1, 3)
        keys = blocks.astype(np.float32, order="C").reshape(self.heads, self.key_size, -1)
        skipped = start % KEY_BLOCK
        values = self.values[:, start:stop].astype(np.float32, copy=False)
        return keys[..., skipped : skipped + stop - start], values


@kernel
def store_positions(
    work: Work, k: Pointer, v: Pointer, keys: Pointer, values: Pointer, heads: Value, *, key_size: int, value_size: int
) -> None:
    """Copy each token's keys into their column of a block, and its values into their row."""
    for token in work.my_tokens():
        position = work.position + token
        for head in loop(0, heads):
            column = keys.row(head) + position // KEY_BLOCK * (key_size * KEY_BLOCK) + position % KEY_BLOCK
            for start, lanes in strides(key_size, target().lanes):
                key = stored_as(keys, (k.row(token) + head * key_size + start).load(lanes))
                for lane in range(lanes):
                    column[(start + lane) * KEY_BLOCK] = key.lane(lane)
            for start, lanes in strides(value_size, target().lanes):
                value = stored_as(values, (v.row(token) + head * value_size + start).load(lanes))
                (values.row(head) + position * value_size + start).store(value)


def shapes(heads: int, key_size: int, value_size: int, positions: int) -> dict[str, tuple[int, ...]]:
    length = round_up(positions, MAX_TILE)
    return {"keys": (heads, length // KEY_BLOCK, key_size, KEY_BLOCK), "values": (heads, length, value_size)}


def fixed_cache(tape: Tape, heads: int, size: int, positions: int, *, kept: bool) -> KVCache:
    """Make a cache that a single step fills. Unless it is `kept` for later steps, every layer reuses it."""
    make = partial(tape.kept, tape.state.cross_caches) if kept else tape.buffer
    named = shapes(heads, size, size, positions)
    return KVCache(*(make(name, shape, tape.plan.cache_type) for name, shape in named.items()))


def store(tape: Tape, name: str, k: Floats, v: Floats, cache: KVCache) -> KVCache:
    """Write the step's keys and values into a cache, at the step's positions."""
    heads = cache.heads
    sizes = {"key_size": cache.key_size, "value_size": cache.value_size}

    def reference(position: int, tokens: int) -> None:
        blocks, columns = np.divmod(np.arange(position, position + tokens), KEY_BLOCK)
        cache.keys[:, blocks, :, columns] = k[:tokens].reshape(tokens, heads, -1)
        cache.values[:, position : position + tokens] = v[:tokens].reshape(tokens, heads, -1).swapaxes(0, 1)

    job = tape.by_rows(store_positions(k, v, cache.keys, cache.values, heads, **sizes), k)
    tape.add(name, k, reference, [job], Cost(Amount(per_token=cache.bytes_per_position)))
    return cache


def kv_store(tape: Tape, k: Floats, v: Floats, heads: int) -> KVCache:
    """Add the step's keys and values to this layer's cache."""
    named = shapes(heads, k.shape[1] // heads, v.shape[1] // heads, tape.plan.context)
    cache = KVCache(*(tape.kept(tape.state.caches, name, shape, tape.plan.cache_type) for name, shape in named.items()))
    tape.state.position_bytes[tape.stack, tape.layer] = cache.bytes_per_position
    return store(tape, "kv_store", k, v, cache)
