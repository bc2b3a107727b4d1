"""Talks to a server over HTTP. Whatever only watches a server uses GET alone, which asks for no work."""

import re
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote

import httpx
import msgspec

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.redaction import hide

T = TypeVar("T")
MOST_BYTES = 32 << 20  # Old builds put every slot's whole prompt into /slots.
LARGEST_PORT = 65535
CONNECT_SECONDS = 3.0
GRACE_SECONDS = 0.5  # in which a request that has failed can say why
PATIENT_SECONDS = 120.0  # A connection to a machine that was switched off would otherwise be waited on for ever.
BODY_SECONDS = 3.0  # from an answer's first byte to its last
HOST = re.compile(rb"[\w.-]+|[0-9a-fA-F:.]+(%\w+)?")  # a name, or an IPv6 address with its zone
UNIX_SCHEME = "http+unix://"  # The socket's path follows in the place of a host, with its slashes quoted.
# People paste an endpoint's address, so these are cut from its end, in this order.
ENDINGS = ("/metrics", "/props", "/slots", "/health", "/chat/completions", "/completions", "/models")


class Unreachable(InputError):
    """Nothing listens at the address, or the connection broke."""


class Unanswered(InputError):
    """The server took the connection, and has not answered. It may only be busy."""


class KeyNeeded(InputError):
    """The server refuses the key, or wants one."""


class Answer(NamedTuple):
    """An answer of any status but those that ask for a key."""

    status: int
    body: bytes
    first_byte_at: float = 0.0  # of the body, by `time.perf_counter`

    def json(self, shape: type[T]) -> T | None:
        """Give the body if it is a success and has this shape. Fields that the shape lacks are never built."""
        if self.status != httpx.codes.OK:
            return None
        try:
            return msgspec.json.decode(self.body, type=shape)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None


def unix_url(path: Path) -> str:
    """Give the address of a server on a Unix socket."""
    return UNIX_SCHEME + quote(bytes(path), safe="")


def base_url(address: str) -> str:
    """Give the root of a server, from an address as people paste it. A password and a query are left out."""
    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    has_host = HOST.fullmatch(url.raw_host) is not None
    has_valid_port = url.port is None or 0 <= url.port <= LARGEST_PORT
    if url.scheme not in ("http", "https") or not has_host or not has_valid_port:
        raise InputError("That is neither a process id nor a server's address. Give one such as http://127.0.0.1:8080.")
    if url.userinfo:
        raise InputError("The address holds a password, which would show in reports. Use --api-key or LLMTOP_API_KEY.")
    path = url.path.rstrip("/")
    for ending in ENDINGS:
        path = path.removesuffix(ending)
    path = path.removesuffix("/v1" if path.endswith("/v1") else "/api")  # What comes before /v1 is a prefix.
    return str(url.copy_with(path=path, query=None, fragment=None)).rstrip("/")


class Client:
    """Talks to one server, directly: it uses no proxy and follows no redirect, so it contacts no other host.

    It sends its key only after the server has asked for one.
    """

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url
        self.key = key
        self.was_asked_for_key = False
        headers = {"Accept-Encoding": "identity"}  # A compressed answer could grow past any limit.
        if key:
            hide(key)
            if not (key.isascii() and key.isprintable()):
                raise InputError("The API key holds a character that HTTP cannot carry. Check how it was copied.")
        self.root = url
        socket_path = None
        if url.startswith(UNIX_SCHEME):
            quoted, slash, prefix = url.removeprefix(UNIX_SCHEME).partition("/")
            socket_path = unquote(quoted, errors="surrogateescape")
            self.root = f"http://localhost{slash}{prefix}"
        # An open connection occupies one of llama-server's threads, and would count as a client's. So none is kept.
        transport = httpx.HTTPTransport(
            verify=url.startswith("https"), uds=socket_path, limits=httpx.Limits(max_keepalive_connections=0)
        )
        self.session = httpx.Client(headers=headers, transport=transport, trust_env=False)

    def get_within(self, path: str, seconds: float) -> Answer:
        """Ask for a path, with a limit on the whole answer."""
        return self.within(seconds, lambda: self.get(path, seconds))

    def post(self, path: str, body: object, seconds: float) -> Answer:
        """Send JSON, with a limit on the whole answer. Hanging up then makes a server stop generating."""
        return self.within(seconds, lambda: self.ask(path, seconds, body))

    def within(self, seconds: float, request: Callable[[], Answer]) -> Answer:
        """HTTP clients limit only the wait for each next byte. An endless request does not keep llmtop from exiting."""
        future: Future[Answer] = Future()

        def run() -> None:
            try:
                future.set_result(request())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return future.result(seconds + GRACE_SECONDS)
        except TimeoutError:
            raise self.unanswered(seconds) from None

    def unanswered(self, seconds: float) -> Unanswered:
        """Make the error for a server that stayed silent for some seconds."""
        remedy = "If it is a busy model server on this machine, give its pid. If not, check the port"
        return Unanswered(f"{self.url} took the connection, and gave no whole answer in {seconds:g} s. {remedy}.")

    def get(self, path: str, seconds: float = PATIENT_SECONDS) -> Answer:
        """Ask for a path. `seconds` limits the wait for each part of the answer."""
        return self.ask(path, seconds, None)

    def ask(self, path: str, seconds: float, body: object) -> Answer:
        """Make a request, and repeat it with the key if the server asks for that."""
        try:
            if self.key and not self.was_asked_for_key:
                with suppress(KeyNeeded):
                    return self.send(path, seconds, body, None)
                self.was_asked_for_key = True
            return self.send(path, seconds, body, self.key)
        except Unreachable:
            self.was_asked_for_key = False  # Whatever listens there next may be another program.
            raise

    def send(self, path: str, seconds: float, body: object, key: str | None) -> Answer:
        """Make one request, with this key or with none."""
        headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        timeout = httpx.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
        method = "GET" if body is None else "POST"
        try:
            with self.session.stream(method, self.root + path, json=body, headers=headers, timeout=timeout) as response:
                if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                    cause = "refuses the API key" if key else "needs an API key"
                    remedy = "Give its key with --api-key or LLMTOP_API_KEY"
                    raise KeyNeeded(f"{self.url} {cause} ({response.status_code}). {remedy}.")
                return self.read(response, BODY_SECONDS if body is None else seconds)
        except httpx.ReadTimeout:
            raise self.unanswered(seconds) from None
        except (httpx.ConnectError, httpx.ConnectTimeout, UnicodeError) as error:
            if isinstance(error.__context__ and error.__context__.__context__, ssl.SSLCertVerificationError):
                remedy = "Set SSL_CERT_FILE to the certificate of its authority, or use its address without https"
                raise Unreachable(f"The certificate of {self.url} is not trusted: {error}. {remedy}.") from None
            raise Unreachable(f"Cannot connect to {self.url}: {error}. Check the address and the port.") from None
        except (httpx.HTTPError, httpx.InvalidURL):
            raise Unreachable(
                f"{self.url} does not speak HTTP, or hung up. Check the port, and http or https."
            ) from None

    def read(self, response: httpx.Response, seconds: float) -> Answer:
        """Read an answer to its end, unless it is too large or too slow to be a model server's."""
        deadline = time.monotonic() + seconds
        first_byte_at = 0.0
        body = bytearray()
        for piece in response.iter_raw():
            first_byte_at = first_byte_at or time.perf_counter()
            body += piece
            if len(body) > MOST_BYTES or time.monotonic() > deadline:
                limits = f"{MOST_BYTES >> 20} MB or {seconds:g} s"
                raise InputError(
                    f"{self.url} gives an answer of over {limits}, as no model server does. Check the port."
                )
        return Answer(response.status_code, bytes(body), first_byte_at)
