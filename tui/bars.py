"""The lines above and below the panes."""

from collections.abc import Sequence

from rich.text import Text

from tui.glyphs import fit, spread, those_that_fit
from tui.history import History
from tui.moment import Window
from tui.palette import Palette
from tui.progress_line import progress_line
from tui.sources import Source
from tui.text import counted, printable


def state(source: Source) -> str:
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
    header = window.header if window else source.history.shown_header
    right = Text.assemble(
        ("● REC  " if source.recording else "", f"bold {palette.warm}"), (state(source), palette.accent)
    )
    if window and window.state:
        right = Text.assemble((f" {printable(window.state[:12])} ", f"bold reverse {palette.warm}"), "  ", right)
    left = Text.assemble(("llmtop  ", f"bold {palette.accent}"))
    if header:
        engine = header.engine.title if width >= 100 else header.engine.name
        threads = counted(header.settings.threads, "thread") if header.settings.threads else ""
        address = header.source.url if width >= 120 else None
        facts = filter(None, (model_place(source.history), engine, threads, address))
        details = printable(f" {header.model.main_type}".rstrip() + "".join(f" · {fact}" for fact in facts))
        room = width - left.cell_len - right.cell_len - 1
        name = fit(printable(header.model.short_name), max(0, room - len(details))).rstrip()
        left = Text.assemble(left, (name, "bold"), (fit(details, room - Text(name).cell_len).rstrip(), palette.dim))
    return spread(left, right, width)


def tabs(names: Sequence[str], current: int, focus: str, window: Window | None, width: int, palette: Palette) -> Text:
    """Each name carries the action that a click on it runs."""
    left = Text()
    has_room = width >= max(76, sum(len(name) + 4 for name in names))
    for number, name in enumerate(names):
        words = f" {number + 1} {name} " if has_room or number == current else f" {number + 1} "
        left.append(words, f"bold reverse {palette.accent}" if number == current else palette.dim)
        left.apply_meta({"view": number}, len(left) - len(words))
    parts = [Text.assemble(("focus: ", palette.dim), (focus, f"bold {palette.groups.get(focus, palette.text)}"))]
    if window and "stages" not in window.header.features:
        parts = []
    if window and window.past:
        step = window.now.step
        context = window.header.settings.context
        used = step.position + step.tokens  # an encoder's rows are not in the context
        if used <= context and not window.is_served:  # a server has a position for each slot
            parts.append(Text(f"{used:>{len(str(context))}}/{context}"))
        parts.append(Text(fit(printable(step.phase), 7), palette.dim))
    shown = [
        part
        for count, part in enumerate(parts, 1)
        if sum(p.cell_len + 2 for p in parts[:count]) <= width - left.cell_len + 1
    ]
    return spread(left, Text("  ").join(shown[::-1]), width)


def status(source: Source, window: Window | None, width: int, palette: Palette) -> Text:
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
    """The last two, help and quit, are always there."""
    parts = [Text.assemble((name, f"bold {palette.accent}"), (f" {meaning}", palette.dim)) for name, meaning in keys]
    always = those_that_fit(parts[-2:], width)
    parts = [part for part, (name, _) in zip(parts, keys, strict=True) if width >= 100 or name != "0"]
    return spread(those_that_fit(parts[:-2], width - always.cell_len - 2), always, width + (always.cell_len == width))
