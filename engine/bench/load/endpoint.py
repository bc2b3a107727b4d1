"""Finds out which API a server speaks, and which of its models to ask for."""

from typing import Any, NamedTuple

from msgspec import Struct

from engine.errors import InputError
from engine.servers.discovery import Kind
from engine.servers.http import Client, base_url
from engine.servers.llama_server import Props
from engine.servers.ollama import Residents, Version

SECONDS_TO_ANSWER = 5.0
NAMES_SHOWN = 8
LONGEST_NAME = 80  # characters of a model's name in a message
OWNERS: dict[str, Kind] = {"llamacpp": "llama-server", "vllm": "vLLM", "sglang": "SGLang"}


class ListedModel(Struct):
    """One entry of /v1/models. Its owner tells which program the server is."""

    id: str
    owned_by: str | None = None


class ModelList(Struct):
    """The answer of /v1/models."""

    data: list[ListedModel] | None = None


class Endpoint(NamedTuple):
    """A server, the model to ask it for, and the API to ask in."""

    url: str
    model: str
    kind: Kind | None  # None for any other OpenAI-compatible server
    speaks_ollama: bool = False  # its own API, and not OpenAI's
    key: str | None = None
    version: str = ""

    @property
    def chat_url(self) -> str:
        return self.url + ("/api/chat" if self.speaks_ollama else "/v1/chat/completions")

    def body(self, messages: list[dict[str, Any]], tokens: int) -> dict[str, Any]:
        """Make a request's body. It leaves sampling to the server, and holds no option that makes Ollama reload."""
        body: dict[str, Any] = {"model": self.model, "messages": messages, "stream": True}
        if self.speaks_ollama:
            return body | {"options": {"num_predict": tokens}}
        body |= {"max_tokens": tokens, "stream_options": {"include_usage": True}}
        if self.kind in OWNERS.values():  # Other servers may refuse a field that they do not know.
            body["ignore_eos"] = True
        return body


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


def find_endpoint(address: str, model: str | None = None, key: str | None = None) -> Endpoint:
    """Ask a server what it is. Ollama is spoken to in its own API, unless the address ends in /v1."""
    url = base_url(address)
    client = Client(url, key)
    listing = client.get("/v1/models", SECONDS_TO_ANSWER).json(ModelList)
    offered = listing.data if listing and listing.data else []
    names = [entry.id for entry in offered]
    kind = OWNERS.get(offered[0].owned_by or "") if offered else None
    if kind == "llama-server":
        props = client.get("/props", SECONDS_TO_ANSWER).json(Props)
        build = props.build_info if props else ""
        return Endpoint(url, choose_model(url, names, [], model), kind, key=key, version=build)
    if kind is None and (version := client.get("/api/version", SECONDS_TO_ANSWER).json(Version)):
        residents = client.get("/api/ps", SECONDS_TO_ANSWER).json(Residents)
        loaded = [resident.name for resident in residents.models] if residents else []
        speaks_ollama = "/v1" not in address.removeprefix(url)
        return Endpoint(url, choose_model(url, names, loaded, model), "Ollama", speaks_ollama, key, version.version)
    if listing is None and not model:
        remedy = "Check the address, wait until it has loaded, or name the model with --served-model"
        raise InputError(f"{url} does not answer /v1/models as an OpenAI-compatible server does. {remedy}.")
    return Endpoint(url, choose_model(url, names, [], model), kind, key=key)
