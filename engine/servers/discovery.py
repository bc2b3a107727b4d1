"""Finds the model servers among this machine's processes. It reads the process list, and contacts nothing."""

import ipaddress
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from llmtop.engine.adapters import BY_NAME, PYTHON, llama_server, openai_style, started_by
from llmtop.engine.adapters.adapter import Adapter, Api
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.http import unix_url
from llmtop.engine.servers.sockets import listening_urls, ownerless_urls, published_url, url_at

URL_PATH = re.compile(r"/[\w./~-]*", re.ASCII)
PORT = re.compile(r"(?:.*:)?([0-9]{1,5})/?")  # alone, or at the end of an address
MODEL_FILE = re.compile(r".*(\.gguf|/sha256-[0-9a-f]{64})", re.IGNORECASE)


class Server(NamedTuple):
    """A server that can be watched. It has a pid or a URL, or both."""

    kind: str | None  # an adapter's name; None for another program, which may hold the probe
    pid: int | None
    url: str | None

    @property
    def adapter(self) -> Adapter | None:
        return BY_NAME.get(self.kind or "")

    @property
    def api(self) -> Api | None:
        return self.adapter.api if self.adapter else None

    @property
    def title(self) -> str:
        """The server's name in a message, such as "Ollama (process 12, http://127.0.0.1:11434)"."""
        where = [f"process {self.pid}" if self.pid else None, self.url]
        return f"{self.kind or 'a program'} ({', '.join(filter(None, where))})"


def kind_of(words: Sequence[str]) -> str | None:
    """Give the name of the server that these words start."""
    adapter = started_by(words)
    return adapter.name if adapter else None


def mapped_files(pid: int) -> set[str]:
    """List the files that a process has mapped. Another user's process, or another system's, shows none."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
        return {"/" + line.partition(" /")[2] for line in lines if " /" in line}
    return set()


def has_library(files: set[str], *beginnings: str) -> bool:
    """Tell whether the name of any of these files has one of these beginnings."""
    return any(Path(file).name.startswith(beginnings) for file in files)


def mapped_model(pid: int) -> str | None:
    """Give the path of the model that a process has mapped. A projector is none, and of shards the first counts."""
    models = (file for file in mapped_files(pid) if MODEL_FILE.fullmatch(file) and "mmproj" not in Path(file).name)
    return min(models, default=None)


def command_of(server: Server) -> CommandLine:
    """Give how a server was started. Of one whose process cannot be seen, only the name is known."""
    name = server.kind.lower() if server.kind else None
    command = CommandLine.of_process(server.pid, name) if server.pid else None
    return command or CommandLine(name or "server")


def word_after(flag: str, words: Sequence[str]) -> str:
    """Give a flag's value as it was typed, or an empty one. `CommandLine` masks those that look private."""
    value = ""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == flag:
            value = following
        elif word.startswith(f"{flag}="):
            value = word.partition("=")[2]
    return value


def setting(process: psutil.Process, *names: str) -> str:
    """Give the value of the first of some flags and variables that is set. Another user's variables are hidden."""
    words = process.cmdline()
    variables: dict[str, str] = {}
    with suppress(psutil.AccessDenied):
        variables = process.environ()
    return next(filter(None, (word_after(name, words) or variables.get(name) for name in names)), "")


def expected_ports(process: psutil.Process, kind: str | None) -> tuple[int, ...]:
    """Give the port that a process was asked to use, and then those that its kind of server uses by default."""
    settings = [setting(process, name) for name in ("--port", "--listen", "LLAMA_ARG_PORT", "OLLAMA_HOST")]
    asked = tuple(int(found[1]) for value in settings if (found := PORT.fullmatch(value)))
    return asked if settings[0] or not kind else (*asked, *BY_NAME[kind].ports)


def is_alone_with_its_user(process: psutil.Process) -> bool:
    """Tell whether a process's user runs nothing but it and its descendants, as the user of a service does."""
    family = {process, *process.children(recursive=True)}
    for other in psutil.process_iter():
        with suppress(psutil.NoSuchProcess):
            if other not in family and other.uids().effective == process.uids().effective:
                return False
    return True


def socket_url(process: psutil.Process, ports: Sequence[int]) -> str | None:
    """Choose among a process's listening sockets: the one on an expected port, or else its first."""
    own = listening_urls(process.pid)
    # Another user's sockets do not show their process, so only a port that must be this one's will do.
    candidates = own or ownerless_urls(process)
    for port in ports:
        for url in candidates:
            if urlsplit(url).port == port:
                return url
    if candidates and not own and is_alone_with_its_user(process):
        of_runners = {word_after("--port", child.cmdline()) for child in process.children()}
        own = [url for url in candidates if str(urlsplit(url).port) not in of_runners]
    return own[0] if own else published_url(process.pid, ports)


def unix_socket_url(process: psutil.Process) -> str | None:
    """Give the address of the Unix socket that a process was asked to listen on, once it is there."""
    host = setting(process, "--host", "LLAMA_ARG_HOST")
    name = host if host.endswith(".sock") else setting(process, "--uds")
    command = CommandLine.of_process(process.pid) if name else None
    with suppress(OSError):
        if command and (path := command.file_at(name)).is_socket():
            return unix_url(path)
    return None


def url_of(process: psutil.Process, kind: str | None) -> str | None:
    """Give the address at which a process listens, with the scheme and the prefix that its settings ask for."""
    url = unix_socket_url(process) or socket_url(process, expected_ports(process, kind))
    if url is None:
        return None
    if setting(process, "--ssl-cert-file", "--ssl-certfile", "LLAMA_ARG_SSL_CERT_FILE"):
        url = url.replace("http:", "https:", 1)
    prefix = setting(process, "--api-prefix", "LLAMA_ARG_API_PREFIX").rstrip("/")
    return url + prefix if URL_PATH.fullmatch(prefix) else url


def server_of(process: psutil.Process) -> Server:
    """Describe one process, whether or not it is a server."""
    kind = kind_of(process.cmdline())
    if kind is None and is_renamed_llama_server(process):
        kind = llama_server.ADAPTER.name
    return Server(kind, process.pid, url_of(process, kind) if kind else None)


def is_renamed_llama_server(process: psutil.Process) -> bool:
    """The binary has more than one name, so any program with llama.cpp's libraries and a socket is one."""
    words = process.cmdline()
    if not words or PYTHON.fullmatch(Path(words[0]).name):  # llama-cpp-python has the libraries, and another API.
        return False
    # Older builds link the server's own code statically, and only libmtmd sets them apart.
    has_server_code = has_library(mapped_files(process.pid), "libllama-server", "libllama-common", "libmtmd")
    return has_server_code and bool(listening_urls(process.pid))


def find_servers() -> list[Server]:
    """List the servers, by pid. The runners of Ollama, llama-swap and a router belong to those."""
    found: dict[int, tuple[Server, set[int]]] = {}  # each server and its ancestors' pids, by its own pid
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.cmdline() and (server := server_of(process)).kind:
                found[process.pid] = server, {parent.pid for parent in process.parents()}
    return [server for server, ancestors in found.values() if ancestors.isdisjoint(found)]


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


def at_address(servers: Sequence[Server], url: str) -> Server | None:
    """Pick the server that an address leads to."""
    wanted = urlsplit(url)
    on_the_port = [server for server in servers if server.url and urlsplit(server.url).port == wanted.port]
    # 127.0.0.1 and ::1 can each have a server of their own on one port.
    matches = [server for server in on_the_port if urlsplit(server.url or "").hostname == wanted.hostname]
    if not matches and is_loopback(url):
        matches = [server for server in on_the_port if is_loopback(server.url or "")]
    return matches[0]._replace(url=url) if matches else None


def local_server_at(url: str) -> Server | None:
    """Find the server behind an address, if it is on this machine."""
    return at_address(find_servers(), url)


def local_listener_at(url: str) -> Server | None:
    """Find the process that listens at an address, whatever program it is."""
    with suppress(psutil.Error):
        sockets = [each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN and each.pid]
        return at_address([Server(None, each.pid, url_at(*each.laddr)) for each in sockets if each.laddr], url)
    return None


def as_openai_style(server: Server) -> Server:
    return server._replace(kind=openai_style.ANY_OTHER.name)


def workers_of(root: psutil.Process) -> list[psutil.Process]:
    """List the processes that compute for a server such as llama-swap or LM Studio. Other servers do it themselves."""
    workers: list[psutil.Process] = []
    with suppress(psutil.Error):
        for child in root.children(recursive=True):
            with suppress(psutil.Error):
                is_a_worker = kind_of(child.cmdline()) == llama_server.ADAPTER.name or mapped_model(child.pid)
                if is_a_worker and child.parent() not in workers:
                    workers.append(child)
    return workers or [root]


def runners_of(pid: int) -> list[psutil.Process]:
    """List the children that hold a model. Ollama also starts short-lived ones without, to find its GPUs."""
    runners = []
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            command = CommandLine.of_process(child.pid, llama_server.ADAPTER.name)
            if command and (command.value("-m", "--model", "-hf", "--hf-repo")):
                runners.append(child)
    return runners
