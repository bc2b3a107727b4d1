"""`llmtop bench` leaves a model that another client has loaded into a real Ollama as it was."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.helpers import run_json
from tests.programs import ollama_server

LOAD = ("-n", 4, "--prompt-tokens", 80, "--runs", 1)
FOR_EVER = timedelta(days=100 * 365)


@pytest.fixture
def ollama(tiny, monkeypatch):
    with ollama_server() as server:
        server.create("tiny", tiny, num_thread=1, temperature=0)
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        yield server


def load(server, keep_alive, **options):
    server.request("/api/generate", {"model": "tiny", "keep_alive": keep_alive, "options": options})


def loads(server):
    return len([line for line in server.log().splitlines() if "starting runner" in line and "--model" in line])


def context_and_time_left(server):
    (model,) = server.json("/api/ps")["models"]
    return model["context_length"], datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)


def test_no_way_of_asking_loads_the_model_again(ollama):
    load(ollama, -1, num_ctx=1024)
    for target in ([ollama.url, "--requests", 1], [f"{ollama.url}/v1", "--requests", 1], ["--ollama-model", "tiny"]):
        assert run_json("bench", *target, *LOAD)["results"][0]["runs"] == 1
        context, time_left = context_and_time_left(ollama)
        assert (loads(ollama), context) == (1, 1024)
        assert time_left > FOR_EVER


def test_a_model_with_an_option_that_ollama_does_not_tell_keeps_its_context_and_expiry(ollama):
    load(ollama, "3h", num_ctx=1024, num_batch=48)
    warnings = run_json("bench", ollama.url, "--requests", 1, *LOAD)["warnings"]
    context, time_left = context_and_time_left(ollama)
    assert context == 1024
    assert timedelta(hours=2.9) < time_left < timedelta(hours=3.1)
    assert any("context and expiry are restored" in warning for warning in warnings)


def test_a_context_that_the_user_gives_is_used_and_then_undone(ollama):
    load(ollama, -1, num_ctx=1024)
    assert run_json("bench", "--ollama-model", "tiny", "-c", 256, *LOAD)["results"][0]["context"] == 256
    context, time_left = context_and_time_left(ollama)
    assert context == 1024
    assert time_left > FOR_EVER


def test_a_model_that_had_to_make_room_is_loaded_again(ollama, tiny):
    ollama.create("other", tiny, num_thread=1, num_ctx=512)  # Two names of one file cannot both be loaded.
    load(ollama, -1, num_ctx=1024)
    run_json("bench", ollama.url, "--served-model", "other", "--requests", 1, *LOAD)
    context, time_left = context_and_time_left(ollama)
    assert context == 1024
    assert time_left > FOR_EVER


def test_a_context_that_ollama_has_cut_to_the_models_own_is_not_asked_for(ollama, tiny):
    ollama.create("tiny", tiny, num_thread=1, num_ctx=10_000)
    load(ollama, -1)
    run_json("bench", ollama.url, "--requests", 1, *LOAD)
    assert (loads(ollama), context_and_time_left(ollama)[0]) == (1, 8192)
