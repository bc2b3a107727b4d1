"""Chooses the server to attach to, makes sure of what it is, and lists what cannot be seen of it."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from msgspec import Struct

from llmtop.engine.adapters import ALL_NAMES, ASKED
from llmtop.engine.adapters.adapter import Adapter
from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.containers import has_own_network
from llmtop.engine.servers.discovery import (
    Server,
    as_openai_style,
    find_servers,
    has_library,
    local_listener_at,
    local_server_at,
    mapped_files,
    mapped_model,
    server_of,
    url_of,
)
from llmtop.engine.servers.http import UNIX_SCHEME, Client, KeyNeeded, Unanswered, Unreachable, base_url, unix_url
from llmtop.engine.servers.llama_server import Props, says_loading
from llmtop.engine.servers.metrics import has_metrics
from llmtop.engine.servers.ollama import Version, has_llama_servers

SECONDS_FOR_A_STRANGER = 3.0
SECONDS_FOR_A_KNOWN_SERVER = 1.0  # If it takes longer it is busy, and is watched all the same.
SECONDS_FOR_A_REFUSAL = 0.25
LARGEST_PID = (1 << 31) - 1
MOST_PID_DIGITS = 12  # Any longer number is too large already, and Python refuses to convert very long ones.


class ModelList(Struct):
    """The answer of /v1/models."""

    data: list[object]


class Contact(NamedTuple):
    """A server, and what its first answers said."""

    server: Server
    version: str = ""
    props: Props | None = None
    has_metrics: bool | None = None

    @property
    def shows_requests(self) -> bool:
        """Whether polls can follow single requests, which takes a llama-server's /slots."""
        if self.server.api == "ollama":
            return self.server.pid is not None and has_llama_servers(self.version)
        if self.server.api == "openai":  # It may start llama-servers, as llama-swap does.
            return self.server.adapter is not None and self.server.adapter.starts_servers
        has_no_slots = self.props is not None and self.props.endpoint_slots is False
        return self.server.api == "slots" and not has_no_slots


def choose_server(target: str | None) -> Server:
    """Find the server that a pid or an address stands for, or else the only one on this machine."""
    if target is None:
        servers = find_servers()
        if not servers:
            remedy = "Give a server's URL, or start one with: llmtop run -- llama-server -m model.gguf"
            raise InputError(f"No {ALL_NAMES} runs on this machine. {remedy}")
        if len(servers) > 1:
            listed = "; ".join(server.title for server in servers)
            raise InputError(f"Several servers run here: {listed}. Choose one, as in: llmtop attach {servers[0].pid}")
        return servers[0]
    if target.isascii() and target.isdecimal():
        return server_with_pid(min(int(target[:MOST_PID_DIGITS]), LARGEST_PID))
    url = address_in(target)
    return local_server_at(url) or local_listener_at(url) or Server(None, None, url)


def address_in(target: str) -> str:
    """Give the URL that the user means by an address, or by the path of a Unix socket."""
    if target.startswith(UNIX_SCHEME):
        return target
    if not target.startswith(("unix:", "/", "./", "~")) and not target.endswith(".sock"):
        return base_url(target)
    path = Path(target.removeprefix("unix://").removeprefix("unix:")).expanduser().absolute()
    with suppress(OSError):
        if path.is_socket():
            return unix_url(path)
    raise InputError(f"{path} is no Unix socket. Give the path that the server has after --host, or its pid.")


def server_with_pid(pid: int) -> Server:
    """Find the server that a process is, or else the only one that is its parent or its descendant."""
    try:
        process = psutil.Process(pid)
        server = server_of(process)
        if server.kind or has_probe(pid):
            return server
        # The pid may be that of a runner, or of a script that started the server.
        relatives = {each.pid for each in (*process.parents()[:1], *process.children(recursive=True))}
        name = process.name()
        url = url_of(process, None)
    except psutil.NoSuchProcess:
        raise InputError(f"There is no process {pid}. For a port, give an address: http://127.0.0.1:{pid}") from None
    except psutil.AccessDenied:
        raise InputError(f"Process {pid} cannot be read. Give the server's URL, or run llmtop as its user.") from None
    related = [server for server in find_servers() if server.pid in relatives]
    if len(related) == 1:
        return related[0]
    if url:
        return Server(None, pid, url)
    raise InputError(f"Process {pid} is {name}, and no model server that listens. `llmtop attach` finds those.")


def has_probe(pid: int) -> bool:
    return has_library(mapped_files(pid), "llmtop-probe")


def greet(server: Server, key: str | None) -> Contact:
    """Ask a server what it is. None of these questions wakes it or loads a model."""
    if server.url is None or server.api == "openai":
        return Contact(server)
    client = Client(server.url, key)
    if server.adapter is None:
        return identify(server, client)
    with suppress(Unanswered, Unreachable):  # Its process is there, so it is busy or just starting.
        return ask_as(server.adapter, server, client, SECONDS_FOR_A_KNOWN_SERVER) or Contact(server, has_metrics=False)
    return Contact(server)


def ask_as(adapter: Adapter, server: Server, client: Client, seconds: float) -> Contact | None:
    """Put the question that a server of one kind would answer."""
    server = server._replace(kind=adapter.name)
    if adapter.api == "slots":
        answer = client.get_within("/props", seconds)
        if props := answer.json(Props):
            find_endpoints(props, client)
            return Contact(server, props.build_info, props, props.endpoint_metrics)
        return Contact(server) if says_loading(answer) else None
    if adapter.api == "ollama":
        told = client.get_within("/api/version", seconds).json(Version)
        return Contact(server, told.version) if told and told.commit is None else None
    is_its_own = adapter.metrics and has_metrics(client.get_within("/metrics", seconds).body, adapter.metrics)
    return Contact(server, has_metrics=True) if is_its_own else None


def find_endpoints(props: Props, client: Client) -> None:
    """Builds from before the sleep mode may not say which endpoints are off. Those that are refuse at once."""
    if props.is_sleeping is not None or props.role or props.endpoint_slots is not None:
        return
    with suppress(InputError):
        props.endpoint_slots = is_on("/slots", client)
    with suppress(InputError):
        props.endpoint_metrics = is_on("/metrics", client)


def is_on(path: str, client: Client) -> bool:
    """Tell whether an endpoint is switched on. llama-server answers 501 for one that is not."""
    return client.get_within(path, SECONDS_FOR_A_REFUSAL).status != httpx.codes.NOT_IMPLEMENTED


def identify(server: Server, client: Client) -> Contact:
    """Ask an address as each kind of server in turn. If none fits, raise an error that says what is there."""
    refusal = None
    for adapter in ASKED:
        try:
            if contact := ask_as(adapter, server, client, SECONDS_FOR_A_STRANGER):
                return contact
        except KeyNeeded as error:  # SGLang guards every path but /metrics and /health.
            refusal = error
    if server.pid and speaks_openai(server.pid, client):
        return Contact(as_openai_style(server))
    if refusal:
        raise refusal
    front = client.get_within("/", SECONDS_FOR_A_STRANGER)
    if httpx.codes.is_redirect(front.status):
        raise InputError(
            f"{server.url} redirects elsewhere, and llmtop does not follow. Give the server's own address."
        )
    what = "a web page" if front.body.lstrip()[:1] == b"<" else "a server"
    hidden = [adapter for adapter in ASKED if adapter.api == "metrics" and adapter.metrics_flag]
    remedy = ". ".join(["Check the port", *(f"{adapter.name} needs {adapter.metrics_flag}" for adapter in hidden)])
    if server.pid is None:
        remedy += ". Any other model server can be watched only on its own machine"
    raise InputError(f"{server.url} is {what}, but no {ALL_NAMES}. {remedy}.")


def speaks_openai(pid: int, client: Client) -> bool:
    """One that holds a model is not asked, since it may be a llama_cpp.server, which would cut an answer short."""
    if mapped_model(pid) or has_library(mapped_files(pid), "libllama"):
        return True
    return client.get_within("/v1/models", SECONDS_FOR_A_STRANGER).json(ModelList) is not None


def note_on_another_user(pid: int) -> str:
    """Say what another user's process hides, and give the command that shows it."""
    owner = "another user"
    with suppress(psutil.Error):
        owner = f"the user {psutil.Process(pid).username()}"
    return (
        f"It belongs to {owner}, so its variables, its libraries, its probe and its use of a GPU cannot be seen, and "
        f"perhaps not its model file. This shows them: sudo {shlex.quote(sys.executable)} -m llmtop attach {pid}"
    )


def note_on_the_port(pid: int | None) -> str:
    """Say why a server's address is not known."""
    if pid and has_own_network(pid):
        cause = "It runs in a container, and neither docker nor podman tells this user of a port that it publishes"
    else:
        cause = "Its address was not found"
    return f"{cause}, so only its process is watched. Give its URL to see its requests."


def blind_spots(contact: Contact, *, is_probed: bool, could_have_stages: bool) -> list[str]:
    """Say what cannot be seen of a server, and how to see it."""
    server = contact.server
    notes = []
    if server.pid is None:
        notes.append("The server's process was not found on this machine, so its memory and flags cannot be seen.")
        if contact.props and contact.props.is_sleeping is False:
            notes.append("After an idle minute it is asked less often, to let it sleep, so requests can be missed.")
    elif not mapped_files(server.pid) and psutil.LINUX:
        notes.append(note_on_another_user(server.pid))
        could_have_stages = False  # It may have the probe already.
    if server.url is None and server.kind:
        notes.append(note_on_the_port(server.pid))
    adapter = server.adapter
    if is_probed or adapter is None:
        return notes
    if adapter.api == "slots" and server.url:
        notes += blind_spots_of_llama_server(contact)
    if adapter.api == "metrics" and contact.has_metrics is False:
        remedy = f" {adapter.name} needs {adapter.metrics_flag}." if adapter.metrics_flag else ""
        notes.append(f"It gives no /metrics, so only its process is watched.{remedy}")
    if adapter.api in ("ollama", "openai") and server.url and not contact.shows_requests:
        notes.append("This server tells nobody of its requests, so there are no tokens and no speeds from outside.")
    if could_have_stages and adapter.probe_command:
        notes.append(f"For the time of each stage, start it with: {adapter.probe_advice}")
    return notes


def blind_spots_of_llama_server(contact: Contact) -> list[str]:
    """Say what the polls miss of a llama-server without the probe."""
    notes = []
    if contact.props and contact.props.endpoint_slots is False:
        notes.append(
            "It runs with --no-slots, or without --slots, so its requests and their live speed cannot be seen."
        )
        if contact.has_metrics:
            notes.append("So llmtop scrapes /metrics while it works, which resets its rates for other scrapers.")
    else:
        notes.append("Requests are seen twice a second: shorter ones can be missed, and there is no TTFT.")
    if contact.has_metrics and contact.props and contact.props.is_sleeping:
        notes.append("Its counters cannot be read while it sleeps, so totals can miss the request that wakes it.")
    if contact.has_metrics is False:
        queue = "" if contact.server.pid and psutil.LINUX else "its queue cannot be seen, and "
        notes.append(f"Without --metrics, {queue}token totals hold only what the polls saw.")
    return notes
