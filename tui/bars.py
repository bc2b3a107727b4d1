"""The lines above and below the panes."""

from collections.abc import Sequence

from rich.text import Text

from llmtop.engine.analysis.wording import counted
from llmtop.tui.glyphs import fit, spread, those_that_fit
from llmtop.tui.history import History
from llmtop.tui.moment import Window
from llmtop.tui.palette import Palette
from llmtop.tui.progress_line import progress_line
from llmtop.tui.sources import Source
from llmtop.tui.text import printable

WIDE_TERMINAL = 100
LEAST_WIDTH_FOR_THE_ADDRESS = 120
LEAST_WIDTH_FOR_ALL_NAMES = 76  # of the views
LONGEST_STATE = 12
PHASE_WIDTH = 7
GAP = "  "


def state(source: Source) -> str:
    """Say whether the source runs, and if not, why."""
    if source.error:
        return "✕ stopped"
    if source.history.selected is not None:
        return f"◀ {source.history.arrived - 1 - source.history.selected:,} back"
    if source.finished or source.paused:
        return "■ finished" if source.finished else "‖ paused"
    return "▶ live" if source.is_live else f"▶ replay ×{source.speed:g}"


def model_place(history: History) -> str:
    """Give the shown model's role and its place among the models, if there are several."""
    model = history.model
    if len(history.models) < 2 or model not in history.models:
        return ""
    return f"{history.models[model].role}, {list(history.models).index(model) + 1} of {len(history.models)}"


def title(source: Source, window: Window | None, width: int, palette: Palette) -> Text:
    """Name the model and its engine on the left, and the source's state on the right."""
    header = window.header if window else source.history.shown_header
    right = Text.assemble(
        ("● REC  " if source.recording else "", f"bold {palette.warm}"), (state(source), palette.accent)
    )
    if window and window.state:
        right = Text.assemble(
            (f" {printable(window.state[:LONGEST_STATE])} ", f"bold reverse {palette.warm}"), "  ", right
        )
    left = Text.assemble(("llmtop  ", f"bold {palette.accent}"))
    if header:
        engine = header.engine.title if width >= WIDE_TERMINAL else header.engine.name
        threads = counted(header.settings.threads, "thread") if header.settings.threads else ""
        address = header.source.url if width >= LEAST_WIDTH_FOR_THE_ADDRESS else None
        facts = filter(None, (model_place(source.history), engine, threads, address))
        details = printable(f" {header.model.main_type}".rstrip() + "".join(f" · {fact}" for fact in facts))
        room = width - left.cell_len - right.cell_len - 1
        name = fit(printable(header.model.short_name), max(0, room - len(details))).rstrip()
        left = Text.assemble(left, (name, "bold"), (fit(details, room - Text(name).cell_len).rstrip(), palette.dim))
    return spread(left, right, width)


def tabs(names: Sequence[str], current: int, focus: str, window: Window | None, width: int, palette: Palette) -> Text:
    """List the views, each with the number that a click on it opens. The focus and position follow if they fit."""
    left = Text()
    has_room = width >= max(LEAST_WIDTH_FOR_ALL_NAMES, sum(len(f" 1 {name} ") for name in names))
    for number, name in enumerate(names):
        words = f" {number + 1} {name} " if has_room or number == current else f" {number + 1} "
        left.append(words, f"bold reverse {palette.accent}" if number == current else palette.dim)
        left.apply_meta({"view": number}, len(left) - len(words))
    parts = whereabouts(focus, window, palette)
    while parts and Text(GAP).join(parts).cell_len >= width - left.cell_len:
        parts.pop()
    return spread(left, Text(GAP).join(parts[::-1]), width)


def whereabouts(focus: str, window: Window | None, palette: Palette) -> list[Text]:
    """Give the focus, the use of the context and the phase, the most important first."""
    parts = [Text.assemble(("focus: ", palette.dim), (focus, f"bold {palette.groups.get(focus, palette.text)}"))]
    if window and "stages" not in window.header.features:
        parts = []
    if window and window.past:
        step = window.now.step
        context = window.header.settings.context
        used = step.position + step.tokens  # an encoder's rows are not in the context
        if used <= context and not window.is_served:  # a server has a position for each slot
            parts.append(Text(f"{used:>{len(str(context))}}/{context}"))
        parts.append(Text(fit(printable(step.phase), PHASE_WIDTH), palette.dim))
    return parts


def status(source: Source, window: Window | None, width: int, palette: Palette) -> Text:
    """Give the error, or else the progress, or else the first finding of llmtop's own loop."""
    if source.error:
        return Text(fit(printable(str(source.error)), width), f"bold {palette.warm}")
    if source.status:
        what, done, total = source.status
        return progress_line(what, done, total, source.pace, width, palette)
    if not window or window.is_watched or not window.report.findings:
        return Text()
    finding = window.report.findings[0]
    advice = Text(printable(finding.advice), palette.accent)
    return those_that_fit([Text(fit(printable(finding.summary), width).rstrip()), advice], width, " ")


def footer(keys: Sequence[tuple[str, str]], width: int, palette: Palette) -> Text:
    """List as many keys as fit. The last two, help and quit, are always there."""
    parts = [Text.assemble((name, f"bold {palette.accent}"), (f" {meaning}", palette.dim)) for name, meaning in keys]
    always = those_that_fit(parts[-2:], width)
    optional = [
        part for part, (name, _) in zip(parts[:-2], keys, strict=False) if width >= WIDE_TERMINAL or name != "0"
    ]
    left = those_that_fit(optional, width - always.cell_len - len(GAP))
    if always.cell_len == width:  # `spread` would drop it for want of a gap.
        return always
    return spread(left, always, width)
