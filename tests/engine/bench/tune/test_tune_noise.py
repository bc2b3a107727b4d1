"""Noise must neither hide a real gain nor fake one. The server, its noise and its clock are simulated."""

import math
from collections import Counter

import pytest

from llmtop.engine.bench.tune import trials
from llmtop.engine.bench.tune.server import TooSlow
from llmtop.exports.plain import as_text
from llmtop.exports.tune import document
from tests.simulated_tuning import COMMAND, Noise, tune

FOUR_SLOTS = {"-np": "4", "-c": "2048"}
QUEUE = {"command": (*COMMAND, "-np", "1"), "clients": 4, "findings": ["queueing"]}
LOSSES = {"-t 4": 0.7, "-t 2": 0.4, "-fa": 0.8, "-np 2": 0.8}


@pytest.fixture(autouse=True)
def no_masking(monkeypatch):
    """Looking for keys in each trial's command would take most of these tests' time."""
    monkeypatch.setattr(trials, "masked", list)


def server(factors, disturbed=None):
    """Gives a server at 10 tok/s, on which each flag has a factor.

    `disturbed` has further factors for single runs. Its keys are the end of a command and the number of its run.
    """
    runs = Counter()

    def speed_of(line):
        runs[line] += 1
        speed = 10 * math.prod(factor for flag, factor in (LOSSES | factors).items() if flag in line)
        for (ending, number), factor in (disturbed or {}).items():
            if line.endswith(ending) and runs[line] == number:
                if factor is TooSlow:
                    raise TooSlow
                speed *= factor
        return speed

    return speed_of


@pytest.mark.parametrize(
    "disturbed",
    [
        pytest.param({("-c 2048", 1): 0.5}, id="the candidate stalls"),
        pytest.param({("-c 2048", 1): 0.5, ("-c 2048", 2): 0.75}, id="it is unlucky twice"),
        pytest.param({("-c 2048", 1): TooSlow}, id="it runs out of time"),
        pytest.param({("-np 1", 1): 2}, id="the baseline is lucky"),
        pytest.param({("-c 2048", 3): 0.3}, id="the proof has a stall"),
        pytest.param({("-c 2048", 2): 0.7, ("-c 2048", 3): 0.7, ("-c 2048", 4): 0.75}, id="the proof begins badly"),
    ],
)
def test_a_change_that_a_finding_points_to_survives_bad_luck(disturbed):
    result = tune(server({"-np 4": 1.4}, disturbed), **QUEUE)
    assert result.changes == FOUR_SLOTS


def test_drift_after_the_first_trial_hides_no_gain():
    result = tune(server({"-fa": 1.2}), noise=lambda now: 1 if now < 1 else 0.75)
    assert result.changes == {"-fa": "on"}
    assert result.gain.ratio == pytest.approx(1.2)
    assert "-fa on, again" in as_text(document(result), to_terminal=False)


def test_a_finding_is_followed_up_although_another_flag_gains():
    result = tune(server({"-np 4": 1.4, "-t 2": 2}, {("-c 2048", 1): 0.5}), **QUEUE)
    assert result.changes == FOUR_SLOTS | {"-t": "2"}


def test_a_lucky_loser_hides_no_gain():
    result = tune(server({"-fa": 1.2}, {("-t 4", 1): 2.5}))
    assert result.changes == {"-fa": "on"}
    assert result.notes == ["The search favoured -t 4, but fresh runs did not prove a gain."]


def test_a_lucky_loser_does_not_ride_along_with_a_real_gain():
    result = tune(server({"-t 4": 3, "-fa": 0.9}, {("-fa", 1): 1.2}))
    assert result.changes == {"-t": "4"}


def test_a_lucky_loser_that_is_very_slow_leaves_time_for_the_others():
    speed_of = server({"-t 2": 0.2, "-fa": 1.3}, {("-t 2", 1): 7})
    seconds = iter([2])  # Only its lucky trial is quick, so -fa runs out of time on top of it.
    result = tune(speed_of, budget=110, seconds_of=lambda line: next(seconds, 14) if "-t 2" in line else 2)
    assert result.trials[3].error == str(TooSlow())
    assert result.changes == {"-fa": "on"}


def test_too_few_slots_are_followed_up_without_a_finding():
    speed_of = server({"-np 4": 1.4, "-t 2": 2}, {("-c 2048", 1): 0.5})
    result = tune(speed_of, command=QUEUE["command"], clients=4, objective="throughput")
    assert result.changes == FOUR_SLOTS | {"-t": "2"}


def test_one_run_over_the_latency_limit_hides_no_gain():
    result = tune(server({"-np 4": 1.4}, {("-c 2048", 1): 0.6}), slowest=9, **QUEUE)
    assert result.changes == FOUR_SLOTS


@pytest.mark.parametrize("ending", ["-fa", "-t 16"])
def test_a_stall_on_either_side_is_left_out_of_the_proof(ending):
    result = tune(server({"-fa": 1.4}, {(ending, 3): 0.5}))
    assert result.gain.ratio == pytest.approx(1.4)
    assert result.notes == ["The proof leaves out 1 pair in which a run was far from its command's usual speed."]


def test_a_winner_that_stalls_every_other_run_is_not_excused():
    result = tune(server({"-fa": 1.3}, {("-fa", number): 0.5 for number in range(2, 100, 2)}))
    assert result.verdict == "no change"


def test_a_clear_gain_needs_no_second_look():
    result = tune(server({"-t 4": 3, "-t 2": 2}), findings=["too_many_threads"])
    assert [trial.changes for trial in result.trials] == [{}, {"-t": "4"}, {"-t": "2"}, {"-fa": "on"}]
    assert result.seconds == 2 * (4 + 6)


def test_clear_losses_on_a_quiet_machine_cost_one_repeat():
    result = tune(server({}))
    assert [trial.changes for trial in result.trials] == [{}, {"-t": "4"}, {"-t": "2"}, {"-fa": "on"}, {}]


def gains_on_a_noisy_machine(factors, searches):
    results = [tune(server(factors), noise=Noise(seed, scatter=0.1), **QUEUE) for seed in range(searches)]
    return [result.changes for result in results if result.verdict == "faster"]


def test_a_noisy_machine_gives_the_real_gain():
    assert sum(changes.get("-np") == "4" for changes in gains_on_a_noisy_machine({"-np 4": 1.3}, 20)) >= 18


def test_at_most_one_search_in_a_hundred_claims_a_gain_among_equal_commands():
    assert len(gains_on_a_noisy_machine(dict.fromkeys(LOSSES, 1), 100)) <= 1


@pytest.mark.parametrize("budget", [10, 25, 45, 70])
def test_second_looks_keep_the_budget(budget):
    ties = server(dict.fromkeys(LOSSES, 1))
    for seed in range(5):
        assert tune(ties, noise=Noise(seed, scatter=0.15), budget=budget, **QUEUE).seconds <= budget
