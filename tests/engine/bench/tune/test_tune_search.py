"""The search and its verdict, on a server whose speeds are given and whose time is counted."""

import itertools
import shlex

import pytest

from llmtop.engine.bench.tune.answers import are_the_same
from llmtop.engine.bench.tune.server import TooSlow, TrialFailed
from llmtop.engine.common.errors import InputError
from llmtop.exports.plain import as_markdown, as_text
from llmtop.exports.tune import document
from tests.simulated_tuning import ANSWER, COMMAND, tune


def best_at_two_threads(line):
    return 30 if "-t 2" in line else 10


def failing(where, error):
    def speed_of(line):
        if where in line:
            raise error
        return best_at_two_threads(line)

    return speed_of


def test_a_clear_gain_is_proven_by_the_fewest_pairs():
    result = tune(best_at_two_threads)
    assert result.verdict == "faster"
    assert result.best.command == ["server", "-c", "512", "-t", "2"]
    assert result.gain.ratio == pytest.approx(3)
    assert result.gain.winner_samples == [30, 30, 30]
    assert [trial.changes for trial in result.trials] == [{}, {"-t": "4"}, {"-t": "2"}, {"-fa": "on"}]


def test_a_lucky_trial_gives_no_change():
    speeds = itertools.chain([10, 20], itertools.repeat(10))
    result = tune(lambda _: next(speeds))
    assert result.verdict == "no change"
    assert result.best.command == list(COMMAND)
    assert result.notes == ["The search favoured -t 4, but fresh runs did not prove a gain."]


def test_other_answers_give_no_change():
    result = tune(best_at_two_threads, answer_of=lambda line: {3: -0.1} if "-t 2" in line else ANSWER)
    assert (result.verdict, result.same_answers, result.best.command) == ("no change", False, list(COMMAND))


def test_answers_may_differ_by_rounding():
    assert are_the_same([{1: -0.7, 2: -0.8}], [{1: -0.8, 2: -0.7}])
    assert not are_the_same([{1: -0.1, 2: -3.0}], [{1: -3.0, 2: -0.1}])
    assert not are_the_same([{}], [ANSWER])


def test_a_crash_is_a_result():
    result = tune(failing("-t 4", TrialFailed("it ended with SIGSEGV")))
    assert result.trials[1].error == "it ended with SIGSEGV"
    assert result.changes == {"-t": "2"}


def test_ctrl_c_keeps_the_trials():
    result = tune(failing("-fa", KeyboardInterrupt()))
    assert result.interrupted
    assert [trial.value for trial in result.trials] == [10, 10, 30]
    assert result.verdict == "no change"


def test_a_start_that_is_too_slow_ends_in_advice():
    result = tune(failing("-t 16", TooSlow()))
    assert result.verdict == "no change"
    assert "With -t 2 it did." in as_text(document(result), to_terminal=False)


@pytest.mark.parametrize("budget", [5, 9, 14, 20])
def test_the_budget_is_kept(budget):
    assert tune(best_at_two_threads, budget=budget).seconds <= budget


def test_a_limit_that_nothing_keeps_gives_no_change():
    result = tune(best_at_two_threads, slowest=50)
    assert (result.verdict, result.notes) == ("no change", ["No command that was tried keeps the latency limit."])


def test_try_adds_an_axis_and_keep_fixes_one():
    result = tune(lambda line: 20 if "q8_0" in line else 10, tried={"-ctk": ["q8_0"]}, kept=["--threads"])
    assert result.best.command == [*COMMAND, "-ctk", "q8_0"]
    assert all("16" in trial.command for trial in result.trials)


def test_a_smaller_context_is_refused():
    result = tune(lambda line: 20 if "-c 256" in line else 10, tried={"-c": ["256"]})
    assert result.trials[1].error == "each request would get a context of 256, and not 512"


@pytest.mark.parametrize("tried", [{"--none": ["1"]}, {"--port": ["1"]}, {"-fa": ["auto"]}, {"-t": ["1"]}])
def test_a_try_that_could_have_no_effect_is_refused(tried):
    with pytest.raises(InputError, match=next(iter(tried))):
        tune(best_at_two_threads, tried=tried, kept=["--threads"])


def test_the_command_can_be_pasted():
    words = (*COMMAND, "-m", "two  spaces_*/" + "long " * 60, "--chat-template", "chatml", "--api-key")
    parts = document(tune(lambda _: 10, command=(*words, "abc")))
    line = shlex.join([*words, "***"])
    assert line in as_text(parts, to_terminal=False).splitlines()
    assert f"    {line}" in "".join(as_markdown(parts)).splitlines()
