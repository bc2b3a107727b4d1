"""What the dashboard needs of any source of records."""

from collections import deque
from pathlib import Path

from llmtop.engine.analysis.wording import counted
from llmtop.engine.common.child import Status
from llmtop.engine.common.errors import LlmtopError
from llmtop.engine.records.header import Header
from llmtop.engine.records.stages import HOST
from llmtop.engine.stream.messages import Difference
from llmtop.tui.history import History
from llmtop.tui.pace import Pace
from llmtop.tui.text import figure

NOTICES_KEPT = 5


def headline(history: History, header: Header) -> str:
    """Sum up in one line what was watched: a server's tokens or requests, or else the speeds of llmtop's own loop."""
    model = f"{header.model.short_name} {header.model.main_type}".rstrip()
    program = header.source.program or header.engine.name
    if not history.has_steps and history.counted_tokens:  # Polls miss some tokens, and counters none.
        return f"{program}: {counted(history.counted_tokens, 'output token')}"
    if "requests" in header.provides:
        served_models = {request.model for request in history.requests.values()}
        subject = f"{program}, {model}" if served_models == {history.model} else program
        return f"{subject}: {history.tally().describe()}"
    if "server" in header.provides:
        return f"{program}: no tokens were seen"
    speeds = [
        f"{counted(tokens, 'token')} at {figure(tokens / ns * 1e9, 'tok/s')} on {counted(threads, 'thread')}"
        for threads, (tokens, ns) in history.totals.items()
    ]
    return f"{model}, {header.engine.title}: {'; '.join(speeds) or 'no tokens'}"


class Source:
    """Fills a history. Only the app's own thread calls these methods."""

    is_live = False
    poll_seconds = 0.1
    share_of_a_core = 0.04  # where drawing costs more, it happens less often
    longest_redraw_seconds = 3.0

    def __init__(self, history: History) -> None:
        self.history = history
        self.expected_features: frozenset[str] = frozenset()  # until the header says
        self.paused = False
        self.finished = False
        self.is_endless = False  # whether llmtop's own loop was given no number of runs
        self.status: Status | None = Status("Starting", 0, 0)
        self.pace = Pace()  # of the work that `status` names
        self.error: LlmtopError | None = None
        self.notices: list[str] = []  # that the app has yet to show
        self.last_notices: deque[str] = deque(maxlen=NOTICES_KEPT)  # for a user who was away while they showed
        self.recording: Path | None = None  # the file that is being written
        self.recorded: list[Path] = []  # every file that has been
        self.speed = 1.0  # of a replay
        self.wants_stepping: bool | None = None  # None until the user chooses
        self.log: deque[str] = deque()  # the latest lines of a program that llmtop started; never recorded
        self.differences: dict[int, Difference] = {}  # by request; never recorded
        self.log_bytes = 0  # that the program has printed

    @property
    def is_over(self) -> bool:
        """Whether the dashboard should close by itself."""
        return self.error is not None and not self.history.length

    @property
    def holds_an_answer(self) -> bool:
        """Whether a run without end has stopped, so that a short answer can be read."""
        return self.is_endless and self.finished

    @property
    def abilities(self) -> set[str]:
        """What this source can be told to do, as `llmtop.tui.keys` names it."""
        return {"switch models"} if len(self.history.models) > 1 else set()

    @property
    def offers(self) -> frozenset[str]:
        """The features and abilities that panes and keys may need."""
        header = self.history.shown_header
        features = self.expected_features
        if header:
            features = (header.features - {"devices"}) | self.server_offers(header) | self.device_offers
        details = {"details"} if features & {"stages", "requests"} else set()  # to drill down into
        return features | details | self.abilities

    @property
    def is_offloaded(self) -> bool:
        """Whether some of the model that is shown lies or runs elsewhere than on the processor."""
        header = self.history.shown_header
        if header is None:
            return False
        has_placement = any(placement.device != "CPU" for placement in header.placements)
        return has_placement or any(stage.device != HOST for stage in header.stages)

    @property
    def device_offers(self) -> set[str]:
        """Devices are offered only once there is something to show of them."""
        history = self.history
        header = history.shown_header
        holds = {
            "devices": self.is_offloaded or history.has_sensors or history.has_device_memory,
            "placements": bool(header and header.placements),
            "sensors": history.has_sensors,
        }
        return {name for name, is_held in holds.items() if is_held}

    @property
    def is_stepping(self) -> bool:
        """Whether the stages on devices are timed. Until the user chooses, the records tell."""
        return self.history.has_stepped if self.wants_stepping is None else self.wants_stepping

    def server_offers(self, header: Header) -> set[str]:
        """Say what a server's records hold, beyond the features that their header promises."""
        if "server" not in header.provides:
            return set()
        history = self.history
        is_polled = not history.has_steps
        loaded = history.models.get(history.model)
        holds = {
            "polled": is_polled,
            "rates": is_polled and (history.has_rates or "requests" in header.provides),
            "flags": bool(loaded and loaded.flags),
            "notes": bool(header.engine.notes),
        }
        return {name for name, is_held in holds.items() if is_held}

    def stands_in_a_pane(self, notice: str) -> bool:
        """Tell whether a notice is one of the header's notes on what cannot be seen of a server."""
        header = self.history.header
        return header is not None and "server" in header.provides and notice in header.engine.notes

    def start_listening(self) -> None:
        """Begin to take in what a worker sends."""

    def leave(self) -> None:
        """React to the dashboard's closing."""
        self.close()

    def poll(self) -> None:
        """Bring the history up to date."""

    def toggle_pause(self) -> None:
        self.paused = not self.paused

    def one_token(self) -> None:
        """Go on by one token, and then pause."""
        self.paused = True

    def to_end(self) -> None:
        """Leave the selected place, and follow the newest records again."""
        self.history.selected = None

    def close(self) -> None:
        """Stop whatever makes records."""

    def summary(self) -> list[str]:
        """Give the lines that stay in the terminal after the dashboard has closed."""
        header = self.history.shown_header
        if header is None:
            return []
        notices = [notice for notice in dict.fromkeys(self.last_notices) if not self.stands_in_a_pane(notice)]
        return [headline(self.history, header), *(f"Recorded to {path}" for path in self.recorded), *notices]
