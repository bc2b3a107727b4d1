"""Where the time of a server's clients went in the last minutes."""

from rich.text import Text

from llmtop.engine.analysis.ledger import Ledger
from llmtop.engine.analysis.wording import in_seconds
from llmtop.tui.glyphs import those_that_fit
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane
from llmtop.tui.recent import cut
from llmtop.tui.waits import ledger_bar, legend_entries

MINUTES = 5


class Waited(Pane):
    """Shows the ledger as one bar."""

    TITLE = "Waited"
    NEEDS = ("server",)
    TERMS = ("ledger", "queued", "reread", "prefill", "stalled", "decode")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        waits = Ledger(cut(window.stream, [], window.now_ns - MINUTES * 60 * 10**9, window.now_ns)).waits
        self.footnote = f"{in_seconds(waits.total_s)} in the last {MINUTES} min" if waits.total_s else ""
        if not waits.total_s:
            return self.say("No client has been seen to wait.")
        seconds = waits.by_part()
        return [
            ledger_bar(seconds, width, moment.palette),
            those_that_fit(legend_entries(seconds, moment.palette), width),
        ]
