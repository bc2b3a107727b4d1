"""The five views: which panes each holds. Their sizes, and which give way in a small terminal, are in app.tcss."""

from textual.containers import Container, Horizontal, Vertical
from textual.widget import Widget

from tui.panes.base import Pane
from tui.panes.candidates import Candidates
from tui.panes.detail import Detail
from tui.panes.experts import Experts
from tui.panes.findings import Findings
from tui.panes.heatmap import CellChosen, Heatmap
from tui.panes.memory import Memory
from tui.panes.output import Output, Tokens
from tui.panes.pressure import Cores, Faults, Projection
from tui.panes.roofline import Roofline
from tui.panes.speed import Speed
from tui.panes.spike import Spike
from tui.panes.stacks import LatencyByPosition, TimeByLayer
from tui.panes.stages import Stages


class View(Container):
    """Its pane of the class `main` has the keys when the view opens."""

    @property
    def main(self) -> Pane:
        return self.query_one(".main", Pane)

    def on_cell_chosen(self, message: CellChosen) -> None:
        detail = self.query_one(Detail)
        detail.identity = message.identity
        if message.opened is not None:
            self.set_class(message.opened, "opened")
        detail.redraw()


def columns(left: list[Pane], right: list[Pane], classes: str = "") -> Horizontal:
    return Horizontal(Vertical(*left, classes="left"), Vertical(*right, classes="right"), classes=classes)


def make_views() -> dict[str, View]:
    layouts: dict[str, list[Widget]] = {
        "Overview": [
            columns(
                [Speed(), Stages("main"), TimeByLayer("if-tall")],
                [Candidates(), Memory("unless-short"), Output(), Findings("if-tall")],
            )
        ],
        "Layers": [Heatmap("main"), Experts(), Detail()],
        "Tokens": [columns([Tokens("main"), LatencyByPosition("unless-short")], [Candidates(), Spike()])],
        "Roofline": [columns([Roofline()], [Findings("main")])],
        "Memory": [Memory("main"), Projection(), columns([Faults()], [Cores()], "unless-short")],
    }
    return {name: View(*panes, id=name.lower()) for name, panes in layouts.items()}
