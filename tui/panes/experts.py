"""Which experts each layer routes tokens to."""

import numpy as np
from rich.text import Text

from tui.glyphs import LEVELS, buckets
from tui.moment import Moment
from tui.panes.base import Pane

MAX_DRAWN = 4096  # a recording's header can claim any number


class Experts(Pane):
    TITLE = "Experts"
    NEEDS = ("steps", "experts")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        steps = [step for step in moment.totals.steps if step.experts]
        palette = moment.palette
        if not steps:
            return self.say("No traced step has told its experts.")
        experts = min(moment.window.header.model.experts or 1, MAX_DRAWN)
        columns = buckets(experts, width - 14)
        latest = steps[-1].experts or {}
        lines = []
        for layer, last_used in sorted(latest.items()):
            used = [expert for step in steps for expert in (step.experts or {}).get(layer, ()) if expert < experts]
            counts = np.bincount(np.array(used, int), minlength=experts)
            sums = [int(counts[part].sum()) for part in columns]
            line = Text.assemble((f"{layer:>3} ", palette.dim))
            for part, total in zip(columns, sums, strict=True):
                is_hot = any(part.start <= expert < part.stop for expert in last_used)
                glyph = LEVELS[-(-8 * total // max(1, *sums))] if total else "·"
                line.append(
                    glyph * min(3, (width - 14) // len(columns)),
                    palette.shade(palette.group("mlp"), 1 if is_hot else 0.45),
                )
            lines.append(line + Text(f" {np.count_nonzero(counts):>3} used", palette.dim))
        self.footnote = f"{experts} a layer · height: how often · bright: last traced step"
        return lines
