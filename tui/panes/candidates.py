"""The likeliest tokens at the moment that is shown."""

import math

from rich.text import Text

from llmtop.engine.records.steps import Candidate, Step
from llmtop.tui.glyphs import bar, fit
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane, clamp
from llmtop.tui.text import number, percent, token_text

LEAST_NAME_WIDTH = 3
MOST_NAME_WIDTH = 18
LOGIT_WIDTH = 7
PROBABILITY_WIDTH = 5
FIXED_WIDTH = 1 + LOGIT_WIDTH + PROBABILITY_WIDTH + 1  # with the cursor's mark, and the space before the bar
LEAST_BAR_WIDTH = 2
LEAST_HEIGHT_FOR_A_HEADING = 4


def probability(step: Step, logit: float | None) -> float | None:
    """Give the softmax of one of a step's logits, if the step recorded their sum."""
    if logit is None or step.log_sum_exp is None:
        return None
    return math.exp(min(0.0, logit - step.log_sum_exp))


def with_the_sampled_token(step: Step, place: int) -> list[Candidate]:
    """Give the likeliest tokens. One that was sampled from outside them is put in at `place`, to be seen."""
    candidates = list(step.top)
    if step.token is not None and all(candidate.id != step.token for candidate in candidates):
        candidates.insert(place, Candidate(step.token, step.text, step.logit))
    return candidates


class Candidates(Pane):
    """Lists the tokens that could have come next, and marks the one that was sampled."""

    TITLE = "Next token"
    NEEDS = ("steps", "logits")
    TERMS = ("logit", "p", "entropy", "nats")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        step = moment.window.token
        palette = moment.palette
        self.footnote = f"entropy {number(step.entropy, 2, 'nats')}" if step else ""
        if step is None:
            return self.say("Reading the input…")
        name_width = clamp(width - FIXED_WIDTH - LEAST_BAR_WIDTH, LEAST_NAME_WIDTH, MOST_NAME_WIDTH)
        lines = []
        if height >= LEAST_HEIGHT_FOR_A_HEADING:
            heading = f" {'token':<{name_width}}{'logit':>{LOGIT_WIDTH}}{'p':>{PROBABILITY_WIDTH}}"
            lines.append(Text(heading, palette.dim))
        for candidate in with_the_sampled_token(step, place=max(1, height - 2)):
            chosen = candidate.id == step.token
            chance = probability(step, candidate.logit)
            lines.append(
                Text.assemble(
                    ("▸" if chosen else " ", palette.accent),
                    (fit(token_text(candidate.text), name_width), "bold" if chosen else ""),
                    f"{number(candidate.logit, 2):>{LOGIT_WIDTH}}{percent(chance):>{PROBABILITY_WIDTH}} ",
                    (bar(chance, width - name_width - FIXED_WIDTH), palette.accent if chosen else palette.dim),
                )
            )
        return lines
