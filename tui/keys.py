"""Every key. The help, the footer and the command palette are all built from this list."""

from textual.binding import Binding


def key(keys: str, action: str, meaning: str, footer: str = "") -> Binding:
    return Binding(keys, action, footer, show=bool(footer), tooltip=meaning)


KEYS = [
    key("a", "focus_on('attn')", "Focus on attention", "attn"),
    key("m", "focus_on('mlp')", "Focus on the MLP", "mlp"),
    key("x", "focus_on('matmul')", "Focus on matmuls", "matmul"),
    key("e", "focus_on('embedding')", "Focus on the embedding", "embed"),
    key("0", "focus_on('all')", "Clear the focus", "all"),
    key("enter", "drill", "Drill down", "drill"),
    key("escape", "climb", "Go back"),
    key("space", "pause", "Pause or go on", "pause"),
    key("up,k", "move(0, -1)", "Move up"),
    key("down,j", "move(0, 1)", "Move down"),
    key("left,h", "move(-1, 0)", "Move left"),
    key("right,l", "move(1, 0)", "Move right"),
    key("tab", "next_pane(1)", "Next pane"),
    key("shift+tab", "next_pane(-1)", "Previous pane"),
    key("r", "record", "Start or stop recording", "record"),
    key("s", "cycle", "Change order or colouring", "sort"),
    key("d", "phase", "Stages of the next phase", "phase"),
    key("1", "view(0)", "Overview"),
    key("2", "view(1)", "Layers"),
    key("3", "view(2)", "Tokens"),
    key("4", "view(3)", "Roofline"),
    key("5", "view(4)", "Memory"),
    key("full_stop", "one_token", "Go one token on", "step"),
    key("left_square_bracket", "select(-1)", "Earlier token", "earlier"),
    key("right_square_bracket", "select(1)", "Later token", "later"),
    key("left_curly_bracket,pageup", "select(-100)", "100 tokens earlier"),
    key("right_curly_bracket,pagedown", "select(100)", "100 tokens later"),
    key("home", "select(-1000000000)", "First token"),
    key("end", "to_end", "Back to live; replay's end", "live"),
    key("p", "prompt", "New prompt", "prompt"),
    key("t", "threads(-1)", "One thread fewer"),
    key("T", "threads(1)", "One thread more", "threads"),
    key("plus,equals_sign", "speed(2)", "Replay faster", "faster"),
    key("minus", "speed(0.5)", "Replay slower", "slower"),
    key("L", "toggle_light", "Light or dark theme"),
    key("ctrl+p", "command_palette", "Command palette"),
    key("ctrl+z", "suspend_process", "Suspend"),
    key("question_mark", "help", "Help", "help"),
    key("q", "quit", "Quit", "quit"),
]
