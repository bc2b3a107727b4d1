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

from llmtop.engine.adapters import BY_NAME, PYTHON, llama_server, started_by
from llmtop.engine.adapters.adapter import Adapter, Api
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.sockets import listening_urls, ownerless_urls

URL_PATH = re.compile(r"/[\w./~-]*", re.ASCII)
PORT = re.compile(r"[0-9]{1,5}")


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


def expected_ports(words: Sequence[str], kind: str | None) -> tuple[int, ...]:
    """Give the port that a command line asks for, or else those that its kind of server uses by default."""
    asked = word_after("--port", words)
    if PORT.fullmatch(asked):
        return (int(asked),)
    return BY_NAME[kind].ports if kind else ()


def socket_url(process: psutil.Process, ports: Sequence[int]) -> str | None:
    """Choose among a process's listening sockets: the one on an expected port, or else its first."""
    own = listening_urls(process.pid)
    # Another user's sockets do not show their process, so only the port that this one is known to use will do.
    candidates = own or ownerless_urls(process)
    for port in ports:
        for url in candidates:
            if urlsplit(url).port == port:
                return url
    return own[0] if own else None


def url_of(process: psutil.Process, kind: str | None) -> str | None:
    """Give the address of a process's own listening socket, with the scheme and the prefix that its flags set."""
    words = process.cmdline()
    url = socket_url(process, expected_ports(words, kind))
    if url is None:
        return None
    if word_after("--ssl-cert-file", words) or word_after("--ssl-certfile", words):
        url = url.replace("http:", "https:", 1)
    prefix = word_after("--api-prefix", words).rstrip("/")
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
    """List the servers, by pid. The runners of Ollama and of a router belong to their parent."""
    found: dict[int, tuple[Server, int]] = {}  # each server and its parent's pid, by its own pid
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.cmdline() and (server := server_of(process)).kind:
                found[process.pid] = server, process.ppid()
    return [server for server, parent in found.values() if parent not in found]


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


def local_server_at(url: str) -> Server | None:
    """Find the process behind an address, if it is on this machine."""
    wanted = urlsplit(url)
    on_the_port = [server for server in find_servers() if server.url and urlsplit(server.url).port == wanted.port]
    # 127.0.0.1 and ::1 can each have a server of their own on one port.
    matches = [server for server in on_the_port if urlsplit(server.url or "").hostname == wanted.hostname]
    if not matches and is_loopback(url):
        matches = [server for server in on_the_port if is_loopback(server.url or "")]
    return matches[0]._replace(url=url) if matches else None


def runners_of(pid: int) -> list[psutil.Process]:
    """List the children that hold a model. Ollama also starts short-lived ones without, to find its GPUs."""
    runners = []
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            command = CommandLine.of_process(child.pid, llama_server.ADAPTER.name)
            if command and (command.value("-m", "--model", "-hf", "--hf-repo")):
                runners.append(child)
    return runners
