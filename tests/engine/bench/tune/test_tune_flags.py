"""How tune reads a binary's flags, and which values it tries."""

from types import SimpleNamespace

import pytest

from llmtop.engine.bench.load.traffic import Level
from llmtop.engine.bench.tune import axes
from llmtop.engine.bench.tune.axes import Facts, Skipped
from llmtop.engine.bench.tune.measuring import Goal
from llmtop.engine.bench.tune.usage import Usage, program_words
from llmtop.engine.servers.help_text import parse_help
from llmtop.engine.servers.llama_server import Defaults, Props
from tests.programs import find_llama_cpp


@pytest.fixture(scope="module")
def usage():
    return Usage([find_llama_cpp("llama-server")])


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(axes, "thread_counts", lambda: [4, 0, 3, 2, 4])


def facts(usage, flags="", objective="decode", clients=1, report=None, has_gpu=False):
    goal = Goal(objective, Level(concurrency=clients), clients, prompt_tokens=300, output_tokens=8)
    props = Props("b1", total_slots=1, default_generation_settings=Defaults(n_ctx=4096))
    return Facts(usage, (*usage.program, *flags.split()), goal, props, report, has_gpu)


def report(attention=0.5, device="cpu", findings=(), threads=None, experts=0, allowed_cores=4):
    shares = {"attn_core": attention, "ffn_up": 1 - attention}
    stages = [SimpleNamespace(name=name, share=share, device=device) for name, share in shares.items()]
    return SimpleNamespace(
        measured_phases=lambda: {"decode": SimpleNamespace(stages=stages)},
        findings=[SimpleNamespace(name=name) for name in findings],
        settings=SimpleNamespace(threads=threads, flash_attention=True),
        symptoms=SimpleNamespace(allowed_cores=allowed_cores),
        model=SimpleNamespace(layers=20, experts=experts),
    )


def values(axis):
    return [candidate[axis.flag] for candidate in axis.candidates]


def test_help_tells_values_from_switches():
    flags = parse_help(
        "----- common params -----\n"
        "-fa,   --flash-attn                     enable Flash Attention\n"
        "-Cr,   --cpu-range lo-hi                range of CPUs\n"
        "--spec-type none,draft-simple\n"
        "--draft-max N                           the argument has been removed\n"
    )
    takes_value = {name: flag.takes_value for name, flag in flags.items()}
    assert takes_value == {"-fa": False, "--flash-attn": False, "-Cr": True, "--cpu-range": True, "--spec-type": True}


def test_a_real_binary_has_its_flags_changed_in_any_spelling(usage):
    command = (*usage.program, "--threads", "9", "--cpu-range", "0-1", "--ctx_size", "64", "--metrics")
    assert usage.value_in(command, "-c") == "64"
    changed = usage.changed(command, {"-t": "2", "-c": "128", "--metrics": "off", "--jinja": "on"})
    assert changed[1:] == ("--cpu-range", "0-1", "-t", "2", "-c", "128", "--jinja")


def test_threads_that_the_server_chose_are_not_taken_for_the_cores(usage):
    assert values(axes.threads(facts(usage, report=report(threads=64)))) == ["4", "3", "2"]
    assert values(axes.threads(facts(usage, "-t 4"))) == ["3", "2"]


def test_more_slots_share_the_cache_and_do_not_multiply_it(usage):
    axis = axes.slots(facts(usage, "-np 1", "throughput", clients=4))
    assert axis.candidates == [{"-np": "4", "-kvu": "on"}, {"-np": "2", "-kvu": "on"}]
    assert axes.asked_for(facts(usage), "--parallel", ["3"]).candidates == [{"-np": "3", "-kvu": "on"}]


def test_micro_batches_that_act_alike_are_tried_once(usage):
    assert values(axes.micro_batch(facts(usage, "-ub 8", "prefill"))) == ["512", "256", "128"]


def test_the_profile_rules_flags_out(usage):
    known = facts(usage, report=report(attention=0.01, device="vulkan0"))
    assert axes.flash_attention(known) == Skipped("-fa", "attention takes 1.0% of the time")
    assert axes.threads(known) == Skipped("-t", "the processor's stages take 0.0% of the time")


def test_a_finding_puts_its_flag_first(usage):
    assert axes.in_order(facts(usage, report=report(findings=["cpu_fallback"])))[0] is axes.flash_attention


def test_layers_and_experts_need_a_gpu(usage):
    known = facts(usage, "-ngl 10", report=report(experts=8), has_gpu=True)
    assert values(axes.gpu_layers(known)) == ["21", "18", "15"]
    assert values(axes.experts_on_processor(known)) == ["20", "15", "10", "5", "0"]
    assert isinstance(axes.gpu_layers(known._replace(has_gpu=False)), Skipped)


def test_a_wrappers_flags_are_not_the_servers(usage):
    wrapper = ("nice", "-n", "1")  # To llama-server, -n is the length of an answer.
    command = (*wrapper, *usage.program, "-t", "8")
    launched = Usage(program_words(command))
    assert launched.value_in(command, "-n") is None
    assert launched.changed(command, {"-n": "5", "-t": "1"}) == (*wrapper, *usage.program, "-n", "5", "-t", "1")


def test_threads_stay_within_the_servers_affinity_mask(usage):
    assert values(axes.threads(facts(usage, "-t 8", report=report(allowed_cores=2)))) == ["2", "1"]
