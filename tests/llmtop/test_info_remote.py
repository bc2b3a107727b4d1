"""`info` on links and repositories, against aiohttp's file server on loopback, and `info --like`."""

import asyncio
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

import llmtop
from llmtop.engine.analysis.prediction import Predictor
from llmtop.engine.model.file import ModelFile
from scripts.random_models import Spec, write_model
from tests.helpers import refusal, run, run_json, serving

WIDE = Spec(layers=4, width=512, hidden=2048, vocabulary=80_000, kind="Q8_0")  # Its header is over a megabyte.
PARTS_OF_A_PATH = ("path", "given_name", "name", "free_bytes", "memory_bytes")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Serves a folder, also as the Hugging Face repository me/wide, and counts the bytes that are asked for."""
    folder = tmp_path_factory.mktemp("site")
    write_model(folder / "wide-Q8_0.gguf", WIDE)
    write_model(folder / "tiny-F32.gguf", Spec(), split_max_tensors=8)
    (folder / "page.html").write_text("<!doctype html>" + "words " * 100)
    (folder / "cut.bin").write_bytes((folder / "wide-Q8_0.gguf").read_bytes()[:5_000_000])
    site = SimpleNamespace(folder=folder, asked_bytes=0)

    async def file(request):
        if request.match_info.get("repository") == "gated":
            return web.Response(status=403, headers={"X-Error-Code": "GatedRepo"})
        if request.method == "GET" and request.http_range.stop:
            site.asked_bytes += request.http_range.stop - request.http_range.start
        return web.FileResponse(folder / request.match_info["name"], headers={"X-Repo-Commit": "a" * 40})

    async def listing(request):
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        if request.match_info["repository"] == "checkpoint":
            sizes = {"model.safetensors": 20 * 10**9, "config.json": 100}
        return web.json_response([{"type": "file", "path": name, "size": sizes[name], "oid": "a"} for name in sizes])

    application = web.Application()
    application.router.add_get("/api/models/me/{repository}/tree/main", listing)
    application.router.add_get("/me/{repository}/resolve/main/{name}", file)
    application.router.add_get("/files/{name}", file)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(application)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    site.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    site.env = {"HF_ENDPOINT": site.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    site.env["HF_HUB_CACHE"] = str(tmp_path_factory.mktemp("hub"))
    yield site
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


def figures(info):
    return {key: value for key, value in info.items() if key not in PARTS_OF_A_PATH}


@pytest.mark.parametrize("name", ["wide-Q8_0.gguf", "tiny-F32-00002-of-00003.gguf"])
def test_a_link_gives_what_the_file_does_from_a_small_part_of_it(site, name):
    site.asked_bytes = 0
    remote = run_json("info", f"{site.url}/files/{name}?key=hunter2", "--memory", "1G")
    assert figures(remote) == figures(run_json("info", site.folder / name, "--memory", "1G"))
    assert 0 < site.asked_bytes < 5_000_000 < (site.folder / "wide-Q8_0.gguf").stat().st_size / 10
    assert "hunter2" not in str(remote)


def test_a_repository_lists_its_quantizations_side_by_side_and_downloads_none(site):
    models = run_json("info", "me/wide", env=site.env)["models"]
    assert [each["given_name"] for each in models] == ["tiny-F32", "wide-Q8_0"]
    assert run_json("info", "me/wide:q8_0", env=site.env)["weight_bytes"] == models[1]["weight_bytes"]
    assert not list(Path(site.env["HF_HUB_CACHE"]).rglob("*.gguf"))


def test_what_cannot_be_read_gets_its_cause(site, tiny):
    assert "is a web page" in refusal("info", f"{site.url}/files/page.html")
    assert "is cut short" in refusal("info", f"{site.url}/files/cut.bin")
    assert "HTTP 404" in refusal("info", f"{site.url}/files/none.gguf")
    assert "is gated" in refusal("info", "me/gated", env=site.env)
    assert "a download of 20.0 GB" in refusal("info", "me/checkpoint", env=site.env)
    assert "Only `llmtop info` reads a link" in refusal("profile", f"{site.url}/files/wide-Q8_0.gguf")
    with serving(lambda *_: (200, tiny.read_bytes(), {})) as address:
        assert "cannot send a part of a file" in refusal("info", f"{address}/tiny.gguf")
    assert "does not answer" in refusal("info", f"{address}/tiny.gguf")


def test_a_prediction_follows_the_rates_of_its_recording(tmp_path):
    """The recording's times are replaced by a machine that reads a byte in 100 ns, and has no other cost."""
    small, large = (write_model(tmp_path / f"{layers}.gguf", Spec(layers=layers, kind="Q8_0")) for layers in (2, 6))
    path = tmp_path / "small.json"
    run("profile", small, "-n", 16, "--prompt-tokens", 64, "--record", path)
    text = run("info", large, "--like", path).stdout
    assert "Predicted from the recording of" in text

    recording = llmtop.load(path)
    for step in recording.steps:
        if step.phase == "decode":
            step.stage_ns[:] = [stage.matmul * stage.cost.bytes.fixed * 100 for stage in recording.header.stages]
            step.wall_ns = int(step.stage_ns.sum())
    (start,) = Predictor(recording).predict(ModelFile(large), []).depths
    weights = 6 * 64 * (128 + 64 + 64 + 128 + 3 * 96) + 64 * 320  # six layers and the head
    assert start.decode.tok_s == pytest.approx(10**7 / (weights * 34 / 32), rel=0.01)
    assert start.decode.low < start.decode.tok_s < start.decode.high

    hybrid = write_model(tmp_path / "hybrid.gguf", Spec("qwen35", layers=4, kind="Q8_0"))
    predicted = llmtop.info(hybrid, like=path).predicted
    assert not predicted.depths and "too unlike" in predicted.notes[0]
