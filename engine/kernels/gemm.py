"""A matrix times many vectors: prefill's kernel. It is bound by arithmetic, so it keeps a tile of sums in registers.

A panel of rows is unpacked once into scratch, to bytes and float32 scales (or to float32). From there on the code is
the same for every format: a few weights are broadcast and multiply a vector that holds one lane for each token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from engine.kernels.codegen.flow import Variable, loop, when
from engine.kernels.codegen.kernel import Work, kernel
from engine.kernels.codegen.maths import ceil_div, fma, minimum
from engine.kernels.codegen.target import ByteDot, Target, target
from engine.kernels.codegen.values import F32, I8, I32, Pointer, Value, constant
from engine.kernels.formats import BLOCK_FORMATS, FLOAT_BYTES, dequantize_row
from engine.kernels.matvec import prefetch

PANEL_ROWS = 16
TILE_ROWS = 4
TILE_VECTORS = 2
Sums = dict[tuple[int, int], Variable]  # by row of the tile and vector of tokens


def tile_tokens(isa: Target) -> int:
    return TILE_VECTORS * isa.lanes


def panel_row_bytes(kind: str, width: int) -> int:
    """Quants, scales and minimums, or floats. One more cache line keeps rows out of each other's cache sets."""
    return (4 * width if kind in FLOAT_BYTES else width + 8 * width // BLOCK_FORMATS[kind].group) + 64


@dataclass
class Panel:
    kind: str
    width: int
    memory: Pointer
    has_minimums: bool = False

    def row(self, number: Value) -> Pointer:
        return self.memory + number * panel_row_bytes(self.kind, self.width)

    def scales(self, number: Value) -> Pointer:
        return (self.row(number) + self.width).view(F32)

    def minimums(self, number: Value) -> Pointer:
        return self.scales(number) + self.width // BLOCK_FORMATS[self.kind].group

    def unpack(self, number: Value, source: Pointer) -> None:
        if self.kind in FLOAT_BYTES:
            for start, weights in dequantize_row(self.kind, source, self.width):
                (self.row(number).view(F32) + start).store(weights)
            return
        layout = BLOCK_FORMATS[self.kind]
        for span in layout.spans(source, self.width):
            prefetch(span.source, span.size)
            for first, quants in span.runs:
                (self.row(number) + span.start + first).store(quants)
            (self.scales(number) + span.start // layout.group).store(span.scales)
            if span.minimums is not None:
                self.has_minimums = True
                (self.minimums(number) + span.start // layout.group).store(span.minimums)


def cells() -> Iterator[tuple[int, int]]:
    return product(range(TILE_ROWS), range(TILE_VECTORS))


def multiply_floats(totals: Sums, panel: Panel, first: Value, values: Pointer) -> None:
    lanes = target().lanes
    for column in loop(0, panel.width):
        inputs = [(values + (column * TILE_VECTORS + part) * lanes).load(lanes) for part in range(TILE_VECTORS)]
        weights = [panel.row(first + row).view(F32)[column] for row in range(TILE_ROWS)]
        for (row, part), total in totals.items():
            total.value = fma(inputs[part], weights[row], total.value)


def multiply_bytes(totals: Sums, panel: Panel, first: Value, values: Pointer, scales: Pointer, sums: Pointer) -> None:
    layout = BLOCK_FORMATS[panel.kind]
    lanes = target().lanes
    tile = tile_tokens(target())
    for group in loop(0, panel.width // layout.group):
        dots = {cell: ByteDot(layout.top, lanes) for cell in totals}
        for four in range(0, layout.group, 4):
            column = group * layout.group + four
            inputs = [(values + column * tile + 4 * lanes * part).load(4 * lanes) for part in range(TILE_VECTORS)]
            for row in range(TILE_ROWS):
                weights = (panel.row(first + row) + column).view(I32).load().splat(lanes).view(I8)
                for part in range(TILE_VECTORS):
                    dots[row, part].add(weights, inputs[part])
        for (row, part), total in totals.items():
            tokens = group * tile + part * lanes
            scale = (scales + tokens).load(lanes) * panel.scales(first + row)[group]
            total.value = fma(dots[row, part].total().to(F32), scale, total.value)
            if panel.has_minimums:
                total.value = fma((sums + tokens).load(lanes), panel.minimums(first + row)[group], total.value)


@kernel
def gemm(
    work: Work,
    weights: Pointer,
    rows: Value,
    values: Pointer,
    scales: Pointer,
    sums: Pointer,
    out: Pointer,
    *,
    kind: str,
    width: int,
) -> None:
    lanes, tile = target().lanes, tile_tokens(target())
    results = work.scratch.view(F32)  # [row of the panel][token of the tile]
    panel = Panel(kind, width, (results + PANEL_ROWS * tile).view(I8))
    for number in loop(*work.share(ceil_div(rows, PANEL_ROWS))):
        top = number * PANEL_ROWS
        for row in loop(0, PANEL_ROWS):
            panel.unpack(row, weights.row(minimum(top + row, rows - 1)))
        for tile_number in loop(0, ceil_div(work.tokens, tile)):
            for first in loop(0, PANEL_ROWS, TILE_ROWS):
                totals = {cell: Variable(constant(0, F32, lanes)) for cell in cells()}
                if kind in FLOAT_BYTES:
                    multiply_floats(totals, panel, first, values.row(tile_number))
                else:
                    multiply_bytes(totals, panel, first, *(array.row(tile_number) for array in (values, scales, sums)))
                for (row_in_tile, part), total in totals.items():
                    (results + (first + row_in_tile) * tile + part * lanes).store(total.value)
            for token in loop(0, minimum(work.tokens - tile_number * tile, tile)):
                destination = out.row(tile_number * tile + token) + top
                for row_in_panel in range(PANEL_ROWS):
                    with when(top + row_in_panel < rows):
                        destination[row_in_panel] = results[token + row_in_panel * tile]


def scratch_bytes(kind: str, width: int, isa: Target) -> int:
    return PANEL_ROWS * (4 * tile_tokens(isa) + panel_row_bytes(kind, width))
