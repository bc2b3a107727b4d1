"""How a server was started, and what this hides from llmtop."""

from rich.text import Text

from llmtop.tui.glyphs import fit, packed
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane
from llmtop.tui.text import printable


class Flags(Pane):
    """Lists the flags of the model that is shown, in the server's own spelling."""

    TITLE = "Flags"
    NEEDS = ("flags",)
    TERMS = ("flags",)

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        flags = next((model.flags for model in window.stream.models if model.id == window.model), {})
        entries = []
        for flag, value in flags.items():
            words = Text(fit(printable(f"{flag} {value}".rstrip()), width).rstrip())
            words.stylize(moment.palette.accent, 0, len(flag))
            entries.append(words)
        return packed(entries, width)


class Unseen(Pane):
    """Says what cannot be seen of a server, and how to see it."""

    TITLE = "Not seen"
    NEEDS = ("notes",)
    TERMS = ("not seen",)

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        lines = []
        for note in filter(None, dict.fromkeys([*window.header.engine.notes, window.judged.roofline.note])):
            rows = Text(printable(note), moment.palette.dim).wrap(self.app.console, max(1, width - 2))
            lines += [Text.assemble("  " if y else "· ", row) for y, row in enumerate(rows)]
        return lines


class UnseenForRequests(Unseen):
    """Takes the place of the table of requests, where there can be none."""

    UNLESS = "requests"
