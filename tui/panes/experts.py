"""Which experts each layer routes tokens to."""

import math

import numpy as np
from rich.text import Text

from llmtop.engine.records.steps import Step
from llmtop.tui.glyphs import LEVELS, buckets
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane

MAX_DRAWN = 4096  # a recording's header can claim any number
LABELS_WIDTH = 14  # the layer's number on the left, and the count of used experts on the right
WIDEST_COLUMN = 3


def use_counts(steps: list[Step], layer: int, experts: int) -> np.ndarray:
    """Count how often a layer has routed to each of its experts."""
    used = [expert for step in steps for expert in (step.experts or {}).get(layer, ()) if expert < experts]
    return np.bincount(np.array(used, int), minlength=experts)


def height_glyph(count: int, most: int) -> str:
    """Draw a count as a column. It is rounded up, so that a single use still shows."""
    if count == 0:
        return "·"
    return LEVELS[math.ceil((len(LEVELS) - 1) * count / most)]


class Experts(Pane):
    """Has a row for each layer, and a column for each expert or for a few neighbouring ones."""

    TITLE = "Experts"
    NEEDS = ("steps", "experts")
    TERMS = ("experts",)

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        steps = [step for step in moment.totals.steps if step.experts]
        palette = moment.palette
        if not steps:
            return self.say("No traced step has told its experts.")
        experts = min(moment.window.header.model.experts or 1, MAX_DRAWN)
        columns = buckets(experts, width - LABELS_WIDTH)
        column_width = min(WIDEST_COLUMN, (width - LABELS_WIDTH) // max(1, len(columns)))
        latest = steps[-1].experts or {}
        lines = []
        for layer, last_used in sorted(latest.items()):
            counts = use_counts(steps, layer, experts)
            sums = [int(counts[part].sum()) for part in columns]
            line = Text.assemble((f"{layer:>3} ", palette.dim))
            for part, total in zip(columns, sums, strict=True):
                is_hot = any(part.start <= expert < part.stop for expert in last_used)
                colour = palette.shade(palette.group("mlp"), 1 if is_hot else 0.45)
                line.append(height_glyph(total, max(sums)) * column_width, colour)
            lines.append(line + Text(f" {np.count_nonzero(counts):>3} used", palette.dim))
        self.footnote = f"{experts} a layer · height: how often · bright: last traced step"
        return lines
