"""Knows llama-server's router, which starts one llama-server for each model."""

from contextlib import suppress
from urllib.parse import quote

from msgspec import Struct

from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.http import Client
from llmtop.engine.servers.polling import InFlight

STARTED = ("loaded", "sleeping")


class Status(Struct):
    """The state of one model, such as "loaded"."""

    value: str = ""


class Entry(Struct):
    """One model that a router offers."""

    id: str
    status: Status


class Entries(Struct):
    """The answer of a router's /models."""

    data: list[Entry]


def query_for(model: str) -> str:
    """Give the query that has a router pass a question on. Without `autoload=false`, that would load the model."""
    return f"?model={quote(model, safe='')}&autoload=false"


class RouterList:
    """The models that a router has started, for a router whose processes cannot be seen."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.in_flight: InFlight[Entries | None] = InFlight()
        self.names: list[str] = []
        self.lists = 0  # that have come
        self.is_gone = False

    def ask(self) -> Entries | None:
        """Ask for the list, and give None if the router gave none. This runs on the poll's own thread."""
        with suppress(InputError):
            return self.client.get("/models").json(Entries)
        return None

    def refresh(self, seconds: float) -> list[str]:
        """Ask, and wait some seconds. Until a list comes, the models that are known stand."""
        self.in_flight.begin(self.ask)
        listed = self.in_flight.result(seconds)
        if listed:
            self.lists += 1
            self.names = [entry.id for entry in listed.data if entry.status.value in STARTED]
        if self.in_flight.future is None:
            self.is_gone = listed is None
        return self.names
