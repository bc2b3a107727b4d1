"""Makes screenshots/requests.png and attach.png from a real server.

Run it as `python -m scripts.server_screenshot LLAMA_SERVER MODEL`.

Needs what scripts/screenshots.py needs.
"""

import asyncio
import json
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path

import click

import llmtop
from scripts.screenshots import shoot

SLOTS = 4
REQUESTS_A_CLIENT = 8
SECONDS_TO_LOAD = 60
PASSES_BEFORE_THE_END = 80  # so that some requests are under way
READINGS_BEFORE_THE_END = 8
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until_ready(url: str) -> None:
    for _ in range(SECONDS_TO_LOAD):
        try:
            DIRECT.open(f"{url}/health").close()
            return
        except urllib.error.URLError:
            time.sleep(1)
    raise click.ClickException("The server did not start. Check that it runs this model.")


def be_a_client(url: str, seed: int) -> None:
    """Send requests of various lengths that share their beginning, with pauses between them."""
    chance = random.Random(seed)
    for _ in range(REQUESTS_A_CLIENT):
        time.sleep(chance.random())
        heights = " ".join(str(chance.randrange(100)) for _ in range(chance.randrange(3, 30)))
        prompt = f"A lighthouse keeper measures every wave. Tell the story of the night of these: {heights}"
        body = {"prompt": prompt, "n_predict": chance.randrange(10, 60), "ignore_eos": True}
        with DIRECT.open(f"{url}/completion", json.dumps(body).encode()) as answer:
            answer.read()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def record_from_outside(program: str, model: str, path: Path) -> None:
    """Attach to a server that has more clients than slots, so that there is a finding to show."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [program, "-m", model, "-t", "1", "-c", "4096", "-np", "2", "--metrics", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until_ready(url)
            attach = [sys.executable, "-m", "llmtop", "attach", url, "--record", str(path)]
            with subprocess.Popen(attach, stdout=subprocess.DEVNULL) as watch:
                try:
                    with ThreadPoolExecutor(SLOTS) as clients:
                        list(clients.map(partial(be_a_client, url), range(SLOTS)))
                finally:
                    watch.send_signal(signal.SIGINT)
        finally:
            server.terminate()


def record(program: str, model: str, path: Path) -> None:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    server = [program, "-m", model, "-t", "1", "-c", "4096", "-np", str(SLOTS), "--port", str(port)]
    command = [sys.executable, "-m", "llmtop", "run", "--record", str(path), "--", *server]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as watch:
        try:
            wait_until_ready(url)
            with ThreadPoolExecutor(SLOTS) as clients:
                list(clients.map(partial(be_a_client, url), range(SLOTS)))
        finally:
            watch.send_signal(signal.SIGINT)


@click.command()
@click.argument("program")
@click.argument("model")
@click.option("--folder", type=Path, default=Path(__file__).parent.parent / "screenshots")
@click.option("--only", type=click.Choice(["requests", "attach"]))
def main(program: str, model: str, folder: Path, only: str | None) -> None:
    if only != "attach":
        shoot_requests(program, model, folder)
    if only != "requests":
        shoot_attach(program, model, folder)


def shoot_attach(program: str, model: str, folder: Path) -> None:
    # The model's path is on screen, so the server is given only its name.
    with tempfile.TemporaryDirectory() as scratch, chdir(Path(model).parent):
        path = Path(scratch) / "attach.json"
        record_from_outside(program, Path(model).name, path)
        recording = llmtop.load(path)
    start = len(recording.readings) - READINGS_BEFORE_THE_END
    pictures = asyncio.run(shoot(recording, (160, 48), ["1"], start, 0))
    pictures[-1].save(folder / "attach.png", optimize=True)


def shoot_requests(program: str, model: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "run.json"
        record(program, model, path)
        recording = llmtop.load(path)
    start = len(recording.steps) - PASSES_BEFORE_THE_END
    pictures = asyncio.run(shoot(recording, (160, 48), ["2", "down down"], start, 0))
    pictures[-1].save(folder / "requests.png", optimize=True)


if __name__ == "__main__":
    main()
