"""What `llmtop` alone opens: the running servers, the models on this machine, the demo, and recent recordings."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import DataTable, Static

from llmtop.engine.model.stores import Found, find_models
from llmtop.engine.records.layout import recent_recordings
from llmtop.engine.servers.discovery import Server, find_servers
from llmtop.tui.glyphs import fit
from llmtop.tui.raising import RaisingApp
from llmtop.tui.text import printable, size
from llmtop.tui.themes import THEMES

NOTE = "Watch a running server, or profile a model in llmtop's own loop."
LEAST_NAME_WIDTH = 12
OTHER_COLUMNS_WIDTH = 44


class Picker(RaisingApp[str | Server]):
    """Gives the server, or the name of the model or recording, that the user chose."""

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Static { padding: 0 1; }
    DataTable { height: 1fr; border: round $secondary; background: $background; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,escape,ctrl+c", "quit", priority=True),
        Binding("j", "move(1)"),
        Binding("k", "move(-1)"),
    ]

    def __init__(self, theme: str = "dark") -> None:
        super().__init__()
        for each in THEMES:
            self.register_theme(each)
        self.theme = theme
        self.table = DataTable[Text](cursor_type="row")
        self.choices: list[str | Server] = []

    @property
    def name_width(self) -> int:
        return max(LEAST_NAME_WIDTH, self.size.width - OTHER_COLUMNS_WIDTH)

    def compose(self) -> ComposeResult:
        yield Static(Text.assemble(("llmtop  ", "bold"), NOTE))
        yield self.table
        yield Static(Text("↑ ↓ choose  enter open  q quit", "dim"))

    def on_mount(self) -> None:
        self.table.border_title = "Looking for models…"
        self.table.add_columns("model", "size", "type", "where")
        for server in find_servers():
            self.add_server(server)
        self.add(Found("demo", "demo: SmolLM2-135M-Instruct", None, "Q8_0", "download"))
        self.run_worker(self.search, thread=True)

    def add_server(self, server: Server) -> None:
        self.choices.append(server)
        name = fit(printable(f"{server.kind} {server.url or ''}"), self.name_width)
        self.table.add_row(Text(name, "bold"), Text(), Text("running"), Text(f"pid {server.pid}"))

    def search(self) -> None:
        """Look for models and recordings, on a thread of its own because disks can be slow."""
        found = [
            *find_models(),
            *(Found(str(p), p.name, p.stat().st_size, "recording", "here") for p in recent_recordings()),
        ]
        self.call_from_thread(self.add, *found)

    def add(self, *found: Found) -> None:
        """Give each model or recording a row."""
        for each in found:
            self.choices.append(each.source)
            name = fit(printable(each.name), self.name_width)
            file_size = Text(size(each.size), justify="right")
            self.table.add_row(Text(name), file_size, Text(printable(each.type)), Text(each.store))
        has_servers = isinstance(self.choices[0], Server)
        self.table.border_title = "Servers, models and recordings" if has_servers else "Models and recordings"

    def action_move(self, down: int) -> None:
        self.table.move_cursor(row=self.table.cursor_row + down)

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        self.exit(self.choices[event.cursor_row])
