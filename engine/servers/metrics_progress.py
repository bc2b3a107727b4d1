"""Works out from one scrape to the next how vLLM or SGLang advanced. Counters are trusted, since gauges may be old.

An adapter names some counters for this alone, which grow as soon as a prompt has been read: `read_prompts`,
`read_tokens` for their computed tokens, and `PROMPT_PASSES` if the server counts those.
"""

import math

from llmtop.engine.records.readings import PolledProgress
from llmtop.engine.servers.metrics import Scrape

PROMPT_PASSES = {"prompt_passes", "graphed_prompt_passes"}  # SGLang counts those in a CUDA graph apart.


def growth_of(name: str, then: Scrape, now: Scrape) -> float:
    return now.counters.get(name, 0) - then.counters.get(name, 0)


def count_prompt_passes(then: Scrape, now: Scrape) -> float | None:
    """Count the passes that read prompts, or give None if they cannot be told from those that only generated.

    vLLM tells only how large its passes were. One with more tokens than there were requests held a prompt.
    """
    if now.counters.keys() & PROMPT_PASSES:
        return sum(growth_of(name, then, now) for name in PROMPT_PASSES)
    prompts = growth_of("read_prompts", then, now)
    requests = (then.running or 0) + prompts
    bound = min((size for size in now.passes_up_to if size >= requests), default=math.inf)
    if math.inf not in now.passes_up_to or growth_of("read_tokens", then, now) <= bound * prompts:
        return None
    every, small = (now.passes_up_to[size] - then.passes_up_to.get(size, 0) for size in (math.inf, bound))
    return every - small


def prompts_in_a_pass(then: Scrape, now: Scrape) -> float:
    """Give the mean number of prompts that shared a pass. It is 1 where that is not known."""
    prompts = growth_of("read_prompts", then, now)
    passes = count_prompt_passes(then, now) if prompts > 1 else None
    return max(1, prompts / passes) if passes else 1


class ProgressMeter:
    """Times the stretches in which a server only generated.

    A prompt shows in the counters only when it has been read, and the end of the last answer not at all. So a stretch
    counts only once the next has brought more tokens and no prompt.
    """

    def __init__(self) -> None:
        self.latest: Scrape | None = None
        self.advanced_ns = 0  # when a scrape last showed work
        self.unconfirmed = PolledProgress()  # the stretch that ended then
        self.is_advancing = False  # It generated between the latest two scrapes.
        self.progress = PolledProgress()

    def add(self, now: Scrape, at_ns: int) -> None:
        """Take the next scrape."""
        then = self.latest or now
        is_first = self.latest is None
        self.latest = now
        decoded = round((now.decoded or 0) - (then.decoded or 0))
        read_tokens = round(growth_of("read_tokens", then, now))
        has_restarted = decoded < 0 or read_tokens < 0
        self.is_advancing = decoded > 0 and not has_restarted
        if read_tokens > 0 and not has_restarted:
            self.progress.read_tokens += read_tokens
            self.progress.waited_tokens += round(read_tokens * prompts_in_a_pass(then, now))
        if is_first or has_restarted or read_tokens or growth_of("read_prompts", then, now):
            self.unconfirmed = PolledProgress()
            self.advanced_ns = at_ns
        elif decoded:
            self.progress.decoded_tokens += self.unconfirmed.decoded_tokens
            self.progress.decode_ns += self.unconfirmed.decode_ns
            self.unconfirmed = PolledProgress(decoded_tokens=decoded, decode_ns=at_ns - self.advanced_ns)
            self.advanced_ns = at_ns

    def take(self) -> PolledProgress | None:
        """Give the progress since the last call, if there was any."""
        progress = self.progress
        self.progress = PolledProgress()
        return progress if progress.decode_ns or progress.read_tokens else None
