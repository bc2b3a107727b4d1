"""Makes screenshots/devices.png from a real server that has a device.

Run it as `python -m scripts.devices_screenshot -- LLAMA_SERVER -m MODEL -ngl N`. It prints the server's report too.

Needs what scripts/screenshots.py needs.
"""

import asyncio
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

import llmtop
from scripts.screenshots import shoot
from scripts.server_screenshot import DIRECT, free_port, wait_until_ready

TOKENS = 400
PASSES_BEFORE_THE_END = 10  # so that the server is still at work
DEVICES_KEY = "7"  # in the replay of a server


def record(server: tuple[str, ...], path: Path) -> None:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "llmtop", "run", "--record", str(path)]
    command += ["--", *server, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as watch:
        try:
            wait_until_ready(url)
            # A grammar keeps even a random model to text that the server can send.
            body = {"prompt": "The sea", "n_predict": TOKENS, "ignore_eos": True, "grammar": "root ::= [a-z ]+"}
            DIRECT.open(f"{url}/completion", json.dumps(body).encode()).close()
        finally:
            watch.send_signal(signal.SIGINT)


@click.command()
@click.argument("server", nargs=-1, required=True)
@click.option("--folder", type=Path, default=Path(__file__).parent.parent / "screenshots")
def main(server: tuple[str, ...], folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "run.json"
        record(server, path)
        recording = llmtop.load(path)
    pictures = asyncio.run(shoot(recording, (160, 48), [DEVICES_KEY], len(recording.steps) - PASSES_BEFORE_THE_END, 0))
    pictures[-1].save(folder / "devices.png", optimize=True)


if __name__ == "__main__":
    main()
