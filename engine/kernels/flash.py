"""Tiled attention with an online softmax.

A piece of work is a few query rows that share one KV head, and one split of their keys. It leaves a partial result
(weighted values, the largest score, the sum of weights); `merge_splits` joins those. Splitting the keys is what lets
all threads work on a single token.
"""

from dataclasses import dataclass

from llmtop.engine.kernels.arrays import CACHE_LINE
from llmtop.engine.kernels.codegen.flow import Variable, loop, strides, when
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.maths import ceil_div, exp, fma, fold, maximum, minimum
from llmtop.engine.kernels.codegen.target import load_floats, target
from llmtop.engine.kernels.codegen.values import BITS, F32, I32, Pointer, Value, constant, where
from llmtop.engine.kernels.kv_cache import KEY_BLOCK

NO_SCORE = -1e30  # finite, so that subtracting it from itself gives no NaN
PARTIAL_EXTRA = 16  # floats after the values: the largest score, the sum, and padding to a cache line
MASKED = 2 * NO_SCORE  # so far below any largest score that its weight is exactly 0
MAX_VECTORS = 8


@dataclass(frozen=True)
class Shape:
    """The constants for which the attention kernel is specialized."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    rows: int  # query rows in a piece of work
    tile: int  # keys in a tile
    causal: bool
    prefetch: bool  # whether to ask for the next tile while working on this one

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def partial_size(self) -> int:
        return self.value_size + PARTIAL_EXTRA

    @property
    def largest_at(self) -> int:
        """The place in a partial result of the largest score so far."""
        return self.value_size

    @property
    def sum_at(self) -> int:
        """The place in a partial result of the sum of the weights so far."""
        return self.value_size + 1

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.rows * (self.tile + self.key_size + self.partial_size)

    def vectors(self) -> int:
        """Give the number of vectors of sums that each row may keep in registers."""
        for_sums = target().registers * 3 // 4  # The rest hold keys, values and queries.
        for_each_row = max(1, for_sums // self.rows)
        power_of_two = 1 << (for_each_row.bit_length() - 1)
        return min(MAX_VECTORS, power_of_two)


def score_tile(shape: Shape, queries: Pointer, keys: Pointer, scores: Pointer) -> None:
    """Multiply each query row by a tile of keys, and store the scores as [row][key]."""
    lanes = target().lanes
    step = min(shape.vectors() * lanes, shape.tile)
    key_bytes = BITS[keys.element] // 8
    for first in loop(0, shape.tile, step):
        sums = {(r, key): Variable(constant(0, F32, lanes)) for r in range(shape.rows) for key in range(0, step, lanes)}
        for element in loop(0, shape.key_size):
            columns = {}
            for key in range(0, step, lanes):
                number = first + key
                source = keys + (number // KEY_BLOCK * shape.key_size + element) * KEY_BLOCK + number % KEY_BLOCK
                columns[key] = load_floats(source, lanes)
                if shape.prefetch and key % KEY_BLOCK == 0:
                    source.prefetch(shape.tile * shape.key_size * key_bytes)
            for row in range(shape.rows):
                query = queries[element + row * shape.key_size]
                for key, column in columns.items():
                    sums[row, key].value = fma(column, query, sums[row, key].value)
        for (row, key), total in sums.items():
            (scores + first + row * shape.tile + key).store(total.value)


def online_softmax(shape: Shape, scores: Pointer, partial: Pointer, first: Value, end: Value) -> None:
    """Turn one row's scores into weights, for keys `first` to `end` of the tile, and rescale what it has so far."""
    lanes = target().lanes
    largest = Variable(constant(NO_SCORE, F32, lanes))
    for start in loop(0, shape.tile, lanes):
        keys = constant(list(range(lanes)), I32) + start.to(I32)
        masked = where((keys >= first.to(I32)) & (keys < end.to(I32)), (scores + start).load(lanes), MASKED)
        (scores + start).store(masked)
        largest.value = maximum(largest.value, masked)
    before = partial[shape.largest_at]
    now = maximum(fold(largest.value, maximum), before)
    total = Variable(constant(0, F32, lanes))
    with when(now > before):
        shrink = exp(before - now)
        partial[shape.largest_at] = now
        partial[shape.sum_at] *= shrink
        for start, count in strides(shape.value_size, lanes):
            (partial + start).store((partial + start).load(count) * shrink)
    for start in loop(0, shape.tile, lanes):
        weights = exp((scores + start).load(lanes) - now)
        (scores + start).store(weights)
        total.value += weights
    partial[shape.sum_at] += fold(total.value)


def weigh_values(shape: Shape, weights: Pointer, values: Pointer, partials: Pointer, first: Value, end: Value) -> None:
    """Add values `first` to `end` of a tile, each times its weight, to every row's partial result."""
    value_bytes = BITS[values.element] // 8
    for start, count in strides(shape.value_size, shape.vectors() * target().lanes):
        places = [partials + row * shape.partial_size + start for row in range(shape.rows)]
        sums = [Variable(place.load(count)) for place in places]
        for key in loop(first, end):
            source = values + key * shape.value_size + start
            if shape.prefetch:
                for line in range(0, count * value_bytes, CACHE_LINE):
                    source.prefetch(shape.tile * shape.value_size * value_bytes + line)
            value = load_floats(source, count)
            for row, total in enumerate(sums):
                total.value = fma(value, weights[key + row * shape.tile], total.value)
        for place, total in zip(places, sums, strict=True):
            place.store(total.value)


def clear_partial(shape: Shape, partials: Pointer, row: Value) -> None:
    for start, lanes in strides(shape.partial_size, target().lanes):
        (partials + row * shape.partial_size + start).store(constant(0, F32, lanes))
    partials[row * shape.partial_size + shape.largest_at] = NO_SCORE


@kernel
def attend_tiles(
    work: Work,
    q: Pointer,
    keys: Pointer,
    values: Pointer,
    out: Pointer,
    scale: Value,
    reach: Value,
    splits: Value,
    *,
    shape: Shape,
) -> None:
    """Write a partial result for each token, head and split.

    A query sees `reach` keys. If attention is causal they end with its own, and otherwise they are the first ones.
    """
    scores = work.scratch.view(F32)  # [row][key of the tile]
    queries = scores + shape.rows * shape.tile  # [row][element]
    partials = queries + shape.rows * shape.key_size  # [row][partial result]
    all_rows = work.tokens * shape.group  # of one KV head: token by token, the heads of its group
    bundles = ceil_div(all_rows, shape.rows)  # A bundle is the query rows of one piece.

    for piece in loop(work.chunk, bundles * splits * shape.kv_heads, work.chunks):
        split = piece % splits
        bundle = piece // splits % bundles
        kv_head = piece // splits // bundles

        def locate(row: Value | int) -> tuple[Value, Value]:
            """Give the token and head of a query row. The last bundle repeats its last row."""
            number = minimum(bundle * shape.rows + row, all_rows - 1)  # noqa: B023 (the loop is emitted once)
            return number // shape.group, kv_head * shape.group + number % shape.group  # noqa: B023

        def visible(row: Value | int) -> tuple[Value, Value]:
            """Give the first key that a query row sees, and the end of its keys."""
            end = work.position + locate(row)[0] + 1 if shape.causal else reach
            return maximum(end - reach, 0), end

        # Bring the scaled queries into scratch.
        for row in loop(0, shape.rows):
            token, head = locate(row)
            for start, lanes in strides(shape.key_size, target().lanes):
                query = (q.row(token) + head * shape.key_size + start).load(lanes)
                (queries + row * shape.key_size + start).store(query * scale)
            clear_partial(shape, partials, row)

        # Go through this split's share of the tiles that any of the rows sees.
        lowest, _ = visible(0)
        _, highest = visible(shape.rows - 1)
        first_tile = lowest // shape.tile
        tiles = ceil_div(highest, shape.tile) - first_tile
        for tile in loop(first_tile + tiles * split // splits, first_tile + tiles * (split + 1) // splits):
            base = tile * shape.tile
            score_tile(shape, queries, keys.row(kv_head) + base * shape.key_size, scores)
            for row in loop(0, shape.rows):
                first, end = visible(row)
                online_softmax(
                    shape, scores + row * shape.tile, partials + row * shape.partial_size, first - base, end - base
                )
            used = maximum(lowest - base, 0), minimum(highest - base, shape.tile)
            weigh_values(shape, scores, values.row(kv_head) + base * shape.value_size, partials, *used)

        # Hand the partial results to `merge_splits`.
        for row in loop(0, shape.rows):
            token, head = locate(row)
            destination = out.row(token) + (head * splits + split) * shape.partial_size
            for start, lanes in strides(shape.partial_size, target().lanes):
                (destination + start).store((partials + row * shape.partial_size + start).load(lanes))


@kernel
def merge_splits(
    work: Work, partials: Pointer, sinks: Pointer, out: Pointer, heads: Value, splits: Value, *, size: int
) -> None:
    """Join the partial results of each head. A head's sink is one more score, whose weight goes to no value."""
    stride = size + PARTIAL_EXTRA
    for token in work.my_tokens():
        for head in loop(0, heads):
            first = partials.row(token) + head * splits * stride
            end = splits * stride
            largest = Variable(sinks[head])
            for part in loop(0, end, stride):
                largest.value = maximum(largest.value, first[part + size])
            total = Variable(exp(sinks[head] - largest.value))
            # Each split's largest score is replaced by the factor that brings the split to the common scale.
            for part in loop(0, end, stride):
                first[part + size] = exp(first[part + size] - largest.value)
                total.value += first[part + size] * first[part + size + 1]
            for start, lanes in strides(size, 4 * target().lanes):
                merged = Variable(constant(0, F32, lanes))
                for part in loop(0, end, stride):
                    merged.value = fma((first + part + start).load(lanes), first[part + size], merged.value)
                (out.row(token) + head * size + start).store(merged.value * (1 / total.value))
