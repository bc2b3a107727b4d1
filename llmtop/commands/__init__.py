"""One file for each command. They import the engine only when they run, so that --help is quick."""

from llmtop.commands.attach import attach
from llmtop.commands.bench import bench
from llmtop.commands.diff import diff
from llmtop.commands.info import info
from llmtop.commands.live import live, replay
from llmtop.commands.logits import logits, tokenize
from llmtop.commands.micro import micro
from llmtop.commands.profile import profile
from llmtop.commands.run import run
from llmtop.commands.tune import tune
from llmtop.commands.verify import verify

COMMANDS = [live, attach, run, replay, profile, diff, bench, tune, micro, logits, tokenize, verify, info]
