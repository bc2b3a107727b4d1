"""The selected token's stages against the median token's."""

from rich.text import Text

from engine.analysis.focus import in_focus
from engine.analysis.spikes import MedianToken
from engine.records.readings import Counters
from tui.glyphs import bar, fit, labelled, those_that_fit
from tui.moment import Moment
from tui.panes.base import Pane
from tui.text import figure, number, printable, token_text


class Spike(Pane):
    TITLE = "This token"
    NEEDS = ("steps", "stages")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        step = moment.window.token
        window = moment.window
        palette = moment.palette
        if step is None:
            return self.say("No token yet.")
        self.heading = f"Token {step.position:,} {fit(token_text(step.text), 14).rstrip()}"
        self.footnote = "against the median"
        counters = step.counters or Counters()
        figures = [
            Text(figure(step.wall_ns / 1e6, "ms"), "bold"),
            labelled("faults", f"{number(counters.minor_faults, 0)}/{number(counters.major_faults, 0)}", palette),
            labelled("switches", number(counters.involuntary_switches, 0), palette),
        ]
        lines = [those_that_fit(figures, width)]
        if step.stage_ns is None:
            return [*lines, Text("not traced", palette.dim)]
        groups = {stage.label: stage.group for stage in window.header.stages if in_focus(stage, moment.focus)}
        rows = MedianToken(window.header.stages, window.analysis.steps[step.phase]).growth(step)
        rows = [row for row in rows if row.name in groups or moment.focus == "all"]
        name_width, roomy = 13 if width < 50 else 20, width >= 40
        largest = max([0.1 * step.wall_ns / 1e6, *(row.extra_ms for row in rows)])
        lines.append(Text(f"{'stage':<{name_width}}{'ms':>6}{' median' if roomy else ''}{'extra':>7}", palette.dim))
        for row in rows:
            colour = palette.group(groups.get(row.name, "other"))
            figures_text = f"{figure(row.ms):>6}{figure(row.median_ms).rjust(7) * roomy}{row.extra_ms:>+z7.2f} "
            extra = bar(row.extra_ms / largest, width - name_width - 14 - 7 * roomy)
            lines.append(Text.assemble((fit(printable(row.name), name_width), colour), figures_text, (extra, colour)))
        return lines
