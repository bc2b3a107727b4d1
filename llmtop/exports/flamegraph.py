"""A flame graph in one SVG file with no script: phase, group, stage, layer. Width is time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape

from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.report import Analysis, main_stretch
from llmtop.engine.analysis.report_format import Report
from llmtop.engine.analysis.wording import counted
from llmtop.engine.records.recording import Recording
from llmtop.tui.palette import DARK, blend
from llmtop.tui.text import figure, printable

# These are in pixels.
WIDTH = 1400
MARGIN = 10
TITLE_HEIGHT = 52
ROW_HEIGHT = 24
CHARACTER_WIDTH = 7.3

# The rows, from the bottom up.
ALL_ROW, PHASE_ROW, GROUP_ROW, STAGE_ROW, LAYER_ROW = range(5)
HEIGHT = TITLE_HEIGHT + (LAYER_ROW + 1) * ROW_HEIGHT + MARGIN
LIGHTER_EACH_ROW = 0.1  # the share of white that each row above a group adds to its colour


@dataclass
class Frame:
    """One box of the graph. Its time includes that of its children, which stand on it."""

    colour: str
    ns: float = 0.0
    children: dict[str, "Frame"] = field(default_factory=dict)

    def add(self, path: list[str], ns: float, colour: str) -> None:
        """Add time to this frame and to each one along a path of names. New frames get the colour."""
        self.ns += ns
        if path:
            self.children.setdefault(path[0], Frame(colour)).add(path[1:], ns, colour)


def frames(report: Report, recording: Recording) -> Frame:
    """Sum the traced time of the main model into a tree."""
    header, steps, _ = main_stretch(recording)
    root = Frame(DARK.dim)
    for phase, totals in Analysis(header, steps, stream=recording).totals.items():
        root.add([phase], 0, DARK.accent)
        for stage, ns in zip(header.stages, totals.ns.tolist(), strict=True):
            if ns and in_focus(stage, report.focus):
                layer = [] if stage.layer is None else [f"layer {stage.layer}"]
                root.add([phase, stage.group, stage.label, *layer], ns, DARK.group(stage.group))
        if report.focus == "all":
            root.add([phase, "unattributed"], max(0, totals.unattributed_ns), DARK.dim)
    return root


def text_that_fits(name: str, label: str, width: float) -> str:
    """Choose the longest of a box's label, its name and a layer's bare number that it has room for."""
    for text in (label, name, name.removeprefix("layer ")):
        if (len(text) + 1) * CHARACTER_WIDTH < width:
            return text
    return ""


def boxes(name: str, frame: Frame, x: float, row: int, total_ns: float) -> Iterator[str]:
    """Draw a frame from `x` on, and then all that stands on it."""
    width = frame.ns / total_ns * (WIDTH - 2 * MARGIN)
    y = TITLE_HEIGHT + (LAYER_ROW - row) * ROW_HEIGHT
    name = printable(name)
    label = f"{name} {frame.ns / total_ns:.1%}"
    colour = blend(frame.colour, "#ffffff", LIGHTER_EACH_ROW * max(0, row - GROUP_ROW))
    yield (
        f"<g><title>{escape(label)}, {figure(frame.ns / 1e6, 'ms')}</title>"
        f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{ROW_HEIGHT - 1}" fill="{colour}"/>'
        f'<text x="{x + 4:.2f}" y="{y + 16}">{escape(text_that_fits(name, label, width))}</text></g>\n'
    )
    children = list(frame.children.items())
    if row + 1 in (GROUP_ROW, STAGE_ROW):  # The largest come first. Phases and layers keep their order.
        children.sort(key=lambda item: -item[1].ns)
    for child_name, child in children:
        if child.ns:
            yield from boxes(child_name, child, x, row + 1, total_ns)
            x += child.ns / total_ns * (WIDTH - 2 * MARGIN)


def export(report: Report, recording: Recording) -> Iterator[str]:
    """Give the text of the SVG file, piece by piece."""
    root = frames(report, recording)
    names = [
        f"{report.model.short_name} {report.model.main_type}".strip(),
        report.source.program,
        report.engine_info.title,
    ]
    if report.threads:
        names.append(counted(report.threads, "thread"))
    title = " · ".join(dict.fromkeys(filter(None, names)))
    detail = f"{figure(root.ns / 1e6, 'ms')} of traced steps, focus {report.focus}, on {report.machine.processor}"
    if not root.ns:
        detail = "No stage was timed, so there is nothing to draw."
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'font-family="monospace" font-size="12" fill="{DARK.background}">\n'
        f"<style>g rect {{ stroke: {DARK.background}; stroke-width: 0.3 }} g:hover rect {{ opacity: 0.7 }}</style>\n"
        f'<rect width="100%" height="100%"/>\n'
        f'<text x="{MARGIN}" y="22" font-size="15" fill="{DARK.text}">{escape(printable(title))}</text>\n'
        f'<text x="{MARGIN}" y="40" fill="{DARK.dim}">{escape(printable(detail))}</text>\n'
    )
    if root.ns:
        yield from boxes("all", root, MARGIN, ALL_ROW, root.ns)
    yield "</svg>\n"
