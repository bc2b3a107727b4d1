import hashlib
import json
import logging
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import ByteCount, silent
from llmtop.engine.model.file_names import choose
from llmtop.engine.model.hub import fetch, progress_bar_class
from llmtop.engine.model.sources import resolve
from tests.helpers import refusal, run_json, serving

COMMIT = "a" * 40


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A Hugging Face on loopback with the repository me/tiny. `failures` maps a part of a path to a status."""
    data = tiny.read_bytes()
    hub = SimpleNamespace(names=["tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf"], contents={}, failures={}, requests=[])

    def answer(path, _body):
        hub.requests.append(path)
        for part, status in hub.failures.items():
            if part in path:
                return status, b"", {}
        if "/gated/" in path:
            return 403, b"", {"X-Error-Code": "GatedRepo"}
        if path.startswith("/api/models/me/tiny/tree/"):
            files = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name in hub.names]
            return 200, json.dumps(files).encode(), {}
        if path.startswith("/me/tiny/resolve/"):
            content = hub.contents.get(path.rpartition("/")[2], data)
            return 200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(path.encode()).hexdigest()}
        return 404, b"", {"X-Error-Code": "RepoNotFound"}

    monkeypatch.setenv("LLMTOP_CACHE", str(tmp_path / "llmtop"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    with serving(answer) as address:
        # The client reads its environment once, when it is imported.
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        hub.address = address
        yield hub


def cache_file(cache, name, model):
    """Put a file of me/tiny into a cache, as another program would."""
    path = cache / "models--me--tiny/snapshots" / COMMIT / name
    path.parent.mkdir(parents=True)
    path.write_bytes(model.read_bytes())
    (cache / "models--me--tiny/refs").mkdir()
    (cache / "models--me--tiny/refs/main").write_text(COMMIT)
    return path


def test_a_repository_is_downloaded_once_and_then_opens_offline(hub, tmp_path):
    env = {"HF_ENDPOINT": hub.address, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    path = run_json("profile", "me/tiny:q8_0", "-n", 1, env=env)["model"]["path"]
    env["HF_HUB_OFFLINE"] = "1"
    assert run_json("info", "me/tiny:Q8_0", env=env)["path"] == path
    assert "HF_HUB_OFFLINE is set" in refusal("info", "me/tiny", env=env)


@pytest.mark.parametrize("head", ["mtp-x", "eagle3-x", "dflash-x", "DSpark-x", "MTP/mtp-x", "a-mtp", "mmproj"])
@pytest.mark.parametrize("quant", [None, "Q8_0"])
def test_a_draft_head_or_projector_is_not_taken_for_the_model(head, quant):
    assert choose([f"{head}-Q4_K_M.gguf", f"{head}-Q8_0.gguf", "x-Q8_0.gguf"], quant) == ["x-Q8_0.gguf"]


@pytest.mark.parametrize("name", ["x-MTP-Q8_0.gguf", "x-mtp-q8_0.gguf"])
def test_a_model_that_includes_its_head_is_a_model(name):
    assert choose(["mtp-x-Q8_0.gguf", name], None) == [name]


def test_the_default_quantization_does_not_depend_on_the_cache(hub):
    assert resolve("me/tiny:Q8_0", silent).name == "tiny-Q8_0.gguf"
    assert resolve("me/tiny", silent).name == "tiny-Q4_K_M.gguf"


def test_a_default_further_down_the_list_needs_no_second_request(hub):
    hub.names = ["mtp-tiny-Q4_K_M.gguf", "tiny-F16.gguf", "tiny-Q8_0.gguf"]
    path = resolve("me/tiny", silent)
    hub.requests.clear()
    assert path.name == "tiny-Q8_0.gguf"
    assert resolve("me/tiny", silent) == path
    assert hub.requests == []


def test_another_cached_quantization_is_offered_and_not_substituted(hub, tiny, tmp_path):
    path = cache_file(tmp_path / "hub", "tiny-Q8_0.gguf", tiny)
    hub.failures = {"/": 403}
    with pytest.raises(InputError, match=r"give me/tiny:tiny-Q8_0\.gguf"):
        resolve("me/tiny", silent)
    assert resolve("me/tiny:tiny-Q8_0.gguf", silent) == path


def test_a_download_of_llama_cpp_is_used_where_it_is(hub, tiny, tmp_path):
    hub.names = ["tiny-Q8_0.gguf"]
    path = cache_file(tmp_path / "llama", "tiny-Q8_0.gguf", tiny)
    assert resolve("me/tiny", silent) == path


def test_a_checkpoint_is_downloaded_once_with_its_weights_last(hub):
    hub.names = ["README.md", "config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    hub.contents = {"config.json": b'{"model_type": "llama"}'}
    folder = fetch("me/tiny", "Q8_0", silent)
    assert sorted(path.name for path in folder.iterdir()) == hub.names[1:]
    assert hub.requests[-1].endswith("model.safetensors")
    hub.requests.clear()
    assert fetch("me/tiny", "Q8_0", silent) == fetch("me/tiny", None, silent) == folder
    assert hub.requests == []


def test_a_missing_shard_is_downloaded(hub, tiny, tmp_path):
    hub.names = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    first = cache_file(tmp_path / "hub", hub.names[0], tiny)
    assert resolve("me/tiny:Q8_0", silent) == first
    assert len(list(first.parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("model", "failures", "message"),
    [
        ("me/tiny:Q2_K", {}, "Choose from: tiny-Q4_K_M.gguf, tiny-Q8_0.gguf"),
        ("me/gated", {}, "is gated"),
        ("me/absent", {}, "no public Hugging Face repository"),
        ("me/tiny", {"/tree/": 403}, r"access was refused \(HTTP 403\). Run `hf auth login`"),
        ("me/tiny", {"/resolve/": 403}, r"access was refused \(HTTP 403\). Run `hf auth login`"),
        ("me/tiny", {"/tree/": 451}, "the server answered HTTP 451"),
    ],
)
def test_a_failed_download_names_its_cause(hub, model, failures, message):
    hub.failures = failures
    with pytest.raises(InputError, match=message):
        resolve(model, silent)


def test_the_two_bars_of_a_xet_download_show_as_one_that_only_advances():
    xet = pytest.importorskip("huggingface_hub.utils._xet_progress_reporting")
    shown = []
    bar_class = progress_bar_class("tiny.gguf", lambda _what, done, total: shown.append((done, total)))
    options = {"reconstruction_desc": "", "total": 1000, "log_level": logging.INFO, "tqdm_class": bar_class}
    with xet.XetDownloadProgressReporter(**options) as reporter:
        for received, written in [(300, 0), (600, 200), (1100, 700), (1100, 1000)]:
            report = SimpleNamespace(
                total_bytes=1000,
                total_bytes_completed=written,
                total_transfer_bytes_completed=received,
                total_bytes_completion_rate=None,
                total_transfer_bytes_completion_rate=None,
            )
            reporter.update_progress(report)
            reporter.transfer_bar.refresh()
            reporter.reconstruction_bar.refresh()
    assert shown == sorted(shown)
    assert set(shown) == {(0, 1000), (300, 1000), (600, 1000), (1000, 1000)}


def test_a_download_reports_its_bytes(hub, tiny):
    reports = []
    resolve("me/tiny:Q8_0", lambda *report: reports.append(report))
    what, done, total = reports[-1]
    assert what == "Downloading tiny-Q8_0.gguf"
    assert done == total == tiny.stat().st_size
    assert isinstance(total, ByteCount)
