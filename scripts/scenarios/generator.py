"""Draws a scenario from a seed: a model, the server's flags, some clients, and no, one or two faults."""

import random
from dataclasses import dataclass, field, replace

# Each fault, with the finding and the cause that explain it.
EXPECTED = {
    "volatile": ("prompt_cache_miss", "volatile"),
    "reordered": ("prompt_cache_miss", "reordered"),
    "edited": ("prompt_cache_miss", "edited"),
    "evicted": ("prompt_cache_miss", "evicted"),
    "no_rollback": ("prompt_cache_miss", "no_rollback"),
    "crowd": ("queueing", None),
    "intruder": ("prefill_stalls", None),
    "threads": ("too_many_threads", None),
    "neighbour": ("busy_machine", None),
    "sampling": ("slow_sampling", None),
    "small_context": ("failed_requests", None),
}
PROMPT_FAULTS = ("volatile", "reordered", "edited")
SECOND_FAULTS = ("neighbour", "crowd")
MODELS_OF_FAULT = {"no_rollback": ("windowed", "hybrid"), "sampling": ("windowed",)}
LETTER_TOKEN = 269  # "b" in a made-up model
SHARE_WITH_TWO_FAULTS = 0.3


@dataclass(frozen=True)
class Scenario:
    """Lengths are in tokens, and only roughly met."""

    seed: int
    model: str  # dense, windowed or hybrid
    faults: tuple[str, ...]
    slots: int | None  # None leaves -np out
    clients: int
    turns: int
    system_tokens: int
    message_tokens: int
    answer_tokens: int
    place: float  # of a change in the system prompt, as a share of its length
    size: int  # of that change
    streams: bool
    asks_for_titles: bool
    is_one_conversation: bool  # or else each request stands alone
    flags: dict[str, str | None] = field(default_factory=dict)  # that replace those of the faults

    def without(self, fault: str) -> "Scenario":
        return replace(self, faults=tuple(each for each in self.faults if each != fault))

    @property
    def server_flags(self) -> list[str]:
        flags: dict[str, str | None] = {"-c": "8192", "-np": str(self.slots) if self.slots else None}
        if "evicted" in self.faults:
            flags |= {"-np": "1", "--cache-ram": "0"}
        if "no_rollback" in self.faults:
            flags["--ctx-checkpoints"] = "0"
        if "threads" in self.faults:
            flags["-t"] = str(4 + self.seed % 4)
        if "small_context" in self.faults:
            flags |= {"-c": "256", "-np": None}
        if self.model == "hybrid":  # Its other tokens would not come back as they were written.
            flags["--logit-bias"] = f"{LETTER_TOKEN}+100"
        flags |= self.flags
        return [word for flag, value in flags.items() if value is not None for word in (flag, value) if word]

    @property
    def all_clients(self) -> int:
        if "crowd" in self.faults:
            return (self.slots or 4) * 2 + self.seed % 2
        return 4 if "small_context" in self.faults else self.clients


def draw(seed: int, *, is_healthy: bool) -> Scenario:
    """Give the scenario of a seed."""
    chance = random.Random(seed)
    faults: tuple[str, ...] = () if is_healthy else (chance.choice(list(EXPECTED)),)
    first = faults[0] if faults else None
    if first in PROMPT_FAULTS and chance.random() < SHARE_WITH_TWO_FAULTS:
        faults = (*faults, chance.choice(SECOND_FAULTS))
    slots = 1 if faults[1:] == ("crowd",) else chance.choice([None, None, 1, 2])
    scenario = Scenario(
        seed=seed,
        model=chance.choice(MODELS_OF_FAULT.get(first or "", ("dense", "windowed", "hybrid"))),
        faults=faults,
        slots=slots,
        clients=chance.choice([1, 1, 2]) if is_healthy and slots != 1 else 1,
        turns=chance.randint(4, 6),
        system_tokens=chance.randint(300, 800),
        message_tokens=chance.randint(15, 60),
        answer_tokens=chance.randint(12, 40),
        place=chance.uniform(0, 0.5),
        size=chance.randint(2, 20),
        streams=chance.random() < 0.7,
        asks_for_titles=chance.random() < 0.3,
        is_one_conversation=not is_healthy or chance.random() < 0.7,
    )
    if first == "no_rollback" and scenario.model == "windowed":  # It must go back further than a batch.
        return replace(scenario, system_tokens=scenario.system_tokens + 400, message_tokens=620, turns=4)
    if first == "no_rollback":  # A checkpoint lies a batch before a prompt's end.
        return replace(scenario, system_tokens=scenario.system_tokens + 700)
    if first == "intruder":
        return replace(scenario, slots=chance.choice([None, 2]), system_tokens=40, answer_tokens=120, turns=3)
    if first in ("crowd", "threads", "neighbour", "sampling", "small_context"):
        return replace(scenario, system_tokens=chance.randint(30, 80), answer_tokens=chance.randint(40, 80), turns=3)
    return scenario
