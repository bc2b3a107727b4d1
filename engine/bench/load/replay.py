"""Sends traffic of a recorded shape, as one user or as several."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import numpy as np

from llmtop.engine.bench.load.endpoint import Endpoint
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.made_up import WORDS, Author, Costs, as_messages
from llmtop.engine.bench.load.shape import Shape
from llmtop.engine.bench.load.streaming import Exchange, send
from llmtop.engine.bench.load.traffic import (
    DEFAULT_TIMEOUT_SECONDS,
    LEAST_TOKENS_PER_WORD,
    Driver,
    Traffic,
    count_prompt_tokens,
    run_round,
)
from llmtop.engine.common.errors import EngineError

FEW_WORDS = 4
WORDS_AT_A_TIME = 14  # A context that is too small may be the very fault that the traffic shows.


def measure_costs(endpoint: Endpoint, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Costs:
    """Have the server count some short prompts. If it counts nothing, a word is taken for a token."""
    few = " ".join(WORDS[:FEW_WORDS].tolist())

    def count(texts: list[str], with_system: bool) -> int | None:
        return count_prompt_tokens(endpoint, Job(as_messages(texts, with_system=with_system), tokens=1), timeout)

    with_system = True
    try:
        short = count([few], with_system)
    except EngineError:  # Some templates refuse a system message.
        with_system = False
        short = count([few], with_system)
    parts = (WORDS[first : first + WORDS_AT_A_TIME].tolist() for first in range(0, len(WORDS), WORDS_AT_A_TIME))
    longer = [count([" ".join([few, *part])], with_system) or 0 for part in parts]
    with_an_answer = count([few, few, few], with_system)
    if not short or not all(longer) or not with_an_answer:
        return Costs(takes_a_system_message=with_system)
    of_a_word = max(LEAST_TOKENS_PER_WORD, sum(each - short for each in longer) / len(WORDS))
    of_few = FEW_WORDS * of_a_word
    return Costs(of_a_word, max(0, short - of_few), max(0, with_an_answer - short - 2 * of_few), with_system)


class User:
    """Plays the shape once, with words of its own."""

    def __init__(self, shape: Shape, costs: Costs, driver: Driver, session: aiohttp.ClientSession) -> None:
        self.shape = shape
        self.author = Author(shape, costs)
        self.driver = driver
        self.session = session
        self.has_ended = {place: asyncio.Event() for place in range(shape.first, len(shape.turns))}
        self.ended_at: dict[int, float] = {}
        self.unsent = {*shape.primers, *self.has_ended}

    async def ask(self, place: int) -> Exchange:
        job = self.author.job(place)._replace(keeps_answer=True)
        self.unsent.discard(place)
        self.author.forget_after(self.author.written - 1, self.unsent)
        exchange = await send(self.session, self.driver.endpoint, job, self.driver.timeout)
        self.author.answers[place] = "".join(exchange.answer)
        exchange.answer.clear()
        return exchange

    async def prime(self) -> None:
        """Put into the cache what it held when the recording began. These requests are not measured."""
        for place in self.shape.primers:
            await self.ask(place)

    async def take_turn(self, place: int, began_at: float) -> None:
        """Wait for the turn before and for the recorded pause, and for the answers that the prompt holds."""
        turn = self.shape.turns[place]
        due_at = began_at + turn.start_s - self.shape.played[0].start_s
        if turn.follows is not None:
            await self.has_ended[turn.follows].wait()
            due_at = self.ended_at[turn.follows] + turn.start_s - self.shape.turns[turn.follows].end_s
        await asyncio.sleep(due_at - time.perf_counter())
        for earlier in self.author.answers_in(place) & self.has_ended.keys():
            await self.has_ended[earlier].wait()
        self.driver.keep(await self.ask(place))
        self.ended_at[place] = time.perf_counter()
        self.has_ended[place].set()


class Replay(NamedTuple):
    """A shape, and what a server makes of made-up words."""

    shape: Shape
    costs: Costs

    def send(
        self,
        endpoint: Endpoint,
        users: int,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        on_exchange: Callable[[Exchange], None] = lambda _: None,
        deadline: float | None = None,
    ) -> Traffic:
        """Send one round. Several users begin one after the other, within the time of the first turn."""
        driver = Driver(endpoint, timeout, on_exchange)
        opening = self.shape.played[0]

        async def start(session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
            everyone = [User(self.shape, self.costs, driver, session) for _ in range(users)]
            for user in everyone:
                await user.prime()
            delays = np.linspace(0, opening.end_s - opening.start_s, users, endpoint=False).tolist()
            now = time.perf_counter()
            for user, delay in zip(everyone, delays, strict=True):
                for place in user.has_ended:
                    tasks.create_task(user.take_turn(place, now + delay))

        return run_round(driver, start, deadline)
