import csv
import shlex
import shutil

import pytest

import llmtop
from llmtop.engine.analysis.context_cost import largest_context, lengths_to_show
from llmtop.engine.common.errors import InputError
from llmtop.engine.model.footprint import Footprint, LayerState
from llmtop.engine.records.descriptions import Peaks
from llmtop.sizes import memory_bytes
from tests.helpers import refusal, run, run_json

KV_BYTES_A_TOKEN = 2 * 2 * 2 * 32 * 2  # of the tiny model: layers, keys and values, heads, size, bytes


@pytest.mark.parametrize(
    ("given", "count"),
    [("8G", 8 * 10**9), ("16GiB", 16 << 30), ("1.5 gb", 1_500_000_000), ("512Mi", 512 << 20), (77, 77)],
)
def test_an_amount_of_memory_is_read(given, count):
    assert memory_bytes(given) == count


@pytest.mark.parametrize("given", ["8", "0G", "-1G", "lots", "", 0, True, 8.5])
def test_a_doubtful_amount_of_memory_is_refused(given):
    with pytest.raises(InputError, match="such as 8G"):
        memory_bytes(given)


def test_the_largest_context_is_the_last_that_fits(tiny):
    weights = sum(tensor.bytes for tensor in llmtop.info(tiny).tensors)
    memory = weights + 50 * KV_BYTES_A_TOKEN
    assert llmtop.info(tiny, memory=memory).largest_context == 50
    assert llmtop.info(tiny, memory=memory - 1).largest_context == 49
    assert llmtop.info(tiny, memory=memory, context=50).fits
    assert not llmtop.info(tiny, memory=memory, context=51).fits
    assert llmtop.info(tiny, memory=weights - 1).largest_context == 0
    roomy = llmtop.info(tiny, memory="1T")
    assert roomy.largest_context == roomy.trained_context


def test_a_full_window_costs_nothing_more():
    sizes = Footprint(0, [LayerState(10, None, 0), LayerState(10, 512, 0)], batch=512)
    assert largest_context(sizes, 10 * 1024 + 10 * 5000, None) == 5000  # The second layer stops at 1,024 tokens.


def test_the_lengths_end_at_the_longest_trained_context():
    assert lengths_to_show([8192, 40960]) == [1024, 4096, 8192, 32768, 40960]
    assert lengths_to_show([256]) == [256]


def test_the_ceiling_is_the_bandwidth_over_the_bytes_read(tiny, monkeypatch):
    peaks = Peaks(**dict.fromkeys(Peaks.__struct_fields__, 1) | {"gb_s": 10.0})
    monkeypatch.setattr("llmtop.engine.meters.peaks.known_peaks", lambda _threads: peaks)
    info = llmtop.info(tiny, context="8k")
    assert info.contexts[-1].context == 8192
    for cost in info.contexts:
        assert cost.ceiling_tok_s == pytest.approx(10e9 / (info.bytes_per_token + cost.context * KV_BYTES_A_TOKEN))


def test_the_answer_comes_first_and_the_next_command_last(tiny):
    lines = run("info", tiny, "--memory", "1k").stdout.splitlines()
    assert lines[0] == tiny.name
    assert lines[1].startswith("No context fits in 1.00 kB")
    assert lines[-1].endswith(shlex.join(["llmtop", "profile", str(tiny)]))
    assert "such as 8G" in refusal("info", tiny, "--memory", "8")


def test_several_models_stand_side_by_side(tiny, tmp_path):
    models = [shutil.copy(tiny, tmp_path / name) for name in ("one.gguf", "two.gguf")]
    assert [info["given_name"] for info in run_json("info", *models)["models"]] == ["one", "two"]
    rows = csv.DictReader(run("info", *models, "-c", 10, "--format", "csv").stdout.splitlines())
    at_ten = {row["model"]: int(row["state_bytes"]) for row in rows if row["context"] == "10"}
    assert at_ten == {"one": 10 * KV_BYTES_A_TOKEN, "two": 10 * KV_BYTES_A_TOKEN}
    assert "llmtop bench" in run("info", *models).stdout.splitlines()[-1]


def test_the_command_that_tokenize_names_runs_the_same_tokens(tiny):
    last_line = run("tokenize", tiny, "-p", "the a").stdout.splitlines()[-1]
    words = shlex.split(last_line.partition(": llmtop ")[2])
    assert run_json(*words)["ids"] == [1, 261, 262]
