"""The likeliest tokens at the moment that is shown."""

import math

from rich.text import Text

from engine.records.steps import Candidate, Step
from tui.glyphs import bar, fit
from tui.moment import Moment
from tui.panes.base import Pane
from tui.text import number, percent, token_text


def probability(step: Step, logit: float | None) -> float | None:
    return None if logit is None or step.log_sum_exp is None else math.exp(min(0.0, logit - step.log_sum_exp))


class Candidates(Pane):
    TITLE = "Next token"
    NEEDS = ("steps", "logits")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        step, palette = moment.window.token, moment.palette
        self.footnote = f"entropy {number(step.entropy, 2, 'nats')}" if step else ""
        if step is None:
            return self.say("Reading the input…")
        top = step.top
        if step.token is not None and all(candidate.id != step.token for candidate in top):  # sampled from the tail
            top = [*top[: max(1, height - 2)], Candidate(step.token, step.text, step.logit), *top[max(1, height - 2) :]]
        name_width = max(3, min(18, width - 16))
        lines = [Text(f"{' token':<{name_width + 1}}{'logit':>7}{'p':>5}", palette.dim)] if height > 3 else []
        for candidate in top:
            chosen = candidate.id == step.token
            chance = probability(step, candidate.logit)
            lines.append(
                Text.assemble(
                    ("▸" if chosen else " ", palette.accent),
                    (fit(token_text(candidate.text), name_width), "bold" if chosen else ""),
                    f"{number(candidate.logit, 2):>7}{percent(chance):>5} ",
                    (bar(chance, width - name_width - 14), palette.accent if chosen else palette.dim),
                )
            )
        return lines
