"""The views, and the panes of each. Their sizes, and which give way in a small terminal, are in app.tcss."""

from collections.abc import Sequence

from textual import containers
from textual.widget import Widget

from llmtop.engine.records.header import Feature
from llmtop.tui.keys import Ability
from llmtop.tui.panes.base import Pane
from llmtop.tui.panes.candidates import Candidates
from llmtop.tui.panes.detail import Detail
from llmtop.tui.panes.device_memory import DeviceMemory
from llmtop.tui.panes.devices import DeviceTime, LayerMap, Power
from llmtop.tui.panes.experts import Experts
from llmtop.tui.panes.findings import Findings
from llmtop.tui.panes.heatmap import CellChosen, Heatmap
from llmtop.tui.panes.lanes import Lanes
from llmtop.tui.panes.ledger import Waited
from llmtop.tui.panes.log import Log
from llmtop.tui.panes.memory import Memory
from llmtop.tui.panes.output import Output, Tokens
from llmtop.tui.panes.pressure import Cores, Faults, Projection
from llmtop.tui.panes.process import CpuTime, Process
from llmtop.tui.panes.rates import Rates
from llmtop.tui.panes.requests import RequestChosen, RequestOpened, Requests
from llmtop.tui.panes.roofline import Roofline
from llmtop.tui.panes.serving import Serving
from llmtop.tui.panes.setup import Flags, Unseen, UnseenForRequests
from llmtop.tui.panes.speed import Speed
from llmtop.tui.panes.spike import Spike
from llmtop.tui.panes.stacks import LatencyByPosition, TimeByLayer
from llmtop.tui.panes.stages import Stages
from llmtop.tui.panes.traffic import Traffic

UNPROVIDED = "-unprovided"  # a CSS class


class Horizontal(containers.Horizontal):
    """A row of panes. They cover it, so Textual is told not to render its own lines."""

    BLANK = True


class Vertical(containers.Vertical):
    """A column of panes, which cover it as they do a row."""

    BLANK = True


class View(containers.Container):
    """One tab of the dashboard. It is on offer if the source provides what it needs."""

    BLANK = True

    def __init__(self, title: str, needs: Feature | Ability | None, *children: Widget, name: str = "") -> None:
        super().__init__(*children, id=name or title.lower())
        self.title = title
        self.needs = needs
        self.panes: list[Pane] = []  # those that the source provides for

    def is_on_offer(self, offers: frozenset[str]) -> bool:
        """A polled server has an overview of its own."""
        return "polled" not in offers if self.needs is None else self.needs in offers

    @property
    def main(self) -> Pane | None:
        """The pane that has the keys when the view opens: that of the class `main`, or else the first."""
        return max(self.panes, key=lambda pane: pane.has_class("main"), default=None)

    @property
    def shown_panes(self) -> list[Pane]:
        """The panes that the terminal has room for."""
        return [pane for pane in self.panes if all(node.display for node in pane.ancestors_with_self)]

    def adapt(self, offers: frozenset[str]) -> None:
        """Hide each pane whose needs are not met, and each column or row that this leaves empty."""
        self.set_class("requests" in offers, "-served", update=False)
        self.set_class("memory" in offers, "-with-memory", update=False)
        self.set_class("steps" in offers, "-with-steps", update=False)
        for pane in self.query(Pane):
            pane.set_class(not offers.issuperset(pane.NEEDS) or pane.UNLESS in offers, UNPROVIDED, update=False)
        self.panes = [pane for pane in self.query(Pane) if not pane.has_class(UNPROVIDED)]
        for box in self.query("Horizontal, Vertical"):
            box.set_class(all(pane.has_class(UNPROVIDED) for pane in box.query(Pane)), UNPROVIDED, update=False)
        self.update_node_styles()  # once, since each update restyles the whole view

    def on_request_opened(self, message: RequestOpened) -> None:
        self.set_class(message.is_open, "-opened")

    def on_request_chosen(self, message: RequestChosen) -> None:
        lanes = self.query_one(Lanes)
        lanes.marked = message.request
        lanes.redraw()

    def show_cell(self, message: CellChosen) -> None:
        """Point the detail pane at a cell of the heat map, and open or close it."""
        detail = self.query_one(Detail)
        detail.identity = message.identity
        if message.opened is not None:
            self.set_class(message.opened, "opened")
        detail.is_stale = True


def columns(left: list[Pane], right: list[Pane], classes: str = "") -> Horizontal:
    return Horizontal(Vertical(*left, classes="left"), Vertical(*right, classes="right"), classes=classes)


def make_views(log: Sequence[str]) -> list[View]:
    """Make every view, in the order of the tabs. `log` holds the lines that a program has printed."""
    overview = columns(
        [Waited(), Speed(), Stages("main"), TimeByLayer("if-tall"), Lanes(), Requests("main")],
        [Candidates(), Serving(), Memory("unless-short"), Output(), Findings("if-tall"), Log(log, "if-tall")],
    )
    tokens = columns([Tokens("main"), LatencyByPosition("unless-short")], [Candidates(), Spike()])
    polled = columns(
        [Waited(), Rates(), CpuTime(), Lanes("if-tall"), Requests("main"), UnseenForRequests("main")],
        [Traffic(), Process(), Findings(), Flags("if-tall"), Unseen("if-tall"), Log(log, "if-tall")],
    )
    devices = columns([DeviceTime("main")], [DeviceMemory(), Power(), Findings("if-tall")])
    return [
        View("Overview", None, overview),
        View("Overview", "polled", polled, name="polled"),
        View("Requests", "requests", Lanes("unless-short"), columns([Requests("main")], [Spike()])),
        View("Layers", "stages", Heatmap("main"), Experts(), Detail()),
        View("Tokens", "text", tokens),
        View("Roofline", "stages", columns([Roofline("main")], [Findings()])),
        View("Memory", "memory", Memory("main"), Projection(), columns([Faults()], [Cores()], "unless-short")),
        View("Log", "log", Log(log)),
        View("Findings", "server", Findings("main whole"), Horizontal(Unseen(), Flags())),
        View("Devices", "devices", LayerMap(), devices),
    ]
