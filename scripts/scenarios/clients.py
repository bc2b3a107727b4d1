"""The clients of a scenario. Each times its requests by its own clock, and keeps the server's `timings`."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx

from scripts.scenarios.generator import Scenario

WORDS = """
    time year people way day man thing woman life child world school state family student group country problem hand
    place case week company system program question work night point home water room mother area money story fact
    book eye job word business side kind head house service friend father power hour game line end member law car city
""".split()  # noqa: SIM905
BLOCKS = 8  # of a system prompt, as its tools or files
TOKENS_OF_A_WORD = {"dense": 1, "windowed": 1, "hybrid": 6}
LONGEST_SECONDS = 25  # after which no further turn begins
INTRUDER_TOKENS = 700
Messages = list[dict[str, str]]


class Timed(NamedTuple):
    """One request."""

    seconds: float  # by the client's clock
    server_seconds: float | None  # by the server's timings; None if it failed


class Traffic:
    """Plays all clients of one scenario."""

    def __init__(self, scenario: Scenario, url: str) -> None:
        self.scenario = scenario
        self.url = url
        self.timed: list[Timed] = []
        self.deadline = time.monotonic() + LONGEST_SECONDS
        self.is_over = threading.Event()

    def text(self, chance: random.Random, tokens: int) -> str:
        return " ".join(chance.choices(WORDS, k=max(1, tokens // TOKENS_OF_A_WORD[self.scenario.model])))

    def ask(self, client: httpx.Client, messages: Messages, tokens: int) -> str:
        """Send one request, and give its answer."""
        scenario = self.scenario
        body: dict[str, Any] = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "seed": 1}
        if "sampling" in scenario.faults:
            body |= {"top_k": 0, "top_p": 0.999, "min_p": 0, "samplers": ["temperature", "top_p"], "temperature": 3}
        body["stream"] = scenario.streams
        start = time.monotonic()
        try:
            response = client.post("/v1/chat/completions", json=body)
        except (httpx.RemoteProtocolError, httpx.ReadError):  # The server closed the kept connection just then.
            response = client.post("/v1/chat/completions", json=body)
        seconds = time.monotonic() - start
        lines = [line.removeprefix("data: ") for line in response.text.split("\n")]
        chunks = [json.loads(line) for line in lines if line.startswith("{")]
        timings = chunks[-1].get("timings")
        self.timed.append(Timed(seconds, timings and (timings["prompt_ms"] + timings["predicted_ms"]) / 1000))
        parts = [
            choice.get("delta") or choice.get("message") or {}
            for chunk in chunks
            for choice in chunk.get("choices", [])
        ]
        return "".join(part.get("content") or "" for part in parts)

    def system_prompt(self, blocks: list[str], chance: random.Random) -> str:
        """Join the blocks, with the changes that this turn makes to them."""
        scenario = self.scenario
        blocks = list(blocks)
        place = int(scenario.place * BLOCKS)
        if "reordered" in scenario.faults:
            blocks[place:] = chance.sample(blocks[place:], BLOCKS - place)
        if "volatile" in scenario.faults:
            blocks.insert(place, "Now: " + "".join(chance.choices("0123456789", k=scenario.size)))
        return "\n".join(blocks)

    def converse(self, number: int) -> None:
        """Hold one client's conversations. With `evicted` it has two, which take turns."""
        scenario = self.scenario
        chance = random.Random(f"{scenario.seed} {number}")
        # A history that is trimmed holds most of the prompt.
        is_long_history = "edited" in scenario.faults
        system_tokens = scenario.system_tokens // (5 if is_long_history else 1)
        conversations = []
        for _ in range(2 if "evicted" in scenario.faults else 1):
            blocks = [self.text(chance, system_tokens // BLOCKS) for _ in range(BLOCKS)]
            roles = ["user", "assistant"] * (scenario.turns + 1 if is_long_history else 0)
            history = [
                {"role": role, "content": self.text(chance, scenario.system_tokens // len(roles))} for role in roles
            ]
            conversations.append((blocks, history))
        with httpx.Client(base_url=self.url, timeout=None, trust_env=False) as client:
            for turn in range(scenario.turns + len(conversations) - 1):
                if time.monotonic() > self.deadline:
                    return
                blocks, history = conversations[turn % len(conversations)]
                if not scenario.is_one_conversation:
                    blocks[1:] = [self.text(chance, system_tokens // BLOCKS) for _ in blocks[1:]]
                    history.clear()
                if is_long_history and turn:
                    del history[:2]
                question = self.text(chance, scenario.message_tokens)
                history.append({"role": "user", "content": question})
                system = {"role": "system", "content": self.system_prompt(blocks, chance)}
                answer = self.ask(client, [system, *history], scenario.answer_tokens)
                history.append({"role": "assistant", "content": answer})
                if "no_rollback" in scenario.faults:  # This client asks another question in place of the last.
                    history.clear()
                if scenario.asks_for_titles and turn == 0:
                    self.ask(client, [{"role": "user", "content": f"Give a title for this: {question}"}], 6)

    def intrude(self) -> None:
        """Send long prompts that share nothing, with pauses between them."""
        chance = random.Random(self.scenario.seed)
        with httpx.Client(base_url=self.url, timeout=None, trust_env=False) as client:
            while not self.is_over.wait(chance.uniform(0.5, 1)):
                self.ask(client, [{"role": "user", "content": self.text(chance, INTRUDER_TOKENS)}], 2)

    def play(self) -> list[Timed]:
        with ThreadPoolExecutor(self.scenario.all_clients + 1) as pool:
            intruders = [pool.submit(self.intrude)] if "intruder" in self.scenario.faults else []
            try:
                list(pool.map(self.converse, range(self.scenario.all_clients)))
            finally:
                self.is_over.set()
            for intruder in intruders:
                intruder.result()
        return self.timed
