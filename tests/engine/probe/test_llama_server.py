"""The probe inside a real llama-server. The server's own `timings` are the reference."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from scripts.random_models import Spec, write_model
from tests.families import FAMILIES
from tests.probing import NO_BYTES, draft_flags, probed_llama_server
from tests.programs import llama_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")


def prompt_of(length, seed=0):
    return [260 + (7 * place * place + 13 * seed) % 59 for place in range(length)]


def counts_of_server(answers, prompts):
    """Returns (prompt, cached, generated) for each answer. Old builds have no `cache_n`."""
    timings = [answer["timings"] for answer in answers]
    return [
        (len(prompt), told.get("cache_n", len(prompt) - told["prompt_n"]), told["predicted_n"])
        for told, prompt in zip(timings, prompts, strict=True)
    ]


def counts_of_llmtop(probed):
    return [(each.prompt_tokens, each.cached_tokens, each.generated_tokens) for each in probed.requests]


def assert_all_is_attributed(report):
    assert report["passes"]["attributed"] == report["passes"]["total"] > 0
    assert "other" not in {row["name"] for row in report["stages"]}


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35", "lfm2"])
def test_one_slots_requests_are_counted_exactly(name, family, tmp_path):
    with probed_llama_server(tmp_path, family(name), "-np", 1, "-c", 512, "-b", 64, "-ub", 16) as probed:
        prompts = [prompt_of(150), prompt_of(150), prompt_of(100) + prompt_of(30, 1), prompt_of(1, 2)]
        answers = [probed.complete(prompt, 9, return_tokens=True) for prompt in prompts]
        # By positions alone, this request would look like the next token of the one before.
        prompts.append(prompts[-1] + answers[-1]["tokens"])
        answers.append(probed.complete(prompts[-1], 1))
        prompts.append(prompt_of(20, 3))
        answers.append(probed.complete(prompts[-1], 5, n_probs=3))

    expected = counts_of_server(answers, prompts)
    assert counts_of_llmtop(probed) == expected
    report = probed.report
    assert_all_is_attributed(report)
    assert report["serving"]["generated_tokens"] == sum(generated for _, _, generated in expected)
    # A request's last token is not passed through the model.
    assert report["decode"]["tokens"] == sum(generated - 1 for _, _, generated in expected)
    assert report["prefill"]["tokens"] == sum(prompt - cached for prompt, cached, _ in expected)
    assert max(step.tokens for step in probed.recording.steps) == 16
    assert report["model"]["layers"] == FAMILIES[name].layers
    assert {"sample", "server", "graph_setup", "output", "attn_norm"} <= {row["name"] for row in report["stages"]}


@pytest.mark.parametrize("cache", [(), ("--kv-unified",)], ids=["a cache each", "one cache"])
def test_four_busy_slots_are_counted_exactly(cache, tiny, tmp_path):
    prompts = [prompt_of(30 + 11 * number, number) for number in range(10)]
    with (
        probed_llama_server(tmp_path, tiny, "-np", 4, "-c", 2048, "-b", 64, "-ub", 32, *cache) as probed,
        ThreadPoolExecutor(6) as clients,
    ):
        answers = list(clients.map(lambda prompt: probed.complete(prompt, len(prompt) + 20), prompts))

    expected = counts_of_server(answers, prompts)
    assert sorted(counts_of_llmtop(probed)) == sorted(expected)
    assert_all_is_attributed(probed.report)
    steps = [step for step in probed.recording.steps if step.phase != "warmup"]
    assert "mixed" in {step.phase for step in steps}
    assert max(step.tokens for step in steps) <= 32
    spans = [span for step in steps for span in step.spans]
    assert sum(span.tokens for span in spans if span.generated) == sum(count - 1 for _, _, count in expected)
    assert {request.slot for request in probed.requests} == {0, 1, 2, 3}


@pytest.mark.parametrize(("name", "seed"), [("llama", 0), ("llama", 1), ("qwen35", 1)])
def test_a_draft_is_told_from_its_target(name, seed, family, tmp_path):
    """With the target's own weights nearly every drafted token is accepted, and with others nearly none."""
    draft = write_model(tmp_path / "draft.gguf", replace(Spec(), seed=seed))
    prompts = [prompt_of(40), prompt_of(25, 1)]
    with probed_llama_server(tmp_path, family(name), "-np", 1, "-c", 512, *draft_flags(draft)) as probed:
        answers = [probed.complete(prompt, 30, ignore_eos=True) for prompt in prompts]

    assert counts_of_llmtop(probed) == counts_of_server(answers, prompts)
    report = probed.report
    assert_all_is_attributed(report)
    assert sorted((model["role"], model["path"].rpartition("/")[2]) for model in report["models"]) == [
        ("draft", "draft.gguf"),
        ("main", "model.gguf"),
    ]
    assert report["serving"]["drafted_tokens"] == sum(answer["timings"]["draft_n"] for answer in answers) > 0
    if name == "llama":  # After a hybrid model's roll-back, b9222 counts the target's own token as accepted.
        assert report["serving"]["accepted_tokens"] == sum(answer["timings"]["draft_n_accepted"] for answer in answers)
    assert report["decode"]["tokens"] == 2 * 29  # Rejected tokens count in no speed.
    assert "draft" in {row["name"] for row in report["stages"]}


def test_what_is_drafted_past_an_end_token_is_not_counted(tiny, tmp_path):
    prompts = [prompt_of(20, seed) for seed in range(12)]
    with probed_llama_server(tmp_path, tiny, "-np", 1, "-c", 512, *draft_flags(tiny, 8)) as probed:
        answers = [probed.complete(prompt, 200, temperature=2, seed=1) for prompt in prompts]

    assert "eos" in {answer["stop_type"] for answer in answers}
    assert counts_of_llmtop(probed) == counts_of_server(answers, prompts)
    assert sorted(model["role"] for model in probed.report["models"]) == ["draft", "main"]


def test_greedy_output_is_the_same_and_no_secret_is_kept(tiny, tmp_path):
    body = {"prompt": "a confidential question " * 4, "n_predict": 40, "temperature": 0, "logit_bias": NO_BYTES}
    body["n_probs"] = 2
    key = {"Authorization": "Bearer sesame-1234"}
    with llama_server(tiny, "--api-key", "sesame-1234") as bare:
        expected = bare.json("/completion", body, key)
    with probed_llama_server(tmp_path, tiny, "--api-key", "sesame-1234") as probed:
        answer = probed.server.json("/completion", body, key)

    assert answer["content"] == expected["content"]
    assert answer["completion_probabilities"] == expected["completion_probabilities"]
    for name in ("recording.json", "report.json"):
        text = (tmp_path / name).read_text()
        assert "sesame" not in text and "confidential" not in text
    assert probed.report["models"][0]["flags"]["--api-key"] == "***"
    assert all(step.token is None and not step.text for step in probed.recording.steps)
