"""A server as the source of the dashboard."""

from contextlib import suppress

from llmtop.engine.analysis.served_model import find_loads
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.session import POLL_SECONDS, Session
from llmtop.tui.sources.live import Live

# A server's threads wait for each other at every node, so all of them lose the time that llmtop takes from one.
SHARE_OF_A_CORE = 0.02


class ServerSource(Live):
    """A session that watches a server."""

    share_of_a_core = SHARE_OF_A_CORE
    poll_seconds = POLL_SECONDS
    longest_redraw_seconds = 5.0

    def __init__(self, session: Session, served_model: str | None = None) -> None:
        super().__init__(session)
        self.served_model = served_model  # to show whenever it is loaded
        if session.program:
            self.log = session.program.lines

    @property
    def abilities(self) -> set[str]:
        return super().abilities | ({"log"} if self.session.program else set())

    @property
    def is_over(self) -> bool:
        """A watch ends at its deadline, or when the server has gone and left no step to look at."""
        session = self.session
        has_gone = session.has_ended and (session.finished or session.worker_has_failed)
        return session.is_time_up or (has_gone and not self.history.entries)

    def leave(self) -> None:
        """The command stops the program and takes the last records, once the terminal is restored."""

    def take(self, message: object) -> None:
        super().take(message)
        if isinstance(message, ModelLoaded) and self.served_model:
            with suppress(InputError):  # This is another model.
                self.history.chosen_model = find_loads([message], self.served_model)[0].id
