"""Every finding, with its evidence and what to try."""

from rich.text import Text

from llmtop.engine.analysis.report_format import Symptoms
from llmtop.engine.analysis.wording import counted
from llmtop.tui.banner import lead
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane
from llmtop.tui.text import percent, printable

Paragraph = tuple[str, str]  # a text and its style


def observations(symptoms: Symptoms) -> list[str]:
    """Say what was measured of a server in which nothing was found."""
    seen = [f"It worked for {symptoms.busy_s:.0f} of the last {symptoms.watched_s:.0f} s."]
    if symptoms.busy_threads and symptoms.wait_share is not None:
        threads = counted(symptoms.busy_threads, "busy thread")
        seen.append(f"Its {threads} waited for a core {percent(symptoms.wait_share)} of the time.")
    return seen


class Findings(Pane):
    """A server's verdict stands in the banner, so it is repeated only in the view that has none."""

    TITLE = "Findings"
    NEEDS = ()
    TERMS = ("finding", "roof", "grade", "bandwidth", "limit", "head")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        paragraphs = self.of_a_server(moment) if moment.window.is_watched else self.of_own_loop(moment)
        if not paragraphs:
            return self.say("Nothing stands out.")
        lines = [
            line for text, style in paragraphs for line in Text(printable(text), style).wrap(self.app.console, width)
        ]
        return lines if lines[-1] else lines[:-1]

    def of_own_loop(self, moment: Moment) -> list[Paragraph]:
        report = moment.window.report
        palette = moment.palette
        self.footnote = f"for {report.engine}"
        paragraphs = []
        for finding in report.findings:
            paragraphs += [(finding.summary, "bold"), (finding.evidence, palette.dim)]
            paragraphs += [(finding.advice, palette.accent), ("", "")]
        return paragraphs + [(note, palette.dim) for note in (report.roofline.note, *report.notes) if note]

    def of_a_server(self, moment: Moment) -> list[Paragraph]:
        """Give a server's findings and notes, without what the banner or another pane already says."""
        window = moment.window
        report = window.judged
        palette = moment.palette
        verdict, _, _ = lead(window)
        has_banner = not self.has_class("whole")
        paragraphs = []
        if not has_banner and all(finding.summary != verdict for finding in report.findings):
            paragraphs += [(verdict, "bold"), ("", "")]
        for finding in report.findings:
            if has_banner and finding.summary == verdict:
                paragraphs += [(finding.evidence, ""), ("", "")]
            else:
                paragraphs += [(finding.summary, f"bold {palette.warm}"), (finding.evidence, "")]
                paragraphs += [(finding.advice, palette.accent), ("", "")]
        if not report.findings and report.symptoms:
            paragraphs += [(sentence, palette.dim) for sentence in observations(report.symptoms)]
        if window.past:
            notes = (window.report.roofline.note, *window.report.notes)
            unseen = list(window.header.engine.notes)  # which have a pane of their own
            if unseen and not has_banner:
                unseen.append(report.roofline.note or "")
            paragraphs += [(note, palette.dim) for note in notes if note and note not in unseen]
        return paragraphs
