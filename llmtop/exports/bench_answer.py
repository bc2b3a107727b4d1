"""Puts the conclusions of a benchmark into words: who leads, how far the answers moved, and what to run next."""

from collections.abc import Sequence

from llmtop.engine.bench.axes import AXES, ENGINE
from llmtop.engine.bench.benchmark_format import Leader
from llmtop.engine.bench.cells import Cell
from llmtop.engine.bench.experiment import LEAST_GAIN
from llmtop.engine.bench.interval_text import interval_text
from llmtop.engine.bench.leaders import ROUND_COUNTS
from llmtop.engine.bench.recommendation import arguments, load_of
from llmtop.shell_words import as_argument

# The largest mean KL divergence, in nats, that each word stands for. These are the tolerances of `verify` for
# 16-bit floats, for 8 bits, for 5 or 6 bits, and for 4 bits.
KL_WORDS = {"negligible": 0.001, "slight": 0.03, "moderate": 0.15, "large": 0.5}
WORST_KL_WORD = "severe"
MOST_NAMED = 3  # of the cells that are level with a leader


def kl_in_words(kl: float | None) -> str:
    """Says how much a mean KL divergence changes a model's answers. None stands for logits that were not finite."""
    if kl is None:
        return "broken"
    return next((word for word, largest in KL_WORDS.items() if kl <= largest), WORST_KL_WORD)


def kl_scale() -> str:
    """Returns the scale behind `kl_in_words`."""
    steps = ", ".join(f"{word} up to {largest:g}" for word, largest in KL_WORDS.items())
    return f"As a rule of thumb, a mean KL is {steps}, and {WORST_KL_WORD} above that."


def some_of(places: Sequence[int], names: Sequence[str]) -> str:
    """Names the first few of some cells, and counts the rest."""
    named = ", ".join(names[place] for place in places[:MOST_NAMED])
    return f"{named} and {len(places) - MOST_NAMED} more" if len(places) > MOST_NAMED else named


def leader_line(leader: Leader, names: Sequence[str], speed: str) -> str:
    """Says who leads one phase, or why nobody does. `names` has one entry for each result."""
    fastest = f"{names[leader.fastest]} at {speed}"
    if leader.undecided:
        rivals = some_of(leader.undecided, names)
        if leader.lead_interval is None:
            return f"{fastest} was ahead, but one round cannot tell it from {rivals}. Give --runs 5."
        if leader.rounds_needed is None:
            remedy = f"Even {ROUND_COUNTS[-1]} rounds may not decide it."
        else:
            remedy = f"About {leader.rounds_needed} rounds should decide it: --runs {leader.rounds_needed}."
        return f"No clear leader. Noise hides whether {fastest} beats {rivals}. {remedy}"
    if leader.tied:
        return f"A tie. {fastest} is within {LEAST_GAIN:.0%} of {some_of(leader.tied, names)}."
    lead = f"{leader.lead:.2f}× ({interval_text(leader.lead_interval)})"
    return f"{fastest} is fastest, with {lead} the speed of {names[leader.runner_up]}."


def profile_arguments(cells: Sequence[Cell]) -> list[str]:
    """Returns the arguments that profile llmtop's fastest cell under the heaviest load, if any of its cells ran."""
    own = [cell for cell in cells if cell.speed and not cell.is_peer and not cell.error]
    if not own:
        return []
    best = max(own, key=lambda cell: (load_of(cell), cell.speed))
    axes = [axis for axis in AXES if axis.place == "settings" and best.was_given(axis)]
    if best.engine != "numpy" or any(cell.engine != "numpy" for cell in own):
        axes.insert(0, ENGINE)
    words = [as_argument(best.request.model), *arguments(best, axes)]
    load = best.request.load
    if load.depth:
        words += ["--depth", str(load.depth)]
    if load.audio:
        words += ["--audio", load.audio]
    return words
