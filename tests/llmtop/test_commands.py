import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict

import jsonschema
import numpy as np
import pytest

import llmtop
from scripts.schemas import FOLDER, FORMATS, schema_text
from tests.helpers import COMMAND, DATA, refusal, run, run_json
from tests.oracles import plain_llama_logits
from tests.synthetic import recording, save, with_slower_phase


def validate(name, document):
    jsonschema.validate(document, json.loads((FOLDER / f"{name}.json").read_text()))
    return document


@pytest.mark.parametrize("name", FORMATS)
def test_the_published_schemas_are_current(name):
    assert (FOLDER / f"{name}.json").read_text() == schema_text(FORMATS[name]), "run scripts/schemas.py"


def test_a_profile_equals_that_of_its_recording(tiny, tmp_path):
    path = tmp_path / "é run.json"
    flags = "--prompt-tokens", 9, "--n-predict", 6, "-r", 2, "-d", 20, "-t", 1, "--ctx-size", 64, "--temp", 0.8
    report = validate("report", run_json("profile", "-m", tiny, *flags, "--record", path))
    decode = report["decode"]
    assert (decode["tokens"], decode["first_position"], decode["last_position"]) == (12, 29, 34)
    assert (report["prefill"]["tokens"], report["threads"], report["engine"]) == (18, 1, "numpy")
    assert run_json("profile", path) == report
    validate("recording", json.loads(path.read_text()))


def test_shares_are_the_recorded_stage_times_over_the_wall_time(tiny, tmp_path):
    report = run_json("profile", tiny, "-n", 6, "-t", 1, "--record", tmp_path / "run.json")
    recorded = llmtop.load(tmp_path / "run.json")
    steps = [step for step in recorded.steps if step.phase == "decode"]
    wall_ns = sum(step.wall_ns for step in steps)
    shares = defaultdict(float)
    for step in steps:
        for stage, ns in zip(recorded.header.stages, step.stage_ns.tolist(), strict=True):
            shares[stage.name] += ns / wall_ns
    assert {row["name"]: row["share"] for row in report["stages"]} == pytest.approx(shares)
    assert report["unattributed_share"] == pytest.approx(1 - sum(shares.values()))
    assert 0 < report["unattributed_share"] < 1


def test_with_no_terminal_a_model_gets_the_table(tiny):
    table = run(tiny, "-n", 3, "--focus", "FFN").stdout.partition("Largest stages")[2]
    assert "ffn_down" in table and "attn_output" not in table


def test_gates_set_the_exit_code(tmp_path):
    path = save(tmp_path / "run.json", recording())
    assert run_json("profile", path, "--assert-throughput", 99)["passed"]
    (gate,) = run_json("profile", path, "--assert-p99", 9, code=1)["assertions"]
    assert (gate["expected"], gate["actual"], gate["passed"]) == (9, pytest.approx(10), False)
    assert "FAIL" in run("profile", path, "--assert-ttft", 1, code=1).stdout


def test_diff_fails_on_a_slower_stage(tmp_path):
    a, b = save(tmp_path / "a.json", recording()), save(tmp_path / "b.json", recording(times={"attn_q": 1.6}))
    result = validate("diff", run_json("diff", a, b, "--fail-on-regression", 5, code=1))
    assert (result["stages"][0]["name"], result["stages"][0]["verdict"]) == ("attn_q", "slower")
    assert "llmtop bench" in run("diff", a, a, "--fail-on-regression", 5, code=4).stdout


def test_logits_and_tokenize(family):
    path = family("llama")
    result = validate("logits", run_json("logits", path, "--ids", "5,9,200", "--top", 2, "--cache-type", "f32"))
    for place, expected in zip(result["positions"], plain_llama_logits(path, [5, 9, 200]), strict=True):
        assert [entry["id"] for entry in place["top"]] == np.argsort(-expected)[:2].tolist()
        logprob = expected.max() - np.log(np.exp(expected).sum())
        assert place["top"][0]["logprob"] == pytest.approx(logprob, abs=1e-4)
    assert run_json("tokenize", path, "-p", "the a")["ids"] == [1, 261, 262]


def test_a_prompt_file_may_have_a_bom_and_crlf(tiny, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfthe\r\na")
    assert run_json("tokenize", tiny, "-f", tmp_path / "prompt.txt") == run_json("tokenize", tiny, "-p", "the\na")


def test_info_counts_from_shapes(tiny):
    info = run_json("info", tiny, "-c", 100)
    assert info["kv_bytes_at_context"] == 100 * 2 * 2 * 2 * 32 * 2  # layers, keys and values, heads, size, bytes
    assert info["parameters"] == sum(np.prod(tensor["shape"]) for tensor in info["tensors"])
    assert "blk.N.attn_q.weight" in run("info", tiny).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.gguf", "no file missing.gguf"),
        ("porfile", "Did you mean 'profile'"),
        ("profile MODEL -p 512", "--prompt-tokens 512"),
        ("profile MODEL -o json", "--format"),
        ("profile MODEL --ids 1,320", "id 320 is out of range"),
        ("profile MODEL --prompt-tokens 50 -c 20", "Raise -c"),
        ("profile MODEL -t 0", "--threads"),
        ("profile MODEL --temperature nan", "finite"),
        ("profile MODEL --focus heads", "no focus 'heads'"),
        ("profile MODEL --engine numpy -ngl 4", "--engine llama.cpp"),
        ("profile MODEL -o MODEL", "overwrite"),
        ("profile MODEL --record MODEL", "is no recording"),
        ("profile MODEL -p a --ids 1", "Give only one"),
        ("profile RECORDING -t 2", "cannot change a recording"),
        ("replay MODEL", "no llmtop recording"),
        ("logits MODEL", "no prompt"),
        ("info RECORDING", "not a GGUF"),
    ],
)
def test_bad_input_gets_one_line(tiny, arguments, cause):
    names = {"MODEL": tiny, "RECORDING": DATA / "recording-v1.json"}
    assert cause in refusal(*(names.get(word, word) for word in arguments.split()))


@pytest.mark.parametrize(
    "arguments", [["profile", DATA / "recording-v1.json", "--format", "trace"], ["--help"], ["diff", "-h"]]
)
def test_a_closed_pipe_is_quiet(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_users_own_engine_py_is_not_imported(tiny, tmp_path):
    (tmp_path / "engine.py").write_text("raise SystemExit('imported')")
    assert run_json("profile", shutil.copy(tiny, tmp_path), "-n", 2, cwd=tmp_path)["decode"]["tokens"] == 2
    (tmp_path / "tui.py").write_text("raise SystemExit('imported')")
    program = "import llmtop; print(llmtop.profile('tiny.gguf', tokens=3).decode.tokens)"
    script = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert script.stdout == "3\n"


@pytest.mark.parametrize(
    ("line", "offer"),
    [
        ("pro", "plain,profile"),
        ("./mo", "file,./mo"),
        ("model.gguf --thr", "plain,--threads"),
        ("profile model.gguf --record r", "file,r"),
        ("verify model.gguf --against o", "file,o"),
    ],
)
def test_the_shell_completes(line, offer):
    env = {"_LLMTOP_COMPLETE": "bash_complete", "COMP_WORDS": f"llmtop {line}", "COMP_CWORD": str(len(line.split()))}
    assert run(env=env).stdout.splitlines() == [offer]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_standard_streams_do_no_harm(tiny, tmp_path):
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", COMMAND, "profile", tiny, "-n", "2", "--record", "run.json"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
    assert llmtop.profile(tmp_path / "run.json").decode.tokens == 2


def test_the_python_api(tiny, tmp_path):
    report = llmtop.profile(tiny, tokens=4, runs=2, record=tmp_path / "a.json", assertions={"memory": 0.1})
    loaded = llmtop.load(tmp_path / "a.json")
    assert report.decode.tokens == sum(step.phase == "decode" for step in loaded.steps) == 8 and not report.passed
    tripled = with_slower_phase(loaded, "decode", 3)
    assert llmtop.diff(tmp_path / "a.json", tripled).ratio == pytest.approx(3)
    assert llmtop.diff(tripled, tmp_path / "a.json").ratio == pytest.approx(1 / 3)
    with pytest.raises(llmtop.InputError, match="threads"):
        llmtop.profile(tiny, threads=-1)


@pytest.mark.parametrize(
    ("code", "heavy"), [("import llmtop; llmtop.profile", "textual"), ("import llmtop.cli", "numpy")]
)
def test_imports_stay_light(code, heavy):
    assert not subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; sys.exit('{heavy}' in sys.modules)"]
    ).returncode
