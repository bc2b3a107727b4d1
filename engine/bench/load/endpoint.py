"""Finds out which API a server speaks, and which of its models to ask for."""

from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec import Struct

from llmtop.engine.adapters import ADAPTERS, BY_NAME, ollama
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.ollama_api import OllamaApi
from llmtop.engine.bench.ollama_loan import Loan
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import DEFAULT_BENCH_TIMEOUT
from llmtop.engine.servers.http import Client, Unanswered, base_url
from llmtop.engine.servers.llama_server import Props
from llmtop.engine.servers.ollama import Residents, Version

T = TypeVar("T")
SECONDS_TO_ANSWER = 5.0
NAMES_SHOWN = 8
LONGEST_NAME = 80  # characters of a model's name in a message
OWNERS = {adapter.owner: adapter.name for adapter in ADAPTERS if adapter.owner}


class ListedModel(Struct):
    """One entry of /v1/models. Its owner tells which program the server is."""

    id: str
    owned_by: str | None = None


class ModelList(Struct):
    """The answer of /v1/models."""

    data: list[ListedModel] | None = None


@dataclass
class Endpoint:
    """A server, the model to ask it for, and the API to ask in."""

    url: str
    model: str
    kind: str | None  # None for any other OpenAI-compatible server
    speaks_ollama: bool = False  # its own API, and not OpenAI's
    key: str | None = None
    version: str = ""
    has_asked_for_key: bool = False  # Until then, it is not sent.
    loan: Loan | None = None  # of Ollama's model
    context: int = 0  # to which Ollama cuts a prompt; it is known once the load has been sent
    avoids_v1: bool = False  # It was given with /v1, which has no way to ask for the context that is loaded.

    @property
    def chat_url(self) -> str:
        return self.url + ("/api/chat" if self.speaks_ollama else "/v1/chat/completions")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.has_asked_for_key else {}

    def body(self, job: Job) -> dict[str, Any]:
        """Make a request's body. It leaves sampling to the server and the job, and Ollama's model as it is loaded."""
        own = {"model": self.model, "stream": True}
        if self.speaks_ollama:
            # Ollama then refuses a prompt that is too long, which is the only sure sign that it would cut it.
            return {"truncate": False} | job.for_ollama(self.loan.options if self.loan else {}) | own
        # Other servers may refuse a field that they do not know.
        defaults = {"ignore_eos": True} if self.kind in OWNERS.values() else {}
        return defaults | job.for_openai() | own | {"stream_options": {"include_usage": True}}


def choose_model(url: str, offered: list[str], loaded: list[str], asked: str | None) -> str:
    """Take the model that was asked for, or the only one, or the only one that is loaded."""
    if asked:
        return asked
    for names in (offered, loaded):
        if len(names) == 1:
            return names[0]
    if not offered:
        raise InputError(f"{url} lists no model. Name one with --served-model.")
    shown = ", ".join(name[:LONGEST_NAME] for name in offered[:NAMES_SHOWN])
    raise InputError(f"{url} has {len(offered)} models. Choose one with --served-model: {shown}")


def find_endpoint(
    address: str, model: str | None = None, key: str | None = None, timeout: float = DEFAULT_BENCH_TIMEOUT
) -> Endpoint:
    """Ask a server what it is. Ollama is spoken to in its own API, unless the address ends in /v1."""
    url = base_url(address)
    client = Client(url, key)
    seconds = min(timeout, SECONDS_TO_ANSWER)

    def ask(path: str, shape: type[T]) -> T | None:
        try:
            return client.get_within(path, seconds).json(shape)
        except Unanswered:
            remedy = "Check the address and --timeout, or wait until it is less busy"
            raise InputError(f"{url} gave no whole answer to {path} in {seconds:g} s. {remedy}.") from None

    listing = ask("/v1/models", ModelList)
    offered = listing.data if listing and listing.data else []
    names = [entry.id for entry in offered]
    kind = OWNERS.get(offered[0].owned_by or "") if offered else None
    if kind and BY_NAME[kind].api == "slots":
        props = ask("/props", Props)
        build = props.build_info if props else ""
        return Endpoint(url, choose_model(url, names, [], model), kind, key=key, version=build)
    if kind is None and (version := ask("/api/version", Version)):
        residents = ask("/api/ps", Residents)
        loaded = [resident.name for resident in residents.models] if residents else []
        endpoint = Endpoint(
            url, choose_model(url, names, loaded, model), ollama.ADAPTER.name, key=key, version=version.version
        )
        wants_v1 = "/v1" in address.removeprefix(url)
        if residents:  # Other servers imitate parts of Ollama's API.
            endpoint.loan = Loan(OllamaApi(timeout, url, key), endpoint.model)
            endpoint.avoids_v1 = wants_v1 and bool(endpoint.loan.options)
        endpoint.speaks_ollama = endpoint.avoids_v1 or not wants_v1
        return endpoint
    if listing is None and not model:
        remedy = "Check the address, wait until it has loaded, or name the model with --served-model"
        raise InputError(f"{url} does not answer /v1/models as an OpenAI-compatible server does. {remedy}.")
    return Endpoint(url, choose_model(url, names, [], model), kind, key=key)
