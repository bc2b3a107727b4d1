"""Makes up the prompts of one user whose traffic has a recorded shape.

A prompt is an array with a cell for each recorded token, so a repeated stretch is a copied slice. A cell stands for a
word, for nothing, or for a token of an earlier answer. Answers go back as the server wrote them, as a client's would.
"""

from typing import Any, NamedTuple

import numpy as np

from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.shape import Shape, Turn

# Nearly every tokenizer has one token for each of these.
WORDS = np.array(
    """
    river stone bridge letter garden window market winter summer morning evening village island harbor mountain forest
    teacher doctor farmer captain neighbor library kitchen station church tower field road boat horse table paper music
    story question answer reason number picture weather light water bread apple flower friend family school house door
    and the with from before after under near old new small large quiet early green walked found opened wrote carried
    """.split()  # noqa: SIM905
)
SILENT = -1  # Its token is the chat template's, or a part of a word that has several.
SYSTEM_END = -2  # llama-server sets a checkpoint after it, to which a hybrid or windowed model can go back.
ANSWER_SHIFT = 32  # An answer's cell holds its turn's place plus one above this bit, and its position below.
POSITION_MASK = (1 << ANSWER_SHIFT) - 1
FILLER = "Go on."  # A template needs a user's message before and after each answer.
Message = dict[str, Any]


class Costs(NamedTuple):
    """The tokens that a server makes of a made-up prompt."""

    of_a_word: float = 1.0
    of_the_template: float = 0.0  # around a prompt without answers
    of_an_answer: float = 0.0  # that the template adds for each
    takes_a_system_message: bool = True


def as_messages(texts: list[str], *, with_system: bool, system_words: int = 1) -> list[Message]:
    """Give texts to the user and the assistant in turn. Even one word for the system keeps a default prompt out."""
    messages = [
        {"role": "assistant" if number % 2 else "user", "content": text or FILLER} for number, text in enumerate(texts)
    ]
    if not with_system:
        return messages
    words = messages[0]["content"].split(" ")
    system = " ".join(words[:system_words])
    rest = " ".join(words[system_words:])
    return [{"role": "system", "content": system}, {"role": "user", "content": rest or FILLER}, *messages[1:]]


def words_of_the_system(run: np.ndarray) -> int:
    """Count the words before the end of the system prompt, or give one if the run holds no such end."""
    ends = np.flatnonzero(run == SYSTEM_END)
    return max(1, int((run[: ends[0]] >= 0).sum())) if len(ends) else 1


def runs_of(cells: np.ndarray) -> list[np.ndarray]:
    """Cut a prompt into the user's texts and the answers between them. At each end is a text, even if empty."""
    turns = np.maximum(cells, 0) >> ANSWER_SHIFT
    runs: list[np.ndarray] = []
    for run in np.split(cells, np.flatnonzero(np.diff(turns)) + 1):
        if len(run) and run[0] > POSITION_MASK and len(runs) % 2 == 0:
            runs.append(cells[:0])
        runs.append(run)
    return runs if len(runs) % 2 else [*runs, cells[:0]]


class Author:
    """Writes the prompts of one user. Its words are drawn anew each time, so no earlier run is in a server's cache."""

    def __init__(self, shape: Shape, costs: Costs) -> None:
        self.turns = shape.turns
        self.costs = costs
        self.draws = np.random.default_rng()
        self.answers: dict[int, str] = {}  # by the place of their turn
        self.cells: dict[int, np.ndarray] = {}  # of the prompts and answers that a later turn still repeats
        self.last_use = {each.request: place for place, turn in enumerate(self.turns) for each in turn.repeats}
        self.written = 0  # turns whose cells have been made

    def new_words(self, tokens: int) -> np.ndarray:
        """Make so many cells, with as many words as it takes to make that many tokens. The last holds one."""
        words = self.draws.integers(len(WORDS), size=tokens)
        counts = np.arange(tokens + 1)[::-1] // self.costs.of_a_word
        has_a_word = counts[:-1] > counts[1:]
        has_a_word[-1:] = True
        return np.where(has_a_word, words, SILENT)

    def prompt_cells(self, place: int) -> np.ndarray:
        """Copy the repeated stretches over new words, and leave room for the tokens that the template adds."""
        turn = self.turns[place]
        cells = self.new_words(turn.prompt_tokens)
        is_new = np.ones(len(cells), bool)
        for each in reversed(turn.repeats):  # Stretches can overlap. The first is the prefix, which must stay whole.
            copied = self.cells[each.request][each.source : each.source + each.tokens][
                : max(0, len(cells) - each.start)
            ]
            cells[each.start : each.start + len(copied)] = copied
            is_new[each.start : each.start + len(copied)] = False
        ends_a_new_stretch = is_new & ~np.append(is_new[1:], False)
        cells[ends_a_new_stretch] = self.draws.integers(len(WORDS), size=ends_a_new_stretch.sum())
        self.mark_system_end(turn, cells, is_new)
        self.make_room_for_the_template(turn, cells, is_new, ends_a_new_stretch)
        return cells

    def make_room_for_the_template(
        self, turn: Turn, cells: np.ndarray, is_new: np.ndarray, ends_a_new_stretch: np.ndarray
    ) -> None:
        """Silence new words. If those are too few, the shortest repeats were the template's own pieces."""
        costs = self.costs
        is_word = (cells >= 0) & (cells <= POSITION_MASK)
        template = costs.of_the_template + costs.of_an_answer * (len(runs_of(cells)) // 2)
        excess = template + is_word.sum() * costs.of_a_word + (cells > POSITION_MASK).sum() - len(cells)
        spare = np.flatnonzero(is_new & is_word & ~ends_a_new_stretch)
        # A conversation's template is mostly at its start, and that of a further turn near its end.
        in_order = spare if is_new[:1].all() else spare[::-1]
        is_a_piece = np.zeros(len(cells), bool)
        for each in reversed(turn.repeats):
            is_a_piece[each.start : each.start + each.tokens] = each.start > 0 and each.tokens <= costs.of_an_answer
        in_pieces = np.flatnonzero(is_a_piece & is_word & ~is_new)[::-1]
        cells[np.concatenate([in_order, in_pieces])[: max(0, round(excess / costs.of_a_word))]] = SILENT

    def mark_system_end(self, turn: Turn, cells: np.ndarray, is_new: np.ndarray) -> None:
        """A repeated stretch brings its own mark. A prompt that begins like one without a mark must have none too."""
        begins_like = [self.cells[each.request] for each in turn.repeats if each.start == 0]
        if turn.system_tokens is None or not 0 < turn.system_tokens < len(cells):
            return
        end = turn.system_tokens - 1
        if is_new[end] and all(SYSTEM_END in earlier for earlier in begins_like):
            cells[end] = SYSTEM_END

    def write_up_to(self, place: int) -> None:
        """Make the cells of all turns up to one, and forget those that no later turn repeats."""
        while self.written <= place:
            current = self.written
            answer = (current + 1 << ANSWER_SHIFT) + np.arange(self.turns[current].answer_tokens)
            self.cells[current] = np.concatenate([self.prompt_cells(current), answer])
            self.written += 1

    def forget_after(self, place: int, unsent: set[int]) -> None:
        for known in [each for each in self.cells if self.last_use.get(each, 0) <= place and each not in unsent]:
            del self.cells[known]

    def answers_in(self, place: int) -> set[int]:
        """List the turns whose answers a prompt holds."""
        self.write_up_to(place)
        prompt = self.cells[place][: self.turns[place].prompt_tokens]
        return {int(run[0] >> ANSWER_SHIFT) - 1 for run in runs_of(prompt)[1::2]}

    def text_of(self, run: np.ndarray) -> str:
        """Give the words of a run, or the part of an answer that it stands for."""
        if not len(run) or run[0] <= POSITION_MASK:
            return " ".join(WORDS[run[run >= 0]].tolist())
        place = int(run[0] >> ANSWER_SHIFT) - 1
        tokens = self.turns[place].answer_tokens
        if not self.answers.get(place):  # It was not sent, or it failed.
            self.answers[place] = self.text_of(self.new_words(tokens))
        answer = self.answers[place]
        start, last = int(run[0] & POSITION_MASK), int(run[-1] & POSITION_MASK)
        # No pass computes an answer's last token, so a repeat of the whole answer ends just before it.
        end = tokens if last >= tokens - 2 else last + 1
        return answer[len(answer) * start // tokens : len(answer) * end // tokens]

    def job(self, place: int) -> Job:
        self.write_up_to(place)
        turn = self.turns[place]
        runs = runs_of(self.cells[place][: turn.prompt_tokens])
        texts = [self.text_of(run) for run in runs]
        with_system = self.costs.takes_a_system_message
        messages = as_messages(texts, with_system=with_system, system_words=words_of_the_system(runs[0]))
        return Job(messages, turn.answer_tokens)
