"""The course of a search: a pass over the flags, a second look if no gain is clear, and the proof of the winner."""

from collections.abc import Iterator, Sequence

from llmtop.engine.bench.tune.plan import TuningPlan
from llmtop.engine.bench.tune.proof import Proof
from llmtop.engine.bench.tune.runner import TrialRunner
from llmtop.engine.bench.tune.second_look import CLEAR_LEAD, Candidate, look_again
from llmtop.engine.bench.tune.sweep import Sweep
from llmtop.engine.bench.tune.trials import Trials
from llmtop.engine.bench.tune.tuning_format import Tuning
from llmtop.engine.bench.tune.verdict import result_of
from llmtop.engine.common.progress import Progress

MOST_PROOFS = 2  # Each claims a false gain with a chance of at most 0.5%, which is one side of its interval.


def proofs_to_run(trials: Trials, candidates: Sequence[Candidate]) -> Iterator[Proof]:
    """Yield the proof of the winner. If that fails, the winner may have hidden a real gain, so look for another."""
    evidence = trials.evidence
    original = trials.original
    if not evidence.has(original):  # There is nothing to compare with.
        return
    for _ in range(MOST_PROOFS):
        if not evidence.beats(trials.best, original, errors=CLEAR_LEAD):
            look_again(trials, candidates, may_have_stalled=True)
        if trials.best == original:
            return
        proof = Proof(trials.runner, trials.changes)
        yield proof
        if proof.holds():
            return
        if not evidence.keeps_limits(original):  # The winner was chosen for its latency, and not by noise.
            return
        trials.start_over()
        if not trials.has_time_for(1):
            return


def tune(plan: TuningPlan, progress: Progress) -> Tuning:
    """Search within the budget. Ctrl-C keeps the trials so far."""
    trials = Trials(TrialRunner(plan, progress))
    sweep = Sweep(trials)
    proofs = []
    try:
        sweep.run()
        for proof in proofs_to_run(trials, sweep.candidates):
            proofs.append(proof)
            proof.run()
    except KeyboardInterrupt:
        return result_of(trials, proofs, sweep.skipped, interrupted=True)
    return result_of(trials, proofs, sweep.skipped, interrupted=False)
