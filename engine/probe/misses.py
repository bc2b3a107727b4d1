"""Says why a prompt missed the cache, from how it differs from an earlier conversation."""

from typing import NamedTuple

import numpy as np

from llmtop.engine.probe.repeats import WINDOW, Conversation, Conversations, common_length, repeats_after
from llmtop.engine.records.waits import Cause, Repeat

LEAST_REREAD_TOKENS = 32
RIVALS = 2  # conversations that are compared in full, besides that with the longest prefix
SMALL_CHANGE = 16  # tokens
SHARED_START = 32  # tokens; a shorter one may be the chat template's alone
ANSWER_OPENING = 8  # tokens at a prompt's end, which some templates spell differently once the answer is history
LONGEST_ENDING_SHARE = 0.1  # of the tokens before a question, for what follows each question alike
LEAST_MOVED_SHARE = 0.05  # of the repeated tokens, for a prompt to count as reordered
LEAST_RETURNED_SHARE = 0.4  # of the earlier prompt's rest, likewise. Any two texts have some phrases in common.


class Likeness(NamedTuple):
    """How a prompt follows one earlier conversation."""

    earlier: Conversation
    prefix: int  # tokens that are the same from the start
    later: list[Repeat]

    def tokens_after(self, position: int) -> int:
        """Count the tokens of the later stretches from a position on."""
        return sum(max(0, each.start + each.tokens - max(each.start, position)) for each in self.later)

    @property
    def moved_tokens(self) -> int:
        """The tokens that now come after others which they used to precede. A second copy has not moved."""
        moved = 0
        taken = [(0, self.prefix)]
        for each in self.later:
            middle = each.source + each.tokens // 2
            is_a_copy = any(start <= middle < end for start, end in taken)
            if not is_a_copy and middle < taken[-1][0]:
                moved += min(each.tokens, taken[-1][1] - taken[-1][0])
            taken.append((each.source, each.source + each.tokens))
        return moved

    def change(self) -> Cause | None:
        """Name what the client changed. Another conversation that only quotes this one has changed nothing."""
        repeated = self.tokens_after(0)
        if not repeated:
            return None
        if self.prefix >= self.earlier.prompt_tokens - ANSWER_OPENING:
            is_from_the_answer = self.later[0].source >= self.prefix
            return "rewritten" if is_from_the_answer else None
        if self.moved_tokens >= max(SMALL_CHANGE, LEAST_MOVED_SHARE * repeated):
            is_mostly_back = repeated >= LEAST_RETURNED_SHARE * (self.earlier.prompt_tokens - self.prefix)
            return "reordered" if is_mostly_back else None
        resumed = next((each for each in self.later if each.source >= self.prefix), None)
        if resumed is None:
            return None
        inserted = resumed.start - self.prefix
        removed = resumed.source - self.prefix
        is_replaced = abs(inserted - removed) <= max(SMALL_CHANGE, min(inserted, removed))
        if is_replaced:
            return "volatile" if repeated >= 2 * inserted else None
        has_same_start = self.prefix >= SHARED_START or inserted <= WINDOW
        return "edited" if has_same_start and repeated >= min(inserted, removed) else None

    def forced_a_rollback(self, moved: int, lost: int) -> bool:
        """Tell whether the change is to blame if a model could not go back to the `lost` tokens before it.

        It is if the conversation goes on, or if much comes back after it. A new question before a short, fixed ending
        needs a rollback wherever it stands.
        """
        if moved < LEAST_REREAD_TOKENS or self.change() == "rewritten":
            return False
        holds_the_answer = any(each.source + each.tokens > self.earlier.prompt_tokens for each in self.later)
        return holds_the_answer or moved >= LONGEST_ENDING_SHARE * lost


class Comparison(NamedTuple):
    """What a prompt has in common with all earlier conversations."""

    longest: Likeness | None  # that has the longest prefix
    changed: Likeness | None  # of which the most tokens come back after a change


def compare(prompt: np.ndarray, cached: int, conversations: Conversations) -> Comparison:
    """Compare a prompt with the earlier ones. Nothing needs to be found in what the cache held."""
    holder = conversations.with_longest_prefix(prompt)
    longest = Likeness(holder, common_length(prompt, holder.hashes), []) if holder else None
    known = max(cached, longest.prefix if longest else 0)
    if len(prompt) - known < LEAST_REREAD_TOKENS:
        return Comparison(longest, None)
    changed = []
    for rival in dict.fromkeys([*conversations.with_most_of(prompt[known:], RIVALS), *([holder] if holder else [])]):
        prefix = common_length(prompt, rival.hashes)
        likeness = Likeness(rival, prefix, repeats_after(prefix, prompt, rival))
        if likeness.change():
            changed.append(likeness)
    return Comparison(longest, max(changed, key=lambda each: (each.tokens_after(known), each.prefix), default=None))
