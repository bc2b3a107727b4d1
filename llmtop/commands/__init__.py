"""The commands, with a file for each. The other files hold what several share, and the parts of `bench`.

A command imports the engine only when it runs, so that --help is quick.
"""

from llmtop.commands.attach import attach
from llmtop.commands.bench import bench
from llmtop.commands.diff import diff
from llmtop.commands.history import history
from llmtop.commands.info import info
from llmtop.commands.live import live, replay
from llmtop.commands.logits import logits, tokenize
from llmtop.commands.micro import micro
from llmtop.commands.monitor import monitor
from llmtop.commands.profile import profile
from llmtop.commands.run import run
from llmtop.commands.tune import tune
from llmtop.commands.verify import verify

COMMANDS = [
    live,
    attach,
    run,
    monitor,
    history,
    replay,
    profile,
    diff,
    bench,
    tune,
    micro,
    logits,
    tokenize,
    verify,
    info,
]
