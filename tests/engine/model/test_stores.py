import json
import sqlite3
from contextlib import closing

import pytest
from huggingface_hub import constants

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.model.app_settings import ollama_database
from llmtop.engine.model.sources import resolve
from llmtop.engine.model.stores import find_models


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE", "LOCALAPPDATA", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def put_manifest(store, kinds):
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": "sha256:ab12"} for kind in kinds]
    put(store / "manifests/registry.ollama.ai/library/tiny/latest", {"layers": layers})


def listed_files():
    return [(found.store, found.source) for found in find_models() if found.store != "Ollama"]


def test_the_store_that_ollamas_app_has_moved_is_found(home, tiny):
    store = home / "other disk é"
    put_manifest(store, ["model"])
    blob = put(store / "blobs/sha256-ab12", tiny.read_bytes())
    database = put(ollama_database(), b"")
    with closing(sqlite3.connect(database, isolation_level=None)) as app:
        app.execute("PRAGMA journal_mode=WAL")
        app.execute("CREATE TABLE settings (id INTEGER PRIMARY KEY, models TEXT NOT NULL DEFAULT '')")
        app.execute("INSERT INTO settings VALUES (1, ?)", [str(store)])
        assert resolve("ollama:tiny", silent) == blob
    assert resolve("ollama:tiny", silent) == blob
    assert list(database.parent.iterdir()) == [database]


@pytest.mark.parametrize("pointed", [False, True])
def test_the_downloads_folder_of_lm_studio_is_found(home, tiny, pointed):
    app = home / ("elsewhere" if pointed else ".lmstudio")
    if pointed:
        put(home / ".lmstudio-home-pointer", f"{app}\n".encode())
    put(app / "settings.json", {"downloadsFolder": str(home / "disk")})
    model = put(home / "disk/me/tiny/tiny.gguf", tiny.read_bytes())
    assert listed_files() == [("LM Studio", str(model))]


@pytest.mark.parametrize("settings", [b"\xff not settings", [], {"downloadsFolder": 3}, {"downloadsFolder": ""}])
def test_damaged_settings_leave_the_usual_stores(home, tiny, settings):
    put(home / ".lmstudio/settings.json", settings)
    put(ollama_database(), settings)
    model = put(home / ".lmstudio/models/me/tiny.gguf", tiny.read_bytes())
    assert listed_files() == [("LM Studio", str(model))]


@pytest.mark.parametrize(("folder", "store"), [("llama", "llama.cpp"), ("hub", "Hugging Face")])
def test_llama_cache_in_the_hub_layout_is_listed_once_and_without_heads(home, tiny, monkeypatch, folder, store):
    monkeypatch.setenv("LLAMA_CACHE", str(home / folder))
    model = put(home / folder / "models--me--tiny/snapshots/abc/tiny.gguf", tiny.read_bytes())
    put(model.with_name("mtp-tiny.gguf"), tiny.read_bytes())
    assert listed_files() == [(store, str(model))]
    assert resolve(str(model.parent), silent) == model


@pytest.mark.parametrize(("kinds", "message"), [(["tensor", "json"], "for Ollama's MLX engine"), ([], "cloud model")])
def test_an_ollama_model_without_a_gguf_file_is_called_what_it_is(home, kinds, message):
    put_manifest(home / ".ollama/models", kinds)
    with pytest.raises(InputError, match=message):
        resolve("ollama:tiny", silent)
