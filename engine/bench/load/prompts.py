"""Makes prompts of natural text, of any length, that miss a server's cache unless they are meant to hit it.

Random tokens would defeat a draft model, and route a model's experts as no real text does.
"""

import random
from dataclasses import dataclass, field

from llmtop.engine.bench.load.jobs import Job

PEOPLE = (
    "the ferry's captain", "a retired teacher", "the baker on the hill", "two visiting engineers", "the harbour master",
    "a young doctor", "the keeper of the light", "our nearest neighbour", "the school's oldest pupil", "a boat builder",
    "the woman who runs the shop", "a fisherman from the north shore",
)  # fmt: skip
DEEDS = (
    "repaired the old stone bridge", "wrote a long letter to the council", "counted the birds on the cliffs",
    "carried the mail across the bay", "planted a row of apple trees", "measured the depth of the channel",
    "found a map in the church tower", "painted the doors of the boathouse", "explained how the tides work",
    "sold the last of the winter's flour", "opened a small library", "cleared the road after the storm",
)  # fmt: skip
TIMES = (
    "Early in the spring", "On the first Monday of the month", "After a week of rain", "Just before sunset",
    "In the year of the great frost", "While the others slept", "At the end of the harvest", "Some days later",
    "When the wind had dropped", "Long before the road was built",
)  # fmt: skip
SEQUELS = (
    "although nobody had asked for it", "and the whole village came to watch", "because the old way no longer worked",
    "which took far longer than expected", "and nobody spoke of anything else for days", "with tools from the mainland",
    "so that the children could walk to school", "but the weather soon turned again", "as had been promised in May",
)  # fmt: skip
INVITATION = "Continue this chronicle of the island at length."


def chronicle(draws: random.Random, words: int) -> str:
    """Write so many words of a made-up chronicle."""
    written: list[str] = []
    while len(written) < words:
        sentence = f"{draws.choice(TIMES)}, {draws.choice(PEOPLE)} {draws.choice(DEEDS)}, {draws.choice(SEQUELS)}."
        written += sentence.split()
    return " ".join(written[:words])


@dataclass
class Prompts:
    """An endless supply of jobs. Lengths are in words until the server has said how many tokens those make."""

    output_tokens: int
    words: int  # of each prompt's own part
    prefix: str = ""  # that all prompts share, and that is meant to be cached
    # Unseeded, or a second run would find the first one's prompts in the cache.
    draws: random.Random = field(default_factory=random.Random)

    def __iter__(self) -> "Prompts":
        return self

    def __next__(self) -> Job:
        """Make the next job. It begins with a random number, so that no cache holds any of its own part."""
        six_digits = self.draws.randrange(100_000, 1_000_000)
        own = f"{six_digits}. {chronicle(self.draws, self.words)}\n{INVITATION}"
        content = f"{self.prefix}\n{own}" if self.prefix else own
        return Job([{"role": "user", "content": content}], self.output_tokens)
