"""Findings that explain a server's time for generating."""

from llmtop.engine.analysis.findings.case import Case
from llmtop.engine.analysis.findings.remedies import flag_value, spelled
from llmtop.engine.analysis.report_format import Finding, Report

SORT_NS = 100  # at most, for each token of the vocabulary
TELLING_SHARE = 0.1  # of a token's time
LEAST_DRAFTS = 10
LEAST_GAIN_OF_A_DRAFT = 0.25  # accepted tokens; below it, no draft is cheap enough
LEAST_DRAFT_LOSS = 0.05  # of a token's time
LONG_DRAFT_TOKENS = 2  # from which checking a draft costs clearly more than a pass of one token
SLOW_SAMPLE_MS = 0.5  # In a tiny model, even quick sampling is a large share of a token.
LEAST_HEAVY_SAMPLING_SHARE = 0.5  # of the requests
TYPE_FLAGS = ("--spec-type", "LLAMA_ARG_SPEC_TYPE")
DRAFT_FLAGS = ("-md", "--model-draft", "--spec-draft-model", "LLAMA_ARG_MODEL_DRAFT", "LLAMA_ARG_SPEC_DRAFT_MODEL")


def generating_s(case: Case) -> float:
    return case.ledger.of("decode") or case.computing_s


def could_sampling_tell(report: Report) -> bool:
    """Where a token takes long, even a sort of the whole vocabulary is a small part of it."""
    if not report.model.vocabulary or not report.decode.tok_s:
        return True
    return report.model.vocabulary * SORT_NS / 1e9 * report.decode.tok_s >= TELLING_SHARE


def slow_sampling(case: Case) -> Finding | None:
    """Find expensive sampling, from its measured time or else from the settings that clients send."""
    report, symptoms, _ = case
    remedy = case.remedy("sampling")
    if flag_value(report, "--top-k", "LLAMA_ARG_TOP_K"):
        remedy = remedy._replace(advice=f"Start it with --top-k 40. {remedy.advice}", flags={"--top-k": "40"})
    sampling = next((row for row in report.stages if row.name == "sample"), None)
    if sampling and sampling.share >= TELLING_SHARE and (sampling.ms_per_token or 0) >= SLOW_SAMPLE_MS:
        gain = sampling.share
        summary = "The sampler's settings make each token expensive."
        evidence = f"Choosing a token takes {sampling.ms_per_token:.1f} ms, {sampling.share:.0%} of its time."
    elif symptoms.heavy_sampling_share >= LEAST_HEAVY_SAMPLING_SHARE and could_sampling_tell(report):
        gain = 0.15
        summary = "The sampler's settings may make each token expensive."
        evidence = (
            f"{symptoms.heavy_sampling_share:.0%} of the requests ask for {', '.join(symptoms.heavy_sampling)}, which "
            "goes through the whole vocabulary for each token. Only `llmtop run` can measure what that costs."
        )
    else:
        return None
    return case.finding("slow_sampling", gain * generating_s(case), summary, evidence, remedy)


def draft_loss(case: Case) -> Finding | None:
    """Find speculative decoding whose accepted tokens do not pay for its drafts."""
    report, symptoms, _ = case
    drafted = symptoms.drafted_tokens
    accepted = symptoms.accepted_tokens
    if symptoms.drafts < LEAST_DRAFTS or not drafted:
        return None
    gained = accepted / symptoms.drafts
    drafting = sum(row.share for row in report.stages if row.name == "draft")
    evidence = f"{accepted:,} of {drafted:,} drafted tokens were accepted, {gained:.2f} for each draft."
    # Without drafts, each token would take a pass of its own, which is no slower than one that checks a draft.
    least_loss = 1 - (1 - drafting) * (1 + gained)
    if drafting and least_loss >= LEAST_DRAFT_LOSS:
        gain = least_loss
        evidence += (
            f" Drafting takes {drafting:.0%} of the time, so tokens would take at least {gain:.0%} less without."
        )
    elif gained < LEAST_GAIN_OF_A_DRAFT and drafted / symptoms.drafts >= LONG_DRAFT_TOKENS:
        gain = 0.5
        evidence += f" So a pass computes {1 + drafted / symptoms.drafts:.1f} tokens, and keeps {1 + gained:.1f}."
    else:
        return None
    flag = spelled(report, "--spec-draft-n-max", "--draft-max") or "draft"
    given = [name for name in (*DRAFT_FLAGS, *TYPE_FLAGS) if name in report.flags]
    source = "the draft model (-md)" if set(given) - set(TYPE_FLAGS) else "speculative decoding"
    remedy = case.remedy("drafts", source=source, flag=flag)._replace(flags=dict.fromkeys(given))
    return case.finding("draft_loss", gain * generating_s(case), "Drafts cost more than they save.", evidence, remedy)


RULES = (slow_sampling, draft_loss)
