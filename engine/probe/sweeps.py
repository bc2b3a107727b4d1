"""Tells the settings of a llama-bench sweep apart.

llama-bench gives each test a context of its own. For each setting it runs the prompt tests, and then the generation
tests. Many settings, such as --poll, show nowhere in a graph. So no two tests share their figures, except that a
generation test joins the prompt test just before it.
"""

import re

from llmtop.engine.common.settings import Settings
from llmtop.engine.ggml.placement import PROCESSOR
from llmtop.engine.probe.batches import Batch
from llmtop.engine.probe.graphs import KnownGraph
from llmtop.engine.records.descriptions import Placement
from llmtop.engine.records.steps import Step
from llmtop.engine.servers.commands import CommandLine

SEVERAL_VALUES = re.compile(r".*,.*|\d+-\d+.*")  # a list or a range


class Sweep:
    """Follows llama-bench from one test to the next."""

    def __init__(self, command: CommandLine) -> None:
        self.has_generation_tests = command.value("-n", "--n-gen") != "0"
        self.setting = 0
        self.has_generated = False  # under this setting

    def begin_test(self, batch: Batch) -> int:
        """Give the number of the setting of the test that begins with this batch."""
        is_generation_test = self.has_generation_tests and batch.tokens == 1
        if self.has_generated or not is_generation_test:
            self.setting += 1
            self.has_generated = False
        return self.setting

    def note(self, step: Step) -> None:
        self.has_generated = self.has_generated or step.phase == "decode"


def flags_of_test(
    command: CommandLine, graph: KnownGraph, settings: Settings, placements: list[Placement]
) -> dict[str, str]:
    """Put the value that a test is seen to run with in the place of each list of values."""
    offloaded = sum(len(each.layers) + each.has_head for each in placements if each.device != PROCESSOR)
    seen = {
        ("-t", "--threads"): settings.threads,
        ("-ub", "--ubatch-size"): settings.batch,
        ("-ngl", "--n-gpu-layers"): offloaded,
        ("-fa", "--flash-attn"): int(graph.uses_flash_attention),
        ("-ctk", "--cache-type-k"): graph.cache_type,
    }
    flags = dict(command.flags)
    for names, value in seen.items():
        for name in names:
            if value is not None and SEVERAL_VALUES.fullmatch(flags.get(name, "")):
                flags[name] = str(value)
    return flags
