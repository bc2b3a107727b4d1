"""Every key. The help, the footer and the command palette are all built from this list."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from textual.binding import Binding

from llmtop.engine.records.header import Feature

# What a source can be told to do. Live, these follow from the commands that its producer obeys.
# Some are what the records turn out to hold: readings without steps, speeds in them, flags, notes, placements, sensors.
Ability = Literal[
    "step", "prompt", "threads", "record", "speed", "switch models", "log", "polled", "rates", "flags", "notes",
    "step devices", "placements", "sensors", "details",
]  # fmt: skip
MOST_VIEWS = 9
PLACES_A_PAGE = 100


class Key(NamedTuple):
    """A key is offered only where the source has what it needs."""

    keys: str
    action: str
    meaning: str
    footer: str = ""  # its word in the footer, if it stands there
    needs: Feature | Ability | None = None

    @property
    def binding(self) -> Binding:
        return Binding(self.keys, self.action)


def view_keys(names: Sequence[str]) -> list[Key]:
    """Number the views that are on offer."""
    return [Key(str(number + 1), f"view({number})", name) for number, name in enumerate(names)]


PANE_KEYS = [
    Key("f", "findings", "Findings and their evidence", "findings", "server"),
    Key("S", "step_devices", "Time the stages on devices, or stop", "stepping", "step devices"),
    Key("a", "focus_on('attn')", "Focus on attention", "attn", "stages"),
    Key("m", "focus_on('mlp')", "Focus on the MLP", "mlp", "stages"),
    Key("x", "focus_on('matmul')", "Focus on matmuls", "matmul", "stages"),
    Key("e", "focus_on('embedding')", "Focus on the embedding", "embed", "stages"),
    Key("0", "focus_on('all')", "Clear the focus", "all", "stages"),
    Key("enter", "drill", "Drill down", "drill", "details"),
    Key("escape", "climb", "Go back", needs="details"),
    Key("space", "pause", "Pause or go on", "pause"),
    Key("up,k", "move(0, -1)", "Move up"),
    Key("down,j", "move(0, 1)", "Move down"),
    Key("left,h", "move(-1, 0)", "Move left", needs="steps"),
    Key("right,l", "move(1, 0)", "Move right", needs="steps"),
    Key("tab", "next_pane(1)", "Next pane"),
    Key("shift+tab", "next_pane(-1)", "Previous pane"),
    Key("r", "record", "Start or stop recording", "record", "record"),
    Key("s", "cycle", "Change order or colouring", "sort", "steps"),
    Key("d", "phase", "Stages of the next phase", "phase", "stages"),
    Key("M", "next_model", "Show the next model", "model", "switch models"),
]
SOURCE_KEYS = [
    Key("full_stop", "one_token", "Go one token on", "step", "step"),
    Key("left_square_bracket", "select(-1)", "Earlier token", "earlier"),
    Key("right_square_bracket", "select(1)", "Later token", "later"),
    Key("left_curly_bracket,pageup", f"select(-{PLACES_A_PAGE})", "100 tokens earlier"),
    Key("right_curly_bracket,pagedown", f"select({PLACES_A_PAGE})", "100 tokens later"),
    Key("w", "slowest(1)", "Slowest token, then the next", "slowest", "steps"),
    Key("W", "slowest(-1)", "Back to a slower token", needs="steps"),
    Key("home", "select(-1000000000)", "First token"),
    Key("end", "to_end", "Back to live; replay's end", "live"),
    Key("p", "prompt", "New prompt", "prompt", "prompt"),
    Key("t", "threads(-1)", "One thread fewer", needs="threads"),
    Key("T", "threads(1)", "One thread more", "threads", "threads"),
    Key("plus,equals_sign", "speed(2)", "Replay faster", "faster", "speed"),
    Key("minus", "speed(0.5)", "Replay slower", "slower", "speed"),
]
APP_KEYS = [
    Key("L", "toggle_light", "Light or dark theme"),
    Key("ctrl+p", "command_palette", "Command palette"),
    Key("ctrl+z", "suspend_process", "Suspend"),
    Key("question_mark", "help", "Help", "help"),
    Key("q", "quit", "Quit", "quit"),
]


def all_keys(view_names: Sequence[str]) -> list[Key]:
    """List the keys in the order of the help."""
    return [*PANE_KEYS, *view_keys(view_names), *SOURCE_KEYS, *APP_KEYS]


KEYS = all_keys([""] * MOST_VIEWS)
