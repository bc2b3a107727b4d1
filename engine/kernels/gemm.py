"""A matrix times many vectors: prefill's kernel. It is bound by arithmetic, so it keeps a tile of sums in registers.

A *panel* of weight rows is unpacked once into scratch, to bytes and float32 scales (or to float32), and transposed so
that a vector holds one lane for each row. From there on the code is the same for every format: four input bytes of one
token are broadcast, and multiply that vector. The tokens of a tile need not be neighbours, so an expert's tokens are
read where they lie.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from llmtop.engine.kernels.arrays import CACHE_LINE, round_up
from llmtop.engine.kernels.codegen.flow import Variable, loop
from llmtop.engine.kernels.codegen.kernel import Work, kernel
from llmtop.engine.kernels.codegen.maths import ceil_div, fma, minimum, transposed
from llmtop.engine.kernels.codegen.target import ByteDot, Target, target
from llmtop.engine.kernels.codegen.values import F32, I8, I32, Pointer, Value, constant
from llmtop.engine.kernels.formats import BLOCK_FORMATS, FLOAT_BYTES, dequantize_row
from llmtop.engine.kernels.matvec import prefetch
from llmtop.engine.kernels.packing import PackedRow

TILE_TOKENS = 4
TILE_VECTORS = 2  # of weight rows
WORD_BYTES = 4  # A word is one float, or the four quants that a dot product sums into one lane.

Sums = dict[tuple[int, int], Variable]  # by token of the tile and vector of rows
Locate = Callable[[Value], tuple[Pointer, Pointer]]  # from a token's number to its input and its output


def panel_rows(isa: Target) -> int:
    """Give the number of weight rows in a panel. The kernel needs a matrix with at least that many."""
    return TILE_VECTORS * isa.lanes


def row_words(kind: str, width: int) -> int:
    """Give the length of an unpacked row: its floats, or its quants and then its scales and its minimums."""
    words = width if kind in FLOAT_BYTES else width // WORD_BYTES + 2 * (width // BLOCK_FORMATS[kind].group)
    return round_up(words, CACHE_LINE // WORD_BYTES)


def scratch_bytes(kind: str, width: int, isa: Target) -> int:
    """Give the room for a panel, and for one vector's rows before they are transposed."""
    row_bytes = WORD_BYTES * row_words(kind, width)
    return panel_rows(isa) * row_bytes + isa.lanes * (row_bytes + CACHE_LINE)


@dataclass
class Panel:
    """Unpacked weights in a thread's scratch, laid out as [word of a row][row]."""

    kind: str
    width: int
    memory: Pointer
    has_minimums: bool = False

    def words(self, number: Value, vector: int) -> Pointer:
        """Point at one word of each row that this vector holds."""
        return self.memory.view(F32) + number * panel_rows(target()) + vector * target().lanes

    def staged_row(self, number: Value | int) -> Pointer:
        """Point at a row that waits to be transposed. A spare cache line keeps rows out of each other's cache sets."""
        row_bytes = WORD_BYTES * row_words(self.kind, self.width)
        return self.memory + panel_rows(target()) * row_bytes + number * (row_bytes + CACHE_LINE)

    def unpack(self, source: Pointer, destination: Pointer) -> None:
        """Unpack one row to floats, or to [quants][scales][minimums]."""
        if self.kind in FLOAT_BYTES:
            for start, weights in dequantize_row(self.kind, source, self.width):
                (destination.view(F32) + start).store(weights)
            return
        layout = BLOCK_FORMATS[self.kind]
        scales = (destination + self.width).view(F32)
        minimums = scales + self.width // layout.group
        for span in layout.spans(source, self.width):
            prefetch(span.source, span.size)
            for first, quants in span.runs:
                (destination + span.start + first).store(quants)
            (scales + span.start // layout.group).store(span.scales)
            if span.minimums is not None:
                self.has_minimums = True
                (minimums + span.start // layout.group).store(span.minimums)

    def fill(self, weights: Pointer) -> None:
        """Unpack the rows that begin at `weights`, and transpose them a square at a time."""
        lanes = target().lanes
        for vector in loop(0, TILE_VECTORS):
            for row in loop(0, lanes):
                self.unpack(weights.row(vector * lanes + row), self.staged_row(row))
            for word in loop(0, row_words(self.kind, self.width), lanes):
                square = [(self.staged_row(row).view(F32) + word).load(lanes) for row in range(lanes)]
                for offset, column in enumerate(transposed(square)):
                    (self.words(word + offset, 0) + vector * lanes).store(column)


def multiply_floats(totals: Sums, panel: Panel, inputs: list[Pointer]) -> None:
    """Add the products of a panel of floats and a tile's tokens to `totals`."""
    lanes = target().lanes
    for column in loop(0, panel.width):
        weights = [panel.words(column, vector).load(lanes) for vector in range(TILE_VECTORS)]
        for (token, vector), total in totals.items():
            total.value = fma(weights[vector], inputs[token][column], total.value)


def multiply_bytes(totals: Sums, panel: Panel, inputs: list[Pointer]) -> None:
    """Add the products of a panel of quants and a tile's tokens to `totals`.

    Each group is summed in integers, and then scaled once.
    """
    layout = BLOCK_FORMATS[panel.kind]
    lanes = target().lanes
    groups = panel.width // layout.group
    words_in_group = layout.group // WORD_BYTES
    rows = [PackedRow(values, panel.width, layout.group) for values in inputs]
    for group in loop(0, groups):
        dots = {cell: ByteDot(layout.max_quant, lanes) for cell in totals}
        for step in range(words_in_group):
            word = group * words_in_group + step
            weights = [panel.words(word, vector).load(lanes).view(I8) for vector in range(TILE_VECTORS)]
            for token, row in enumerate(rows):
                four_inputs = row.values.view(I32)[word].splat(lanes).view(I8)
                for vector in range(TILE_VECTORS):
                    dots[token, vector].add(weights[vector], four_inputs)
                    dots[token, vector].settle()

        scale_word = group + panel.width // WORD_BYTES
        for (token, vector), total in totals.items():
            scale = panel.words(scale_word, vector).load(lanes) * rows[token].scales[group]
            total.value = fma(dots[token, vector].total().to(F32), scale, total.value)
            if panel.has_minimums:
                minimums = panel.words(scale_word + groups, vector).load(lanes)
                total.value = fma(minimums, rows[token].sums[group], total.value)


def multiply_panels(
    panel: Panel, weights: Pointer, rows: Value, panels: tuple[Value, Value], tokens: Value, locate: Locate
) -> None:
    """Multiply a range of the matrix's panels by some tokens.

    The last panel moves up so that it is full, and the last tile repeats its last token. Both store some results twice.
    """
    lanes = target().lanes
    height = panel_rows(target())
    multiply = multiply_floats if panel.kind in FLOAT_BYTES else multiply_bytes
    for number in loop(*panels):
        first_row = minimum(number * height, rows - height)
        panel.fill(weights.row(first_row))
        for first in loop(0, tokens, TILE_TOKENS):
            places = [locate(minimum(first + token, tokens - 1)) for token in range(TILE_TOKENS)]
            cells = product(range(TILE_TOKENS), range(TILE_VECTORS))
            totals = {cell: Variable(constant(0, F32, lanes)) for cell in cells}
            multiply(totals, panel, [source for source, _ in places])
            for (token, vector), total in totals.items():
                _, destination = places[token]
                (destination + first_row + vector * lanes).store(total.value)


@kernel
def gemm(work: Work, weights: Pointer, rows: Value, inputs: Pointer, out: Pointer, *, kind: str, width: int) -> None:
    """A chunk is some panels, for all of the step's tokens."""

    def locate(token: Value) -> tuple[Pointer, Pointer]:
        return inputs.row(token), out.row(token)

    panels = work.share(ceil_div(rows, panel_rows(target())))
    multiply_panels(Panel(kind, width, work.scratch), weights, rows, panels, work.tokens, locate)
