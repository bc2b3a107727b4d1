"""The course of a search: a pass over the flags, a second look if no gain is clear, and the proof of the winner."""

from collections.abc import Iterator, Sequence

from engine.bench.tune.plan import Plan
from engine.bench.tune.proof import Proof
from engine.bench.tune.results import Tuning
from engine.bench.tune.runner import Runner
from engine.bench.tune.second_look import CLEAR_LEAD, Candidate, look_again
from engine.bench.tune.sweep import Sweep
from engine.bench.tune.trials import Trials
from engine.bench.tune.verdict import result_of
from engine.progress import Progress

MOST_PROOFS = 2  # Each is one more chance of a false claim.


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


def tune(plan: Plan, progress: Progress) -> Tuning:
    """Search within the budget. Ctrl-C keeps the trials so far."""
    trials = Trials(Runner(plan, progress))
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
