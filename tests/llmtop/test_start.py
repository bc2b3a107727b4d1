import subprocess
import sys

import pytest

UNTIL_THE_WORKER_STARTS = """
import subprocess, sys
from llmtop import cli

def tell_imports(*_, **__):
    print(*sorted({"numpy", "textual"} & sys.modules.keys()), "started")
    sys.exit()

subprocess.Popen = tell_imports
sys.modules["llmtop.commands.live"].wants_dashboard = lambda output: True
cli.main()
"""


@pytest.mark.parametrize("words", [["model.gguf"], ["demo"], ["profile", "model.gguf"]])
def test_the_worker_starts_before_the_slow_imports(words):
    command = [sys.executable, "-c", UNTIL_THE_WORKER_STARTS, *words]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "started\n"
