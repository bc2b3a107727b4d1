"""The monitor's own loop: it keeps a session for each server, and passes their updates on."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import unquote

from llmtop.engine.common.child import Child
from llmtop.engine.monitor.keeper import Keeper
from llmtop.engine.monitor.lookout import Lookout
from llmtop.engine.monitor.metrics import Metrics
from llmtop.engine.monitor.summary import Update
from llmtop.engine.monitor.worker import Target, work
from llmtop.engine.servers.contact import choose_server
from llmtop.engine.servers.discovery import Server
from llmtop.engine.session import Session

MOST_SERVERS = 32  # Each takes a process.
SECONDS_BETWEEN_LOOKS = 5.0
SECONDS_AFTER_A_FAILURE = 60.0


def target_of(server: Server, *, is_awaited: bool) -> Target:
    """A server goes by its address, which outlasts its restarts."""
    if server.url is None:
        return Target(f"{server.kind or 'process'} {server.pid}", str(server.pid))
    address = server.url if is_awaited else str(server.pid)
    return Target(unquote(server.url.partition("://")[2]), address, is_awaited=is_awaited)


def named_targets(words: Sequence[str]) -> list[Target]:
    """Refuse a pid that is no server, and an address that is none. A server that is not up yet is waited for."""
    return [target_of(choose_server(word), is_awaited=True) for word in words]


class Monitor:
    """Without targets it follows every server on this machine. Those get no key, since any user can start one."""

    def __init__(self, targets: Sequence[Target], keeper: Keeper, metrics: Metrics, say: Callable[[str], None]) -> None:
        self.targets = targets
        self.keeper = keeper
        self.metrics = metrics
        self.say = say
        self.lookout = Lookout()
        self.sessions: dict[str, Session] = {}  # by the server's name
        self.not_before: dict[Target, float] = {}  # of those whose watch has ended
        self.target_of_session: dict[str, Target] = {}
        self.next_look_at = 0.0

    def take(self, name: str, message: object) -> None:
        if isinstance(message, Update):
            self.metrics.take(name, message)
            self.keeper.add(message.rows)

    def start_sessions(self) -> None:
        now = time.monotonic()
        self.next_look_at = now + SECONDS_BETWEEN_LOOKS
        self.not_before = {target: at for target, at in self.not_before.items() if at > now}
        found = (target_of(server, is_awaited=False) for server in self.lookout.look())
        for target in self.targets or found:
            if target.name not in self.sessions and target not in self.not_before and len(self.sessions) < MOST_SERVERS:
                session = self.sessions[target.name] = Session(Child(work, target), for_report=False)
                self.target_of_session[target.name] = target
                session.on_message = partial(self.take, target.name)
                session.start_listening()

    def tell_notices(self, session: Session) -> None:
        while session.notices:
            self.say(session.notices.pop(0))

    def turn(self) -> None:
        """Take in what has come, write it, and look for servers if that is due."""
        for name, session in list(self.sessions.items()):
            session.poll()
            self.tell_notices(session)
            if session.has_ended:
                self.sessions.pop(name).close()
                self.not_before[self.target_of_session.pop(name)] = time.monotonic() + SECONDS_AFTER_A_FAILURE
                self.metrics.set_up(name, "", is_up=False)
                self.say(f"{name}: {session.error}" if session.error else f"{name} is no longer watched.")
        self.keeper.write()
        if time.monotonic() >= self.next_look_at:
            self.start_sessions()

    def close(self) -> None:
        """Wait for every server's last seconds."""
        for session in self.sessions.values():
            session.ask_to_finish()
        for session in self.sessions.values():
            session.finish()
