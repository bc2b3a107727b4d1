"""A diff as people read it."""

from engine.analysis.diff import Diff
from llmtop.exports.document import Document, Facts, Lines, Table
from tui.text import figure, number, percent


def interval(ends: tuple[float, float] | None, scale: float = 1, form: str = ".2f") -> str:
    return "n/a" if ends is None else f"{ends[0] * scale:{form}} to {ends[1] * scale:{form}}"


def document(diff: Diff) -> Document:
    figures = [[f.name, figure(f.a), figure(f.b), number(f.b / f.a if f.a and f.b else None, 2)] for f in diff.figures]
    stages = [
        [
            row.name + (f" ({row.phase})" if row.phase != "decode" else ""),
            figure(row.a_ms),
            figure(row.b_ms),
            number(row.ratio, 2),
            interval(row.interval),
            interval(row.share_interval, 100, "+.1f"),
            row.verdict,
        ]
        for row in diff.stages
    ]
    verdict = [
        ("total", diff.verdict),
        ("B ÷ A", f"{diff.ratio:.3f} of the time; 99% interval {interval(diff.interval)}"),
        ("method", f"threshold {diff.threshold * 100:g}%, drift allowance {diff.drift * 100:g}%"),
        *diff.phases.items(),
    ]
    if blamed := [row.name for row in diff.stages if row.verdict == "slower"]:
        verdict.insert(1, ("slower stages", ", ".join(blamed)))
    advice = [
        f"The smallest change that these recordings could show is {percent(diff.smallest_detectable_change)}.",
        "For a finer verdict run both sides in turns: llmtop bench A.gguf B.gguf --fail-on-regression 5",
    ]
    return [
        Table("What differs", ("<setting", "<A", "<B"), [[d.name, d.a, d.b] for d in diff.differences]),
        Table(f"Totals: A on {diff.engines[0]}, B on {diff.engines[1]}", ("<figure", "A", "B", "B ÷ A"), figures),
        Table(
            "Stages of the median step, judged by their change in share",
            ("<stage", "A ms", "B ms", "B ÷ A", "99% interval", "share, points", "<verdict"),
            stages,
        ),
        Facts("Verdict", verdict),
        Lines("", advice * (diff.verdict == "inconclusive")),
    ]
