"""The options that describe a load on a server, which `bench URL` and `tune` share."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import MAX_STREAMS
from llmtop.options.groups import group
from llmtop.options.table import Option
from llmtop.options.values import ListOf, Number, Whole

if TYPE_CHECKING:
    from llmtop.engine.bench.load.traffic import Level

MOST_REQUESTS = 1_000_000
LEAST_RATE = 0.001  # requests a second
MOST_RATE = 10_000
LEAST_LIMIT_MS = 0.001
TRAFFIC_OPTIONS = {
    "concurrency": Option(
        "--concurrency", ListOf(Whole(1, MAX_STREAMS)), "N,...", "Clients that each wait for their answer."
    ),
    "rate": Option(
        "--rate", ListOf(Number(LEAST_RATE, MOST_RATE)), "N,...", "Requests a second, at random times, in their place."
    ),
    "requests": Option("--requests", Whole(1, MOST_REQUESTS), "N", "In each round. Default: a few for each client."),
    "prompts": Option("--prompts", click.Path(path_type=Path), "FILE", "Your own prompts, as JSON Lines."),
    "like": Option(
        "--like", click.Path(path_type=Path), "FILE", "Traffic of this recording's shape. --concurrency multiplies it."
    ),
    "max_ttft": Option("--max-ttft", Number(LEAST_LIMIT_MS), "MS", "The longest time to the first token that is good."),
    "max_tpot": Option("--max-tpot", Number(LEAST_LIMIT_MS), "MS", "The longest time per output token that is good."),
}


class TrafficOptions(NamedTuple):
    """The load to send to a server. An option that was not given is None."""

    concurrency: list[int] | None = None
    rate: list[float] | None = None
    requests: int | None = None
    prompts: Path | None = None
    like: Path | None = None
    max_ttft: float | None = None
    max_tpot: float | None = None

    @property
    def given_flags(self) -> list[str]:
        """The flags that were given."""
        return [TRAFFIC_OPTIONS[name].flags for name, value in self._asdict().items() if value is not None]

    def levels(self, default_clients: int = 1) -> "list[Level]":
        """Give each load as a number of clients or as a rate."""
        from llmtop.engine.bench.load.traffic import Level

        if self.concurrency and self.rate:
            raise InputError("--concurrency makes a closed loop, and --rate an open one. Give only one.")
        if self.like and (self.rate or self.requests or self.prompts):
            raise InputError("--like gives the requests and their times, so --rate, --requests and --prompts cannot.")
        if self.requests and self.requests < max(self.concurrency or [0]):
            raise InputError(
                f"--requests {self.requests} cannot keep that many clients busy. Give at least one for each."
            )
        if self.rate:
            return [Level(concurrency=None, rate=rate) for rate in self.rate]
        return [Level(concurrency=clients, rate=None) for clients in self.concurrency or [default_clients]]


traffic_options = group("traffic", TrafficOptions, TRAFFIC_OPTIONS)  # gives `traffic: TrafficOptions`
