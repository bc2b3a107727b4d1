"""A flame graph in one SVG file with no script: phase, group, stage, layer. Width is time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape

from engine.analysis.focus import in_focus
from engine.analysis.report import Analysis, main_stretch
from engine.analysis.results import Report
from engine.records.recording import Recording
from tui.palette import DARK, blend
from tui.text import counted, figure, printable

WIDTH, MARGIN, ROW, TOP, CHARACTER = 1400, 10, 24, 52, 7.3  # pixels


@dataclass
class Frame:
    colour: str
    ns: float = 0.0
    children: dict[str, "Frame"] = field(default_factory=dict)

    def add(self, path: list[str], ns: float, colour: str) -> None:
        self.ns += ns
        if path:
            self.children.setdefault(path[0], Frame(colour)).add(path[1:], ns, colour)


def frames(report: Report, recording: Recording) -> Frame:
    header, steps, _ = main_stretch(recording)
    root = Frame(DARK.dim)
    for phase, totals in Analysis(header, steps).totals.items():
        root.add([phase], 0, DARK.accent)
        for stage, ns in zip(header.stages, totals.ns.tolist(), strict=True):
            if ns and in_focus(stage, report.focus):
                layer = [] if stage.layer is None else [f"layer {stage.layer}"]
                root.add([phase, stage.group, stage.label, *layer], ns, DARK.group(stage.group))
        if report.focus == "all":
            root.add([phase, "unattributed"], max(0, totals.unattributed_ns), DARK.dim)
    return root


def boxes(name: str, frame: Frame, x: float, depth: int, total_ns: float) -> Iterator[str]:
    width = frame.ns / total_ns * (WIDTH - 2 * MARGIN)
    y = TOP + (4 - depth) * ROW
    name = printable(name)
    label = f"{name} {frame.ns / total_ns:.1%}"
    shown = next(
        (text for text in (label, name, name.removeprefix("layer ")) if (len(text) + 1) * CHARACTER < width), ""
    )
    yield (
        f"<g><title>{escape(label)}, {figure(frame.ns / 1e6, 'ms')}</title>"
        f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" '
        f'height="{ROW - 1}" fill="{blend(frame.colour, "#ffffff", 0.1 * max(0, depth - 2))}"/>'
        f'<text x="{x + 4:.2f}" y="{y + 16}">{escape(shown)}</text></g>\n'
    )
    for child_name, child in sorted(frame.children.items(), key=lambda item: -item[1].ns * (depth in (1, 2))):
        if child.ns:
            yield from boxes(child_name, child, x, depth + 1, total_ns)
            x += child.ns / total_ns * (WIDTH - 2 * MARGIN)


def export(report: Report, recording: Recording) -> Iterator[str]:
    root, height = frames(report, recording), TOP + 5 * ROW + MARGIN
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
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'font-family="monospace" font-size="12" fill="{DARK.background}">\n'
        f"<style>g rect {{ stroke: {DARK.background}; stroke-width: 0.3 }} g:hover rect {{ opacity: 0.7 }}</style>\n"
        f'<rect width="100%" height="100%"/>\n'
        f'<text x="{MARGIN}" y="22" font-size="15" fill="{DARK.text}">{escape(printable(title))}</text>\n'
        f'<text x="{MARGIN}" y="40" fill="{DARK.dim}">{escape(printable(detail))}</text>\n'
    )
    if root.ns:
        yield from boxes("all", root, MARGIN, 0, root.ns)
    yield "</svg>\n"
