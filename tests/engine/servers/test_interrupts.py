"""Ctrl-C strands no program, even if it arrives while the program is being started."""

import math
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest

import llmtop
from llmtop.engine.bench.tune.server import trial_server

SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


@pytest.fixture
def sleepers(monkeypatch):
    """Lists the sleepers that are started. Ctrl-C arrives once one runs, and before its `Popen` has returned."""
    started = []

    class Interrupted(subprocess.Popen):
        def __init__(self, words, **options):
            super().__init__(words, **options)
            if list(words[: len(SLEEPER)]) == SLEEPER:
                started.append(self)
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "Popen", Interrupted)
    yield started
    for process in started:
        process.kill()


def test_a_trial_that_is_interrupted_as_it_starts_is_ended(sleepers):
    usage = Mock(without=lambda command, *_flags: command)
    with pytest.raises(KeyboardInterrupt), trial_server(usage, SLEEPER, deadline=math.inf):
        pass
    assert [process.poll() for process in sleepers] == [-signal.SIGKILL]


def test_a_watched_program_that_is_interrupted_as_it_starts_is_ended(sleepers):
    with pytest.raises(KeyboardInterrupt):
        llmtop.run(SLEEPER)
    assert [process.poll() for process in sleepers] == [-signal.SIGTERM]
