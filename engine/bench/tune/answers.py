"""Checks that two commands give the same answers, within rounding."""

import time

import msgspec
from msgspec import Struct

from llmtop.engine.bench.text import SAMPLE_TEXT
from llmtop.engine.bench.tune.server import Started, TrialFailed
from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.http import Client

PREFIX_LENGTHS = (60, 140, 220, 300, 380)  # in characters; each continues the one before in the cache
CANDIDATES = 10
# Another batch size or kind of attention rounds otherwise. With quantized weights that moves a likely token's
# log-probability by a few tenths of a nat.
LARGEST_SHIFT = 1.0

Answers = list[dict[int, float]]  # for each prefix, the log-probabilities of the likeliest next tokens


class Candidate(Struct):
    """One of the likeliest next tokens."""

    id: int
    logprob: float | None = None


class Position(Struct):
    """One generated token's place, with its candidates."""

    top_logprobs: list[Candidate] = []


class Completion(Struct):
    """The answer of /completion."""

    completion_probabilities: list[Position] = []


def ask_for_answers(server: Started, deadline: float) -> Answers:
    """Ask for the next token after each of some texts. Greedy text would diverge at the first near tie."""
    answers = []
    for length in PREFIX_LENGTHS:
        body = {"prompt": SAMPLE_TEXT[:length], "n_predict": 1, "temperature": 0, "n_probs": CANDIDATES}
        try:
            seconds = max(0.1, deadline - time.monotonic())
            response = Client(server.url).post("/completion", body, seconds)
            positions = msgspec.json.decode(response.body, type=Completion).completion_probabilities
        except (InputError, ValueError):
            raise TrialFailed("it gave no answer to compare") from None
        candidates = positions[0].top_logprobs if positions else []
        answers.append({each.id: each.logprob for each in candidates if each.logprob is not None})
    return answers


def agrees(first: dict[int, float], second: dict[int, float]) -> bool:
    """Tell whether each side's likeliest token is about as likely on the other side."""
    for one, other in ((first, second), (second, first)):
        likeliest = max(one, key=lambda token: one[token])
        if likeliest not in other or abs(one[likeliest] - other[likeliest]) > LARGEST_SHIFT:
            return False
    return True


def are_the_same(original: Answers, winner: Answers) -> bool:
    """Tell whether two commands agree after every prefix for which both gave probabilities.

    A token that is no whole character gives no probabilities. At least one prefix must have them on both sides.
    """
    pairs = [(first, second) for first, second in zip(original, winner, strict=True) if first and second]
    return bool(pairs) and all(agrees(first, second) for first, second in pairs)
