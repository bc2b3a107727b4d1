"""The selected token's stages against the median token's."""

import statistics
from itertools import islice

from rich.text import Text

from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.spikes import MedianToken
from llmtop.engine.analysis.wording import counted
from llmtop.engine.records.readings import Counters
from llmtop.engine.records.steps import Step
from llmtop.tui.glyphs import bar, fit, labelled, those_that_fit
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane
from llmtop.tui.panes.passes import request_name, span_phase
from llmtop.tui.panes.stage_rows import colour_group
from llmtop.tui.text import figure, number, printable, token_text

MOST_SPANS = 6
LEAST_FOR_A_MEDIAN = 32
SLOW_TIMES_MEDIAN = 1.5
LEAST_FULL_BAR = 0.1  # of the step's time, so that noise does not fill the bars

TOKEN_TEXT_WIDTH = 14
WIDE_PANE = 50
NAME_WIDTH = 13
WIDE_NAME_WIDTH = 20
MS_WIDTH = 6
MEDIAN_WIDTH = 7
EXTRA_WIDTH = 7
LEAST_WIDTH_FOR_MEDIANS = 40


class Spike(Pane):
    """Explains one token, or one pass of a server, by the stages that took longer than usual."""

    TITLE = "This token"
    NEEDS = ("steps", "stages")
    TERMS = ("extra", "faults", "switches", "output", "unattributed", "pass")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        if window.is_served:
            step = window.now.step
            return self.describe_pass(moment, step, width) + self.growth_table(moment, step, width)
        if window.token is None:
            return self.say("No token yet.")
        return self.describe_token(moment, window.token, width) + self.growth_table(moment, window.token, width)

    def describe_pass(self, moment: Moment, step: Step, width: int) -> list[Text]:
        """Say how slow a server's pass was, and what it held."""
        palette = moment.palette
        usual = self.usual_steps(moment, step)
        self.heading = f"Pass at {step.start_ns / 1e9:,.2f} s"
        self.footnote = f"against median {usual[0].phase}"
        times_median = step.wall_ns / statistics.median(each.wall_ns for each in usual)
        figures = [
            Text(figure(step.wall_ns / 1e6, "ms"), "bold"),
            Text(printable(step.phase), palette.phase(step.phase)),
            Text(f"×{times_median:.1f}", palette.warm if times_median >= SLOW_TIMES_MEDIAN else palette.dim),
        ]
        lines = [those_that_fit(figures, width)]
        spans = sorted(step.all_spans, key=lambda span: -span.tokens)
        for span in spans[:MOST_SPANS]:
            parts = [
                Text(f"{request_name(span):<4} {span_phase(span):<7}", palette.phase(span_phase(span))),
                Text(counted(span.tokens, "token")),
                Text(f"at {span.position:,}", palette.dim),
            ]
            if span.rejected:
                parts.append(Text(f"{span.rejected:,} rejected", palette.warm))
            lines.append(those_that_fit(parts, width, " "))
        if len(spans) > MOST_SPANS:
            lines.append(Text(f"and {len(spans) - MOST_SPANS:,} more", palette.dim))
        return [*lines, Text()]

    def usual_steps(self, moment: Moment, step: Step) -> list[Step]:
        """A token that shared its pass with a prompt is held against the tokens that did not."""
        by_phase = moment.window.analysis.steps
        usual = by_phase["decode"] if step.generates and by_phase["decode"] else by_phase[step.phase]
        # An early token has too few before it to give a median, so later ones make up the number.
        settings = moment.window.header.settings
        later = (entry.step for entry in moment.ahead if entry.header.settings is settings)
        alike = (each for each in later if each.model == step.model and each.phase == usual[0].phase)
        return [*usual, *islice(alike, max(0, LEAST_FOR_A_MEDIAN - len(usual)))]

    def describe_token(self, moment: Moment, step: Step, width: int) -> list[Text]:
        """Give the time and the counters of a token of llmtop's own loop."""
        palette = moment.palette
        self.heading = f"Token {step.position:,} {fit(token_text(step.text), TOKEN_TEXT_WIDTH).rstrip()}"
        self.footnote = "against the median"
        counters = step.counters or Counters()
        figures = [
            Text(figure(step.wall_ns / 1e6, "ms"), "bold"),
            labelled("faults", f"{number(counters.minor_faults, 0)}/{number(counters.major_faults, 0)}", palette),
            labelled("switches", number(counters.involuntary_switches, 0), palette),
        ]
        return [those_that_fit(figures, width)]

    def growth_table(self, moment: Moment, step: Step, width: int) -> list[Text]:
        """List the stages by how much longer they took than they usually do."""
        window = moment.window
        palette = moment.palette
        if step.stage_ns is None:
            return [Text("not traced", palette.dim)]
        usual = [each for each in self.usual_steps(moment, step) if each.stage_ns is not None] or [step]
        groups = {stage.label: colour_group(stage) for stage in window.header.stages if in_focus(stage, moment.focus)}
        rows = MedianToken(window.header.stages, usual).growth(step)
        rows = [row for row in rows if row.name in groups or moment.focus == "all"]
        full_bar_ms = max([LEAST_FULL_BAR * step.wall_ns / 1e6, *(row.extra_ms for row in rows)])

        name_width = NAME_WIDTH if width < WIDE_PANE else WIDE_NAME_WIDTH
        has_medians = width >= LEAST_WIDTH_FOR_MEDIANS

        def columns(ms: str, median: str, extra: str) -> str:
            median = median.rjust(MEDIAN_WIDTH) if has_medians else ""
            return ms.rjust(MS_WIDTH) + median + extra.rjust(EXTRA_WIDTH)

        heading = "stage".ljust(name_width) + columns("ms", "median", "extra")
        bar_width = width - len(heading) - 1
        lines = [Text(heading, palette.dim)]
        for row in rows:
            colour = palette.group(groups.get(row.name, "other"))
            decimals = 2 if abs(row.extra_ms) < 99.99 else 0  # More digits would not fit the column.
            figures = columns(figure(row.ms), figure(row.median_ms), f"{row.extra_ms:+z.{decimals}f}")
            name = fit(printable(row.name), name_width)
            extra_bar = bar(row.extra_ms / full_bar_ms, bar_width)
            lines.append(Text.assemble((name, colour), figures, " ", (extra_bar, colour)))
        return lines
