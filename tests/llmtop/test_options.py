"""Option groups, on the real commands and on a command that wraps another program's command line."""

import json
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from llmtop import cli
from llmtop.commands.reporting import print_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Load, Sampling, Settings
from llmtop.options.groups import Gates, Looks, gate_options, looks_options, report_output_options, run_options
from llmtop.options.table import MEASUREMENT, OPTIONS, declare, select
from llmtop.options.values import ListOf
from llmtop.output.destination import Output
from llmtop.requests import parse_run_options
from tests.helpers import refusal
from tests.synthetic import recording, save


def parse(line, *decorators):
    def command(**arguments):
        return arguments

    for decorator in (click.argument("program", nargs=-1), *decorators):
        command = decorator(command)
    return click.command()(command).main(line.split(), standalone_mode=False)


@pytest.mark.parametrize("order", [1, -1])
def test_groups_arrive_as_structs_in_any_order_and_leave_the_wrapped_command_alone(order):
    groups = [declare(select("record")), gate_options, looks_options, report_output_options][::order]
    line = "--assert-p99 0 -o out.svg --theme light --record ~/r.json -- llama-server --prompt 5 -o x --theme y"
    assert parse(line, *groups) == {
        "gates": Gates({"p99": 0}),
        "output": Output(path=Path("out.svg"), format="flamegraph", is_chosen=True),
        "looks": Looks(theme="light"),
        "record": Path.home() / "r.json",
        "program": ("llama-server", "--prompt", "5", "-o", "x", "--theme", "y"),
    }


def test_run_options_are_sorted_into_settings_and_load():
    run = parse("-fa off -t 3 -n 0 --temp 0.5 --raw -p hi", run_options(*MEASUREMENT))["run"]
    assert run.settings == Settings(threads=3, flash_attention=False)
    assert run.load == Load(prompt="hi", tokens=0, raw=True, sampling=Sampling(temperature=0.5))
    assert run.flags == ("--flash-attn", "--threads", "--tokens", "--temperature", "--raw", "--prompt")


@pytest.mark.parametrize(
    ("line", "prompt"),
    [("--prompt 512", "512"), ("--prompt=512", "512"), ("-p a --prompt b", "b"), ("--prompt b -p a", "a")],
)
def test_the_prompt_has_two_spellings(line, prompt):
    assert parse(line, run_options(*MEASUREMENT))["run"].load.prompt == prompt


@pytest.mark.parametrize("line", ["-p 512", "-p 512 -- llama-server --prompt x", "-p 512 --audio --prompt"])
def test_a_length_after_p_is_refused_whatever_other_words_look_like(line):
    with pytest.raises(InputError, match="--prompt-tokens 512"):
        parse(line, run_options(*MEASUREMENT))


def test_any_recording_can_be_reported_and_gated(tmp_path, capsys):
    output = Output(path=tmp_path / "report.json", format="json")
    assert print_report(recording(), output, Gates({"p99": 9})).passed is False
    assert json.loads(output.path.read_text())["decode"]["tok_s"] == pytest.approx(100)
    assert capsys.readouterr().err == "llmtop: p99: expected <= 9 ms, actual 10: FAIL\n"
    assert print_report(recording(), output, Gates({"p99": 11})).passed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("replay RUN --speed 2", "--speed is for the dashboard"),
        ("RUN --theme dark", "--theme is for the dashboard"),
        ("RUN --warmup 1", "--warmup cannot change a recording"),
        ("profile", "Give one model"),
        ("profile a -m b", "Give one model"),
        ("info", "Give a model"),
        ("profile m.gguf --record new.json -o new.json", "which this command uses"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(tmp_path, line, cause):
    save(tmp_path / "run.json", recording())
    assert cause in refusal(*line.replace("RUN", "run.json").split(), cwd=tmp_path)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["*.gguf", "none*.gguf"], ["a.gguf", "b.gguf", "none*.gguf"]),
        (["-p", "*", "--prompt", "*.gguf", "-p", "~ %HOME% $HOME"], None),
        (["--", "llama-server", "*.gguf"], None),
    ],
)
def test_on_windows_only_file_patterns_are_expanded(tmp_path, monkeypatch, words, expected):
    (tmp_path / "a.gguf").touch()
    (tmp_path / "b.gguf").touch()
    monkeypatch.chdir(tmp_path)
    windows = SimpleNamespace(platform="win32", argv=["llmtop", *words])
    monkeypatch.setattr(cli, "sys", windows)
    monkeypatch.setattr(click.core, "os", SimpleNamespace(name="nt", environ={}))
    monkeypatch.setattr("sys.argv", windows.argv)
    received = []

    @click.command(context_settings={"ignore_unknown_options": True})
    @click.argument("given", nargs=-1)
    def echo(given):
        received.extend(given)

    monkeypatch.setattr(cli, "llmtop", echo)
    assert cli.run() == 0
    assert received == [word for word in expected or words if word != "--"]


@pytest.mark.parametrize(
    ("given", "tokens"), [("8k", 8192), ("8K", 8192), ("1.5k", 1536), ("1m", 1048576), (300, 300), ("300", 300)]
)
def test_a_count_of_tokens_may_be_a_size(given, tokens):
    assert parse_run_options({"context": given}).settings.context == tokens
    assert ListOf(OPTIONS["depth"].kind).convert(f"0,{given}", None, None) == [0, tokens]


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({"gpu_layers": "all"}, "llama.cpp"),
        ({"library": "build/bin"}, "llama.cpp"),
        ({"gpu_layers": 0}, "numpy"),
        ({"gpu_layers": 4, "engine": "numpy"}, "numpy"),
    ],
)
def test_options_of_llama_cpp_choose_that_engine(options, engine):
    assert parse_run_options(options).settings.engine == engine
