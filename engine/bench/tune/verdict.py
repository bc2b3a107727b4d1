"""Turns the trials and the proofs of a search into its result, and explains a verdict of "no change"."""

import statistics
from collections.abc import Sequence

from llmtop.engine.adapters.llama_server import REMEDIES
from llmtop.engine.analysis.wording import counted
from llmtop.engine.bench.tune.price import prices_of
from llmtop.engine.bench.tune.proof import FEWEST_PAIRS, Proof
from llmtop.engine.bench.tune.trials import Trials
from llmtop.engine.bench.tune.tuning_format import Gain, Measured, Tuning, described, masked
from llmtop.engine.machine.facts import this_machine


def why_not_recommended(proof: Proof) -> str:
    """Explain a winner of the search whose proof does not hold."""
    evidence = proof.runner.evidence
    changes = described(proof.changes)
    if proof.same_answers is False:
        return f"With {changes} the answers differ from your command's, so that is not recommended."
    if not evidence.keeps_limits(proof.winner):
        if evidence.keeps_limits(proof.original):
            return f"The search favoured {changes}, but fresh runs broke the latency limit."
        return "No command that was tried keeps the latency limit."
    if not evidence.keeps_limits(proof.original):
        return f"Your command breaks the latency limit. With {changes} it was kept, at no proven gain in speed."
    if proof.pairs < FEWEST_PAIRS:
        return f"The search favoured {changes}, but ended before it could prove a gain."
    return f"The search favoured {changes}, but fresh runs did not prove a gain."


def why_unfinished(trials: Trials) -> list[str]:
    """Explain a search that came to no proof, unless it simply found nothing better."""
    evidence = trials.evidence
    changes = described(trials.changes)
    if evidence.has(trials.best) and not evidence.keeps_limits(trials.best):
        return ["No command that was tried keeps the latency limit."]
    if trials.answered_nothing and changes:
        return [f"Your command failed every request. With {changes} the server answers. Tune again from there."]
    if trials.rows and not trials.answered_nothing and not evidence.has(trials.original):
        found = f"With {changes} it did. Tune again from there, or give" if changes else "Give"
        return [f"Your command did not finish the load in time. {found} a lighter load or a larger --budget."]
    if changes:
        return [f"The search favoured {changes}, but ended before it could prove a gain."]
    return []


def notes_on(trials: Trials, proofs: Sequence[Proof]) -> list[str]:
    """Give what must be known beside the verdict."""
    notes = [] if proofs else why_unfinished(trials)
    for proof in proofs:
        if proof.error:
            notes.append(f"The comparison with your command stopped early, because {proof.error}.")
        if not proof.holds():
            notes.append(why_not_recommended(proof))
    if proofs and (left_out := len(proofs[-1].all_pairs) - proofs[-1].pairs):
        pairs = counted(left_out, "pair")
        notes.append(f"The proof leaves out {pairs} in which a run was far from its command's usual speed.")
    output_tokens = trials.runner.meter.goal.output_tokens
    if output_tokens < trials.runner.plan.goal.output_tokens:
        notes.append(f"To fit the budget, every answer was cut to {output_tokens} tokens.")
    if shape := trials.runner.plan.goal.shape:
        notes += shape.notes
    return list(dict.fromkeys(notes))


def result_of(trials: Trials, proofs: Sequence[Proof], skipped: dict[str, str], *, interrupted: bool) -> Tuning:
    """Give the outcome so far. The last proof gives the gain, and its winner is recommended only if it holds."""
    runner = trials.runner
    goal = runner.meter.goal
    proof = proofs[-1] if proofs else None
    gain = proof.gain if proof else Gain()
    speed = trials.evidence.speed(trials.original) if trials.evidence.has(trials.original) else None
    if gain.baseline_samples:  # These ran without the probe, beside the winner's.
        speed = statistics.geometric_mean(gain.baseline_samples)
    baseline = Measured(command=masked(trials.original), value=speed)
    tuning = Tuning(
        objective=goal.objective,
        output_tokens=None if goal.jobs or goal.shape else goal.output_tokens,
        verdict="no change",
        baseline=baseline,
        best=baseline,
        gain=gain,
        trials=trials.rows,
        same_answers=proof.same_answers if proof else None,
        findings=runner.report.findings if runner.report else [],
        skipped=skipped,
        machine=this_machine(),
        seconds=runner.elapsed_s,
        notes=notes_on(trials, proofs),
        interrupted=interrupted,
    )
    if proof and proof.holds():
        tuning.verdict = "faster"
        tuning.best = Measured(command=masked(proof.winner), value=statistics.geometric_mean(gain.winner_samples))
        tuning.changes = proof.changes
        tuning.prices = prices_of(runner.price_samples[proof.original], runner.price_samples[proof.winner])
        tuning.cold_prompt_tokens = runner.cold_prompt_tokens
        if "--cache-reuse" in proof.changes:
            tuning.notes.append(f"With --cache-reuse: {REMEDIES['edited'].price}")
    return tuning
