"""Every finding, with its evidence and what to try."""

from rich.text import Text

from tui.moment import Moment
from tui.panes.base import Pane
from tui.text import printable


class Findings(Pane):
    TITLE = "Findings"
    NEEDS = ()

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        report, palette = moment.window.report, moment.palette
        self.footnote = f"for {report.engine}"
        paragraphs = [
            pair
            for finding in report.findings
            for pair in (
                (finding.summary, "bold"),
                (finding.evidence, palette.dim),
                (finding.advice, palette.accent),
                ("", ""),
            )
        ]
        paragraphs += [(note, palette.dim) for note in (report.roofline.note, *report.notes) if note]
        if not paragraphs:
            return self.say("Nothing stands out.")
        lines = [
            line for text, style in paragraphs for line in Text(printable(text), style).wrap(self.app.console, width)
        ]
        return lines if lines[-1] else lines[:-1]
