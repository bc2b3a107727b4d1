"""The first screen of a profile: what ran, how fast, whether to trust that, and what to change."""

from llmtop.engine.analysis.report_format import Finding, Phase, Report
from llmtop.engine.analysis.roofline import where_the_rest_goes
from llmtop.engine.analysis.wording import counted
from llmtop.exports.document import Document, Facts
from llmtop.tui.text import figure, parameters, percent, printable, size

# These findings say that the figures themselves are in doubt, so they stand beside the figures.
DOUBTS = ("not_finite", "busy_machine", "paging")
FINDINGS_SHOWN = 3
TEXT_SHOWN = 66  # characters, which with their label fill one line of 80 columns


def speed_of(phase: Phase) -> str:
    """Give a phase's speed, its spread over the runs, and the tokens that it was measured on."""
    if phase.tok_s is None:
        return "n/a"
    spread = ""
    if phase.tok_s_deviation is not None:
        spread = f" (runs: {figure(phase.tok_s_mean)} ± {figure(phase.tok_s_deviation)})"
    positions = f"positions {phase.first_position:,} to {phase.last_position:,}"
    return f"{figure(phase.tok_s, 'tok/s')}{spread}, {counted(phase.tokens, 'token')} at {positions}"


def what_ran(report: Report) -> list[tuple[str, str]]:
    """Describe the model and the engine in a line each."""
    model = report.model
    weights = f"{size(model.weight_bytes)} of {model.main_type}" if model.main_type else size(model.weight_bytes)
    return [
        ("model", f"{model.architecture}, {parameters(model.parameters)} parameters, {weights}"),
        ("engine", f"{report.engine_info.title}, {counted(report.threads, 'thread')}"),
    ]


def speeds(report: Report) -> list[tuple[str, str]]:
    """Give the speeds that were measured, and how near decode comes to this machine's limit."""
    pairs = []
    if report.audio_s:
        pairs.append(("speech", f"real-time factor {figure(report.rtf)} for {figure(report.audio_s, 's')} of audio"))
    if report.decode.tok_s:
        pairs.append(("decode", speed_of(report.decode)))
    if report.prefill.tok_s:
        prefill = f"{figure(report.prefill.tok_s, 'tok/s')}, {counted(report.prefill.tokens, 'token')}"
        if report.ttft_ms:
            prefill += f"; first token after {figure(report.ttft_ms, 'ms')}"
        pairs.append(("prefill", prefill))
    roof = report.roofline
    if roof.efficiency and roof.ceiling_tok_s:
        resource = "arithmetic" if roof.bound == "compute" else "memory"
        ceiling = f"the {figure(roof.ceiling_tok_s, 'tok/s')} that {resource} allows"
        grade = f" (grade {roof.grade})" if roof.grade else ""
        pairs.append(("limit*", f"decode reaches {percent(roof.efficiency)} of {ceiling}{grade}"))
    if rest := where_the_rest_goes(roof):
        pairs.append(("", rest))
    return pairs


def start_of(text: str) -> str:
    """Cut generated text to one line."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= TEXT_SHOWN else f"{line[: TEXT_SHOWN - 1]}…"


def spelled_out(finding: Finding) -> str:
    """Give a finding with its evidence and its advice."""
    return f"{finding.summary} {finding.evidence} {finding.advice}"


def findings(report: Report, *, full: bool) -> Facts:
    """List the findings that are no warnings. The summary has room for the weightiest few."""
    found = [finding for finding in report.findings if finding.name not in DOUBTS]
    shown = found if full else found[:FINDINGS_SHOWN]
    title = "Findings"
    if len(shown) < len(found):
        title += f" ({len(shown)} of {len(found)}; --full gives all)"
    return Facts(title, [(f"{rank}.", spelled_out(finding)) for rank, finding in enumerate(shown, 1)])


def summary(report: Report, *, full: bool = False) -> Document:
    """Lay out the answer of a profile. `full` lists every finding."""
    pairs = [*what_ran(report), *speeds(report)]
    pairs += [("warning", spelled_out(finding)) for finding in report.findings if finding.name in DOUBTS]
    pairs += [("note", note) for note in (*report.notes, report.roofline.note) if note]
    if text := start_of(report.text):
        pairs.append(("text", text))
    return [Facts(report.model.short_name, pairs), findings(report, full=full)]
